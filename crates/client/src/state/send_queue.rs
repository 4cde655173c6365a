//! The frames that wait to be written to the hub, in order.

use std::collections::VecDeque;

use hub::frame;
use hub::protocol::Request;

#[derive(Default)]
pub(super) struct SendQueue(VecDeque<Vec<u8>>);

impl SendQueue {
    /// Adds a request that has no payload.
    pub fn request(&mut self, request: &Request) {
        self.push(frame::start(request, 0));
    }

    pub fn push(&mut self, frame: Vec<u8>) {
        self.0.push_back(frame);
    }

    pub fn pop(&mut self) -> Option<Vec<u8>> {
        self.0.pop_front()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
