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

// TEMPORARY: delete from here to the end, and the like block in protocol.rs, once the daemon uses the new names and
// stores `saved::Hub`.
#[doc(hidden)]
pub use output::HookSummary as Tally;

#[doc(hidden)]
impl Hub {
    pub fn cue(&mut self, request: protocol::HookRequest, is_awaited: bool) {
        self.request_hooks(request, is_awaited);
    }

    pub fn cast(&self) -> plan::RankSet {
        self.participants()
    }

    pub fn hurry(&mut self) {
        self.time_out_hooks();
    }

    pub fn latecomer(&self) -> Option<plan::Rank> {
        self.late_rank()
    }

    pub fn release(
        &mut self,
        environment: impl Fn(plan::Rank) -> Vec<(std::ffi::OsString, std::ffi::OsString)>,
    ) {
        self.resume_restored(environment);
    }

    pub fn hear(&mut self, mail: Mail, payload: bytes::Bytes) {
        self.receive_mail(mail, payload);
    }
}

impl serde::Serialize for Hub {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.save().serialize(serializer)
    }
}

impl<'de> serde::Deserialize<'de> for Hub {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        saved::Hub::deserialize(deserializer).map(Self::restore)
    }
}
