//! What a daemon does for programs that link rankrun's library: messages, values, fences and cues.
//!
//! One [`Hub`] serves the ranks of one host, and the tools that attach there. It owns no socket and reads no clock:
//! bytes and [`Mail`] go in through its methods, and what must be done comes out of [`Hub::poll`]. All of it is one
//! value that serde can save and load.

#![forbid(unsafe_code)]

mod clients;
mod cues;
mod fences;
pub mod frame;
pub mod limits;
mod mail;
mod post;
pub mod protocol;
mod values;

pub use clients::{ClientId, Hub};
pub use cues::Tally;
pub use mail::{Addressees, Mail, Output};
