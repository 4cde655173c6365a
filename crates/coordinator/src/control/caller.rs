//! A command that waits for the launcher's response.

use proto::Error;
use proto::control::Response;

use crate::interface::{CallId, Output};
use crate::port::Port;

/// Dropping it hangs up.
pub(crate) struct Caller {
    port: Port,
    id: CallId,
    is_held: bool,
}

impl Caller {
    pub fn new(port: Port, id: CallId) -> Self {
        Self { port, id, is_held: false }
    }

    pub fn tell(&self, response: Response) {
        self.port.send(Output::Respond(self.id, response));
    }

    pub fn refuse(self, why: Error) {
        self.tell(Response::Refused(why));
    }

    /// Keeps the command waiting until the launcher has ended.
    pub fn hold(mut self) {
        self.is_held = true;
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        if !self.is_held {
            self.port.send(Output::HangUp(self.id));
        }
    }
}
