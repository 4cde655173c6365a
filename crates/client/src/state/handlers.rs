//! The program's handlers of losses, and how far each has been told.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, mpsc};

use hub::protocol::Ending;

use crate::loss::{HandlerId, Loss};

pub(crate) type Handler = Arc<Mutex<dyn FnMut(&Loss) + Send>>;

#[derive(Default)]
pub(crate) struct Handlers {
    /// Each with the number of losses that it has been told of.
    added: BTreeMap<HandlerId, (Handler, usize)>,
    /// Wakes the thread that runs them, which ends when this is dropped.
    waker: Option<mpsc::SyncSender<()>>,
}

impl Handlers {
    pub fn has_thread(&self) -> bool {
        self.waker.is_some()
    }

    pub fn set_thread(&mut self, waker: mpsc::SyncSender<()>) {
        self.waker = Some(waker);
    }

    pub fn add(&mut self, id: HandlerId, handler: Handler) {
        self.added.insert(id, (handler, 0));
        self.wake_thread();
    }

    pub fn remove(&mut self, id: HandlerId) -> Option<Handler> {
        self.added.remove(&id).map(|(handler, _)| handler)
    }

    /// A handler, and the oldest of `losses` that it has not been told of.
    pub(super) fn next_call(&mut self, losses: &[Ending]) -> Option<(Handler, Loss)> {
        self.added.values_mut().find_map(|(handler, told)| {
            let loss = Loss::of(losses.get(*told)?);
            *told += 1;
            Some((handler.clone(), loss))
        })
    }

    pub(super) fn wake_thread(&self) {
        self.waker.iter().for_each(|waker| _ = waker.try_send(()));
    }

    pub(super) fn stop_thread(&mut self) {
        self.waker = None;
    }
}
