//! Joins the coordinator's sequences, which wait for inputs, to its driver, which hands them in.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;
use std::time::Instant;

use proto::{Ask, Error, Event, Order, RequestId};
use wire::Audience;

use crate::interface::{Input, Output};
use crate::task::{LocalReply, LocalTask, StoreReply, StoreTask};

/// Clones are the same port. It is the only state that the coordinator's parts share.
#[derive(Clone)]
pub(crate) struct Port(Rc<RefCell<State>>);

struct State {
    now: Instant,
    inputs: VecDeque<Input>,
    outputs: VecDeque<Output>,
    deadline: Option<Instant>,
    last_id: RequestId,
    is_closed: bool,
}

/// One of the two families of tasks.
pub(crate) trait Family {
    type Reply;

    fn output(self, id: RequestId) -> Output;

    /// The result in `input` if that is the one of task `id`, or else `input`.
    fn result(input: Input, id: RequestId) -> Result<Result<Self::Reply, Error>, Input>;
}

impl Family for StoreTask {
    type Reply = StoreReply;

    fn output(self, id: RequestId) -> Output {
        Output::Store(id, self)
    }

    fn result(input: Input, id: RequestId) -> Result<Result<StoreReply, Error>, Input> {
        match input {
            Input::Stored(done, result) if done == id => Ok(result),
            other => Err(other),
        }
    }
}

impl Family for LocalTask {
    type Reply = LocalReply;

    fn output(self, id: RequestId) -> Output {
        Output::Local(id, self)
    }

    fn result(input: Input, id: RequestId) -> Result<Result<LocalReply, Error>, Input> {
        match input {
            Input::Done(done, result) if done == id => Ok(result),
            other => Err(other),
        }
    }
}

/// The contents of a reply to a request of type `R`.
pub(crate) fn unwrap<R: Ask<Requests, Replies>, Requests, Replies>(
    reply: Replies,
) -> Result<R::Reply, Error> {
    R::unwrap(reply).ok_or_else(wrong_reply)
}

pub(crate) fn wrong_reply() -> Error {
    Error::failed("got a wrong reply", "it does not fit the request", "report this as a bug")
}

impl Port {
    pub fn new(now: Instant) -> Self {
        let (inputs, outputs, deadline, last_id, is_closed) = Default::default();
        Self(Rc::new(RefCell::new(State { now, inputs, outputs, deadline, last_id, is_closed })))
    }

    pub fn deliver(&self, now: Instant, input: Input) {
        let mut state = self.0.borrow_mut();
        if !state.is_closed {
            state.now = now;
            state.inputs.push_back(input);
        }
    }

    /// The inputs that [`Self::perform`] has kept, and nothing has taken since.
    pub fn take_kept(&self) -> VecDeque<Input> {
        std::mem::take(&mut self.0.borrow_mut().inputs)
    }

    pub fn take_output(&self) -> Option<Output> {
        self.0.borrow_mut().outputs.pop_front()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.0.borrow().deadline
    }

    /// Drops all that is sent or delivered from now on.
    pub fn close(&self) {
        let mut state = self.0.borrow_mut();
        (state.is_closed, state.deadline) = (true, None);
    }

    /// The time of the last input.
    pub fn now(&self) -> Instant {
        self.0.borrow().now
    }

    pub fn send(&self, output: Output) {
        let mut state = self.0.borrow_mut();
        if !state.is_closed {
            state.outputs.push_back(output);
        }
    }

    pub fn order(&self, audience: Audience, order: Order) {
        self.send(Output::Order(audience, order));
    }

    pub fn emit(&self, event: Event) {
        self.send(Output::Event(event));
    }

    pub fn new_id(&self) -> RequestId {
        let mut state = self.0.borrow_mut();
        state.last_id.0 += 1;
        state.last_id
    }

    /// Waits for an input, which is [`Input::Tick`] if nothing else comes before `deadline`.
    pub async fn next(&self, deadline: Option<Instant>) -> Input {
        self.0.borrow_mut().deadline = deadline;
        poll_fn(|_| self.0.borrow_mut().inputs.pop_front().map_or(Poll::Pending, Poll::Ready)).await
    }

    pub fn begin_task<F: Family>(&self, task: F) -> RequestId {
        let id = self.new_id();
        self.send(task.output(id));
        id
    }

    /// Has the driver do `task` while the job has no daemons. Signals and commands are kept for the next attempt.
    pub async fn perform<F: Family, T: Ask<F, F::Reply>>(&self, task: T) -> Result<T::Reply, Error> {
        let (id, mut kept) = (self.begin_task::<F>(task.into()), Vec::new());
        let result = loop {
            match F::result(self.next(None).await, id) {
                Ok(result) => break result,
                // A report is from daemons that are gone.
                Err(Input::Report(..) | Input::Tick) => {}
                Err(input) => kept.push(input),
            }
        };
        kept.into_iter().rev().for_each(|input| self.0.borrow_mut().inputs.push_front(input));
        unwrap::<T, _, _>(result?)
    }
}
