//! Why a request has failed, whether to repeat it, and what to tell the user.

use std::fmt;
use std::path::PathBuf;

use serde::Deserialize;

/// The most of a server's own words that is shown.
const MAX_MESSAGE: usize = 200;

#[derive(Debug)]
pub(crate) enum Failure {
    /// The settings are wrong, as this says.
    Settings(String),
    /// There are no credentials, perhaps for this reason.
    Credentials(Option<String>),
    /// No whole answer has come from this server.
    Transport(String, ureq::Error),
    Refused(Refusal),
    /// The server has answered something else than S3 does.
    Unexpected(&'static str),
}

/// S3's `Error` document. Its other fields may repeat the request, with its key and token, and so are not read.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Refusal {
    pub code: String,
    #[serde(default)]
    message: String,
    #[serde(skip)]
    pub status: u16,
    /// Where the bucket is, if the server says.
    #[serde(skip)]
    pub region: Option<String>,
}

impl Refusal {
    pub fn parse(body: &[u8]) -> Option<Self> {
        quick_xml::de::from_reader(body).ok()
    }
}

impl Failure {
    pub fn is(&self, code: &str) -> bool {
        matches!(self, Self::Refused(refusal) if refusal.code == code)
    }

    pub fn has_status(&self, status: u16) -> bool {
        matches!(self, Self::Refused(refusal) if refusal.status == status)
    }

    /// Whether S3's documentation says to try again. An error within an answer with status 200 is such a one.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Transport(_, error) => !is_about_certificate(error),
            Self::Refused(Refusal { status: 200 | 408 | 429 | 500 | 502..=504, .. }) => true,
            _ => ["RequestTimeout", "ConditionalRequestConflict", "OperationAborted"]
                .iter()
                .any(|it| self.is(it)),
        }
    }

    pub fn at(self, action: &'static str, path: PathBuf) -> snapshot::Error {
        snapshot::Error::Store { action, path, why: self.to_string(), help: self.help() }
    }

    fn help(&self) -> &'static str {
        match self {
            Self::Settings(_) => "check the AWS_* variables and ~/.aws/config",
            Self::Credentials(_) => {
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the host a role"
            }
            Self::Transport(_, error) if is_about_certificate(error) => {
                "set AWS_CA_BUNDLE to a file with the certificate of the server's authority"
            }
            Self::Transport(..) => {
                "check AWS_ENDPOINT_URL, and that every host of the job reaches the server"
            }
            Self::Refused(refusal) => match &*refusal.code {
                "NoSuchBucket" => "check its name, or make the bucket first",
                "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "ExpiredToken" | "InvalidToken" => {
                    "check the credentials, or renew them"
                }
                "AccessDenied" => {
                    "allow s3:ListBucket, s3:GetObject, s3:PutObject, s3:DeleteObject and s3:AbortMultipartUpload, \
                     and check this host's clock"
                }
                "PermanentRedirect" | "AuthorizationQueryParametersError" => {
                    "set AWS_REGION to the bucket's region"
                }
                _ if self.is_transient() => "try again when the server is well",
                _ => "check that AWS_ENDPOINT_URL leads to an S3 server",
            },
            Self::Unexpected(_) => "use a server that behaves as Amazon S3 does",
        }
    }
}

fn is_about_certificate(error: &ureq::Error) -> bool {
    let inner = match error {
        ureq::Error::Rustls(error) => Some(error),
        ureq::Error::Io(error) => error.get_ref().and_then(|inner| inner.downcast_ref()),
        _ => None,
    };
    matches!(inner, Some(rustls::Error::InvalidCertificate(_)))
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Settings(why) => out.write_str(why),
            Self::Credentials(None) => out.write_str("there are no credentials for it"),
            Self::Credentials(Some(why)) => write!(out, "cannot get credentials for it: {why}"),
            // These two would show the URL, which is signed.
            Self::Transport(server, ureq::Error::BadUri(_) | ureq::Error::RequireHttpsOnly(_)) => {
                write!(out, "{server} is no valid address")
            }
            Self::Transport(server, ureq::Error::Io(error)) => {
                write!(out, "no answer from {server}: {error}")
            }
            Self::Transport(server, error) => write!(out, "no answer from {server}: {error}"),
            Self::Refused(Refusal { status, code, .. }) if code.is_empty() => {
                write!(out, "the server answers with HTTP status {status}")
            }
            Self::Refused(Refusal { code, message, .. }) => {
                write!(
                    out,
                    "the server says {code:.MAX_MESSAGE$}: {:.MAX_MESSAGE$}",
                    message.trim_end_matches('.')
                )
            }
            Self::Unexpected(what) => write!(out, "the server {what}"),
        }
    }
}
