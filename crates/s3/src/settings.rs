//! Finds the server, the region and the credentials, as AWS's own tools do.
//!
//! `reqsign` knows the variables, the profiles and the roles. This file lends it files, HTTP, commands and hashes.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_executor::block_on;
use parking_lot::Mutex;
use reqsign_aws_core::{Credential, DefaultCredentialProvider, SharedConfig};
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::{
    CommandExecute, CommandOutput, Context, Error, FileRead, HttpSend, ProvideCredential, SigningCredential,
    StaticEnv,
};
use ring::{digest, hmac};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, http};

use crate::failure::Failure;

/// How long a server may take to accept a connection, and then for each further read or write.
const TIMEOUT: Duration = Duration::from_secs(10);
/// The same for the metadata of an instance or a container, which a host outside the cloud does not have.
const METADATA_TIMEOUT: Duration = Duration::from_secs(1);
/// The most that a credential process may print.
const MAX_OUTPUT: u64 = 1 << 20;
/// A profile that exists has one of these.
const PROFILE_KEYS: &str =
    "aws_access_key_id role_arn credential_process sso_role_name region endpoint_url output";

#[derive(Debug)]
pub(crate) struct Settings {
    /// `None` for Amazon's own.
    pub endpoint: Option<String>,
    pub region: String,
    pub agent: Agent,
    context: Context,
    provider: DefaultCredentialProvider,
    credential: Mutex<Option<Credential>>,
}

impl Settings {
    /// From this process's variables, and the `given` ones in their place. Asks no server.
    pub fn load(given: &[(OsString, OsString)]) -> Result<Self, Failure> {
        let as_text =
            |(name, value): (OsString, OsString)| name.into_string().ok().zip(value.into_string().ok());
        let mut envs =
            HashMap::from_iter(std::env::vars_os().chain(given.iter().cloned()).filter_map(as_text));
        envs.retain(|_, value: &mut String| !value.is_empty());
        let variables = |envs| StaticEnv { home_dir: std::env::home_dir(), envs };
        let context = Context::new()
            .with_env(variables(envs.clone()))
            .with_file_read(Host)
            .with_command_execute(Host)
            .with_crypto(Host);

        let profile =
            block_on(SharedConfig::new().load(&context)).map_err(|it| Failure::Settings(it.to_string()))?;
        // Otherwise the host's own role would stand in for a profile that is misspelt.
        let is_known =
            profile.name() == "default" || PROFILE_KEYS.split(' ').any(|key| profile.get(key).is_some());
        if !is_known && context.env_var("AWS_ACCESS_KEY_ID").is_none() {
            return Err(Failure::Settings(format!("there is no profile {}", profile.name())));
        }
        let [endpoint, sts] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL_STS"]
            .map(|name| context.env_var(name).or(profile.endpoint_url().map(String::from)));
        let agent = agent(context.env_var("AWS_CA_BUNDLE").as_deref().or(profile.get("ca_bundle")))?;
        // Roles need one too.
        let region = profile.region().unwrap_or("us-east-1").to_owned();
        envs.insert("AWS_REGION".into(), region.clone());
        Ok(Self {
            endpoint,
            region,
            context: context.with_env(variables(envs)).with_http_send(Http { agent: agent.clone(), sts }),
            agent,
            provider: DefaultCredentialProvider::new(),
            credential: Mutex::default(),
        })
    }

    /// Those that are about to expire are renewed first.
    pub fn credential(&self) -> Result<Credential, Failure> {
        let mut cached = self.credential.lock();
        if let Some(credential) = cached.clone().filter(Credential::is_valid) {
            return Ok(credential);
        }
        let found = block_on(self.provider.provide_credential(&self.context));
        let found = found.map_err(|error| Failure::Credentials(Some(error.to_string())))?;
        Ok(cached.insert(found.ok_or(Failure::Credentials(None))?).clone())
    }

    /// A file may have newer ones than those that the server has refused.
    pub fn forget_credential(&self) {
        *self.credential.lock() = None;
    }
}

/// It trusts the authorities in `bundle`, or else those of the system.
fn agent(bundle: Option<&str>) -> Result<Agent, Failure> {
    let found = match bundle {
        Some(bundle) => rustls_native_certs::load_certs_from_paths(Some(bundle.as_ref()), None),
        None => rustls_native_certs::load_native_certs(),
    };
    if let Some(bundle) = bundle.filter(|_| found.certs.is_empty()) {
        return Err(Failure::Settings(format!("no certificate can be read from {bundle}")));
    }
    let roots = Vec::from_iter(found.certs.iter().map(|der| Certificate::from_der(der).to_owned()));
    #[allow(deprecated, reason = "the links use ring too, and AWS-LC would add minutes to the build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(provider);
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        .max_redirects(0)
        .max_idle_connections(16)
        .max_idle_connections_per_host(16)
        .timeout_connect(Some(TIMEOUT))
        .timeout_per_read(Some(TIMEOUT))
        .timeout_per_write(Some(TIMEOUT));
    Ok(config.build().into())
}

fn failed(error: impl ToString) -> Error {
    Error::unexpected(error.to_string())
}

#[derive(Debug)]
struct Http {
    agent: Agent,
    /// The token service that the user has named in place of Amazon's. `reqsign` overlooks it for a profile's role.
    sts: Option<String>,
}

impl HttpSend for Http {
    async fn http_send(&self, mut request: http::Request<Bytes>) -> Result<http::Response<Bytes>, Error> {
        if let Some(sts) = &self.sts
            && let Some(path) = request.uri().path_and_query()
            && request
                .uri()
                .host()
                .is_some_and(|host| host.starts_with("sts.") && host.contains(".amazonaws.com"))
        {
            *request.uri_mut() = format!("{}{path}", sts.trim_end_matches('/')).parse().map_err(failed)?;
        }
        let timeout = if request.uri().scheme_str() == Some("http") { METADATA_TIMEOUT } else { TIMEOUT };
        let request =
            self.agent.configure_request(request.map(Vec::from)).timeout_connect(Some(timeout)).build();
        let (head, mut body) = self.agent.run(request).map_err(failed)?.into_parts();
        Ok(http::Response::from_parts(head, body.read_to_vec().map_err(failed)?.into()))
    }
}

#[derive(Debug)]
struct Host;

impl FileRead for Host {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>, Error> {
        std::fs::read(path).map_err(|error| failed(format!("cannot read {path}")).with_source(error))
    }
}

impl CommandExecute for Host {
    /// Its output alone says whether it has worked, since a keeper reaps every child by itself.
    async fn command_execute(&self, program: &str, arguments: &[&str]) -> Result<CommandOutput, Error> {
        let run = || {
            let (mut command, mut stdout) = (Command::new(program), Vec::new());
            let mut child = command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
            let read = child.stdout.take().map(|pipe| pipe.take(MAX_OUTPUT).read_to_end(&mut stdout));
            let _ = child.wait();
            read.transpose().map(|_| stdout)
        };
        let stdout = run().map_err(|error| failed(format!("cannot run {program}: {error}")))?;
        Ok(CommandOutput { status: i32::from(stdout.is_empty()), stdout, stderr: Vec::new() })
    }
}

impl CryptoProvider for Host {
    fn sha1(&self, input: &[u8]) -> Result<[u8; 20], Error> {
        digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input).as_ref().try_into().map_err(failed)
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32], Error> {
        digest::digest(&digest::SHA256, input).as_ref().try_into().map_err(failed)
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Result<[u8; 20], Error> {
        let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key);
        hmac::sign(&key, input).as_ref().try_into().map_err(failed)
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32], Error> {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input).as_ref().try_into().map_err(failed)
    }
}
