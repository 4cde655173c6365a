//! A real S3 server with one bucket, `bucket`, on a site's first host.

use std::net::TcpListener;
use std::path::PathBuf;

use crate::{Job, Launch, Signal, Site, eventually, fixture, peer, retry};

/// The server's credentials.
pub const S3_KEY: &str = "tester";
pub const S3_SECRET: &str = "never-to-be-seen-in-a-snapshot";

/// It speaks TLS if it finds a certificate in `s3/.minio/certs`. Otherwise, on a cluster, requests pass through
/// `tests/programs/s3_gate.py`.
pub struct S3Server<'a> {
    site: &'a Site,
    program: PathBuf,
    address: String,
    server: Option<Job>,
    gate: Option<Job>,
}

impl Site {
    pub fn s3_server(&self) -> Option<S3Server<'_>> {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let (program, address) = (peer("minio/bin/minio")?, format!("127.0.0.1:{port}"));
        let mut server = S3Server { site: self, program, address, server: None, gate: None };
        server.start();
        retry(|| {
            let made = server.request("PUT", "bucket");
            if made.is_empty() { Ok(()) } else { Err(made) }
        });
        if self.is_cluster && !server.has_tls() {
            // The cluster's hosts do not see a checkout that is in /tmp.
            std::fs::copy(fixture("programs/s3_gate.py"), self.path("s3/gate.py")).unwrap();
            let script = format!("cd s3; exec python3 gate.py 80 {}", server.address);
            server.gate.insert(self.shell(&script).user(0).start()).await_output("listening");
        }
        Some(server)
    }
}

impl S3Server<'_> {
    /// Starts it again after [`Self::kill`], with the same data.
    pub fn start(&mut self) {
        let script = format!(
            "mkdir -p s3/data; exec '{}' server --quiet --address {} s3/data",
            self.program.display(),
            self.address
        );
        let variables = [
            ("MINIO_ROOT_USER", S3_KEY),
            ("MINIO_ROOT_PASSWORD", S3_SECRET),
            ("MINIO_BROWSER", "off"),
            ("MINIO_UPDATE", "off"),
        ];
        self.server = Some(self.as_owner(&script).envs(variables).env("HOME", self.site.path("s3")).start());
        eventually("the S3 server is up", || self.request("GET", "").contains("ListAllMyBucketsResult"));
    }

    pub fn kill(&mut self) {
        let mut server = self.server.take().unwrap();
        server.signal(Signal::KILL);
        server.await_exit();
    }

    /// What leads rankrun there, but for the credentials. Nothing then asks a metadata address.
    pub fn whereabouts(&self) -> [(&'static str, String); 2] {
        let url = if self.gate.is_some() { "http://head".into() } else { self.url() };
        [("AWS_ENDPOINT_URL", url.clone()), ("AWS_EC2_METADATA_SERVICE_ENDPOINT", url)]
    }

    /// Likewise, with the credentials.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let keys = [("AWS_ACCESS_KEY_ID", S3_KEY.into()), ("AWS_SECRET_ACCESS_KEY", S3_SECRET.into())];
        self.whereabouts().into_iter().chain(keys).collect()
    }

    /// [`Site::rankrun`], with those.
    pub fn rankrun(&self, arguments: &str) -> Launch<'_> {
        self.site.rankrun(arguments).envs(self.variables())
    }

    /// The server's answer, as curl gets it.
    pub fn request(&self, method: &str, path: &str) -> String {
        self.curl(
            "s3",
            &format!("-H x-amz-content-sha256:UNSIGNED-PAYLOAD -X {method} '{}/{path}'", self.url()),
        )
    }

    /// Its answer to a request for temporary credentials.
    pub fn assume_role(&self) -> String {
        self.curl("sts", &format!("-d 'Action=AssumeRole&Version=2011-06-15' {}/", self.url()))
    }

    fn curl(&self, service: &str, arguments: &str) -> String {
        let script = format!(
            "curl -ksS --aws-sigv4 aws:amz:us-east-1:{service} -u {S3_KEY}:{S3_SECRET} {arguments} 2>&1"
        );
        self.site.shell(&script).run().stdout().into()
    }

    /// Sets one of the gate's rules. An empty pattern ends it.
    pub fn rule(&self, name: &str, pattern: &str) {
        let _ = std::fs::remove_file(self.site.path("s3/held"));
        self.site.write(&format!("s3/{name}"), pattern);
    }

    /// Waits until the rule `hold` has caught a request.
    pub fn await_held(&self) {
        eventually("a request is held", || self.site.path("s3/held").exists());
    }

    fn has_tls(&self) -> bool {
        self.site.path("s3/.minio/certs/public.crt").exists()
    }

    fn url(&self) -> String {
        format!("{}://{}", if self.has_tls() { "https" } else { "http" }, self.address)
    }

    fn as_owner(&self, script: &str) -> Launch<'_> {
        let launch = self.site.shell(script);
        if self.site.is_cluster { launch.user(0) } else { launch }
    }
}
