//! What a daemon does for programs that link rankrun's library: messages, values, fences and checkpoint hooks.
//!
//! One [`Hub`] serves the ranks of one host, and the tools that attach there. It owns no socket and reads no clock:
//! bytes and [`Mail`] go in through its methods, and what must be done comes out of [`Hub::poll`]. All of it can be
//! [saved](Hub::save) and [restored](Hub::restore).
//!
//! `connections`, `endpoints`, `values`, `fences` and `hooks` each keep their own state. `hub` passes requests and
//! mail to them, and routes their replies.

#![forbid(unsafe_code)]

mod connections;
mod endpoints;
mod fences;
pub mod frame;
mod hooks;
mod hub;
pub mod limits;
mod mail;
mod output;
pub mod protocol;
pub mod saved;
mod values;

pub use hub::Hub;
pub use mail::{Addressees, ClientId, Mail};
pub use output::{HookSummary, Output};
