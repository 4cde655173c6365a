//! All that a process knows of its job, and how the hub's notices change it. It does no I/O: what it has for the hub
//! comes out of [`State::next_frame`].

mod handlers;
mod hooks;
mod inbox;
mod mailbox;
mod outbox;
mod peers;
mod safe_points;
mod send_queue;

use std::collections::HashMap;

use bytes::Bytes;
use hub::frame;
use hub::protocol::{JobInfo, Notice, Refusal, Request, Welcome};
use plan::Rank;

use self::handlers::{Handler, Handlers};
pub use self::hooks::HooksId;
pub(crate) use self::hooks::{Hooks, Layer, Saver, Settings, SharedLayer, SharedSaver, in_section};
pub(crate) use self::inbox::PostId;
use self::mailbox::Mailbox;
pub(crate) use self::outbox::{Outgoing, Receipt};
use self::peers::Peers;
pub(crate) use self::safe_points::SafePoints;
use self::send_queue::SendQueue;
use crate::error::{Error, Result};
use crate::loss::Loss;
use crate::message::Message;
use crate::saved;

type Reply = std::result::Result<Bytes, Refusal>;

pub(crate) struct State {
    job: JobInfo,
    queue: SendQueue,
    /// Why the connection has ended.
    broken: Option<Error>,
    last_id: u64,
    /// An entry for each request whose reply is waited for.
    replies: HashMap<u64, Option<Reply>>,
    mailbox: Mailbox,
    handlers: Handlers,
    hooks: Hooks,
}

/// The connection's side.
impl State {
    /// `messages` are those of the snapshot that the program was started from.
    pub fn new(welcome: &Welcome, messages: Option<saved::Messages>) -> Self {
        let (job, mut queue) = (welcome.job.clone(), SendQueue::default());
        let mut mailbox = Mailbox::new(welcome.rank, job.size, welcome.losses.clone());
        messages.into_iter().for_each(|messages| mailbox.restore(messages, &mut queue));
        Self {
            hooks: Hooks::new(job.mode),
            job,
            queue,
            broken: None,
            last_id: 0,
            replies: HashMap::new(),
            mailbox,
            handlers: Handlers::default(),
        }
    }

    /// Takes a notice from the hub. `start_runner` starts a thread that runs the hooks, for the request with this number.
    pub fn handle(&mut self, notice: Notice, payload: Bytes, start_runner: impl FnOnce(u64) -> Result<()>) {
        match notice {
            Notice::Welcome(_) => {}
            Notice::Message { from, tag } => self.mailbox.arrive(from, tag, payload, &mut self.queue),
            Notice::Credit(receiver, cost) => self.mailbox.credit(receiver, cost, &mut self.queue),
            Notice::Ended(ending) => {
                if self.mailbox.ended(ending, &mut self.queue) {
                    self.handlers.wake_thread();
                }
            }
            Notice::Reply(id, outcome) => {
                self.replies.entry(id).and_modify(|reply| *reply = Some(outcome.map(|()| payload)));
            }
            Notice::Ping => self.request(&Request::Pong),
            Notice::Hook(serial, request) => {
                self.hooks(|hooks| hooks.handle(serial, request, || start_runner(serial)))
            }
            Notice::Restored(job) => {
                self.job = JobInfo { size: self.job.size, ..job };
                self.hooks.restored(self.job.mode);
                self.mailbox.lose_all_tools(&mut self.queue);
            }
        }
    }

    pub fn has_frames(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn next_frame(&mut self) -> Option<Vec<u8>> {
        self.queue.pop()
    }

    pub fn hang_up(&mut self, why: &str) {
        self.broken.get_or_insert(Error::Detached(why.into()));
        self.handlers.stop_thread();
    }

    /// Why the connection has ended, if it has.
    pub fn broken(&self) -> Option<&Error> {
        self.broken.as_ref()
    }
}

/// The program's side.
impl State {
    pub fn job(&self) -> &JobInfo {
        &self.job
    }

    pub fn peers(&self) -> &Peers {
        self.mailbox.peers()
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Sends a request that has no reply.
    pub fn request(&mut self, request: &Request) {
        self.queue.request(request);
    }

    /// Sends the request that `with_id` makes, and returns its id. Its reply is kept until [`Self::end_call`].
    pub fn begin_call(&mut self, with_id: impl FnOnce(u64) -> Request, payload: &[u8]) -> u64 {
        let id = self.new_id();
        self.replies.insert(id, None);
        self.queue.push(frame::whole(&with_id(id), &[payload]));
        id
    }

    pub fn take_reply(&mut self, id: u64) -> Option<Reply> {
        self.replies.get_mut(&id)?.take()
    }

    pub fn end_call(&mut self, id: u64) {
        self.replies.remove(&id);
    }

    /// Whether [`Self::send`] can accept a message for `to` now.
    pub fn can_send(&self, to: Option<Rank>) -> bool {
        self.broken.is_none() && self.mailbox.has_room(to)
    }

    pub fn send(&mut self, message: Outgoing) {
        self.mailbox.send(message, &mut self.queue);
    }

    /// Takes back a message for `to`, unless it has left.
    pub fn withdraw(&mut self, to: Option<Rank>, receipt: &Receipt) {
        self.mailbox.withdraw(to, receipt, &mut self.queue);
    }

    pub fn post(&mut self, tag: u32, from: Option<Rank>, persists: bool) -> Result<PostId> {
        let id = (tag, self.new_id());
        self.mailbox.post(id, from, persists, &mut self.queue).map(|()| id)
    }

    /// The outcome of a posted receive, or `None` if it has to wait.
    ///
    /// `is_stuck` is asked only in a job of one rank. It says whether the program's threads cannot send any more.
    pub fn receive(
        &mut self,
        id: PostId,
        from: Option<Rank>,
        is_stuck: impl FnOnce() -> bool,
    ) -> Option<Result<Message>> {
        // Hooks on the library's thread may send at any snapshot.
        self.mailbox.receive(id, from, || !self.hooks.is_on_thread() && is_stuck(), &mut self.queue)
    }

    pub fn cancel(&mut self, id: PostId) {
        self.mailbox.cancel(id, &mut self.queue);
    }

    pub fn save_messages(&self) -> saved::Messages {
        self.mailbox.save()
    }

    pub fn handlers(&mut self) -> &mut Handlers {
        &mut self.handlers
    }

    /// A handler, and a loss that it is now to be told of.
    pub fn next_handler_call(&mut self) -> Option<(Handler, Loss)> {
        self.handlers.next_call(self.mailbox.peers().losses())
    }

    /// Changes the hooks' state, and applies what follows from that to the messages and the hub.
    pub fn hooks<T>(&mut self, change: impl FnOnce(&mut Hooks) -> T) -> T {
        let outcome = change(&mut self.hooks);
        self.mailbox.set_flow(self.hooks.flow(), &mut self.queue);
        self.hooks.take_requests().for_each(|request| self.queue.request(&request));
        outcome
    }
}
