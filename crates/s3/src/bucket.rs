//! Opens a prefix, and gives it the face of a [`Storage`].

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use snapshot::storage::{Lease, LockState, Object, Renewal, Upload};
use snapshot::{Error, Storage};

use crate::client::{Client, RETRY_TIME};
use crate::failure::{Failure, Refusal};
use crate::lease::Leases;
use crate::listing;
use crate::object::Remote;
use crate::settings::Settings;
use crate::upload::Multipart;

/// For how long the first request is repeated. If that one fails, a wrong setting is likelier than an outage.
const FIRST_RETRY_TIME: Duration = Duration::from_secs(2);

type Variables = Vec<(OsString, OsString)>;

/// One job's prefix in a bucket.
#[derive(Debug)]
pub struct Bucket {
    client: Arc<Client>,
    leases: Leases,
}

impl Bucket {
    /// The prefix at `url`. The `variables` take the place of this process's own. Asks no server.
    pub fn at(url: &Path, variables: &[(OsString, OsString)]) -> Result<Self, Error> {
        client(url, variables).map(Self::new).map_err(|failure| failure.at("open", url.into()))
    }

    /// Likewise, but makes sure that the prefix can be listed, and follows Amazon to the bucket's region.
    pub fn open(url: &Path, variables: &[(OsString, OsString)]) -> Result<Self, Error> {
        let probe = |client: &Client| listing::page(client, &client.location.below(""), &[("max-keys", "1")]);
        let open = || {
            let mut client = client(url, variables)?;
            client.retry_time = FIRST_RETRY_TIME;
            match probe(&client) {
                Err(Failure::Refused(Refusal { region: Some(region), .. }))
                    if region != client.settings.region =>
                {
                    client.settings.region = region;
                    client = Client::new(client.location, client.settings)?;
                    probe(&client)?
                }
                outcome => outcome?,
            };
            client.retry_time = RETRY_TIME;
            Ok(Self::new(client))
        };
        open().map_err(|failure: Failure| failure.at("open", url.into()))
    }

    fn new(client: Client) -> Self {
        let client = Arc::new(client);
        Self { leases: Leases::new(client.clone()), client }
    }

    /// The variables with which another host finds the same bucket, though it may lack this one's files. Keys that never
    /// expire are among them. Any others each host gets, and renews, by itself.
    pub fn variables(&self) -> Variables {
        let settings = &self.client.settings;
        let mut found = vec![("AWS_REGION", settings.region.clone())];
        found.extend(settings.endpoint.clone().map(|endpoint| ("AWS_ENDPOINT_URL_S3", endpoint)));
        if let Some(keys) =
            settings.credential().ok().filter(|it| it.expires_in.is_none() && it.session_token.is_none())
        {
            found.extend([
                ("AWS_ACCESS_KEY_ID", keys.access_key_id),
                ("AWS_SECRET_ACCESS_KEY", keys.secret_access_key),
            ]);
            found.push(("AWS_SESSION_TOKEN", String::new()));
        }
        let own = std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"AWS_"));
        own.chain(found.into_iter().map(|(name, value)| (name.into(), value.into()))).collect()
    }
}

fn client(url: &Path, variables: &[(OsString, OsString)]) -> Result<Client, Failure> {
    let location = url.to_str().unwrap_or_default().parse().map_err(Failure::Settings)?;
    Client::new(location, Settings::load(variables)?)
}

impl Storage for Bucket {
    fn name(&self, key: &str) -> PathBuf {
        self.client.name(key)
    }

    fn create(&self, key: &str) -> Result<Box<dyn Upload>, Error> {
        Ok(Box::new(Multipart::new(self.client.clone(), key)))
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<(), Error> {
        self.client.put(key, bytes, None).map(drop).map_err(self.client.failed("write", key))
    }

    /// One connection to S3 carries about 90 MB/s.
    fn transfers(&self) -> usize {
        12
    }

    fn open(&self, key: &str) -> Result<Option<Box<dyn Object>>, Error> {
        let object = Remote::open(&self.client, key).map_err(self.client.failed("open", key))?;
        Ok(object.map(|object| Box::new(object) as _))
    }

    fn has(&self, key: &str) -> bool {
        let is_below = || {
            let page = listing::page(&self.client, &self.client.location.below(key), &[("max-keys", "1")]);
            page.is_ok_and(|page| !page.contents.is_empty())
        };
        Remote::open(&self.client, key).is_ok_and(|object| object.is_some() || is_below())
    }

    fn list(&self, prefix: &str) -> Result<Vec<String>, Error> {
        let below = self.client.location.below(prefix);
        let names =
            listing::names(&self.client, &below, false).map_err(self.client.failed("list", prefix))?;
        let components = names.iter().map(|name| name[below.len()..].trim_end_matches('/'));
        // Some tools mark a folder with an object of its name.
        let components = BTreeSet::from_iter(components.filter(|it| !it.is_empty()));
        Ok(components.into_iter().map(String::from).collect())
    }

    fn delete(&self, key: &str) -> Result<(), Error> {
        listing::delete(&self.client, key).map_err(self.client.failed("remove", key))
    }

    fn lock(&self) -> Result<Box<dyn Lease>, Error> {
        self.leases.take()
    }

    fn lock_state(&self) -> LockState {
        self.leases.state()
    }

    fn renew_lease(&self, number: u64) -> bool {
        self.leases.renew(number)
    }

    fn expire_lease(&self, renewal: Renewal) -> Result<(), Error> {
        self.leases.expire(renewal)
    }
}
