//! What goes into a coordinator, and what comes out.

use std::rc::Rc;
use std::time::Duration;

use proto::control::{ControlRequest, Response};
use proto::{Error, Event, Order, Report, RequestId, Spec};
use wire::{Audience, DaemonId};

use crate::task::{LocalReply, LocalTask, StoreReply, StoreTask};

/// The driver's number for a command that waits for a response.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub u64);

/// Something that has happened.
#[derive(Debug)]
pub enum Input {
    /// This daemon reports. The driver keeps what is about the ranks' streams to itself.
    Report(DaemonId, Report),
    /// An [`Output::Store`] is done.
    Stored(RequestId, Result<StoreReply, Error>),
    /// An [`Output::Local`] is done.
    Done(RequestId, Result<LocalReply, Error>),
    /// A command has called. It waits until [`Output::HangUp`], or the launcher's end.
    Control(CallId, ControlRequest),
    /// The launcher got this signal.
    Signal(i32),
    /// The rankrun that has joined the job for this daemon got this signal.
    FollowerSignal(DaemonId, i32),
    /// That rankrun's own `--timeout` has run out.
    FollowerTimedOut(DaemonId),
    /// That rankrun got this signal, and the job is to go on without its host.
    HostLeaving(DaemonId, i32),
    /// Hosts have joined, and the job has room for them.
    HostsCame,
    /// Half of the allocation is over, and nobody knows yet how long a snapshot takes.
    AllocationHalfOver,
    /// The allocation has so long left, which is just enough to save the job.
    AllocationEnding(Duration),
    /// The ranks' output cannot be written.
    OutputFailed(Error),
    /// The job cannot go on with this stdin.
    InputFailed(Error),
    /// The launcher runs again after an [`Output::Suspend`].
    Resumed,
    /// The coordinator's deadline has come.
    Tick,
}

/// Something for the driver to do, in this order.
#[derive(Debug)]
pub enum Output {
    /// Send this to these daemons.
    Order(Audience, Order),
    /// Do this in the checkpoint directory, and then give [`Input::Stored`].
    Store(RequestId, StoreTask),
    /// Do this, and then give [`Input::Done`].
    Local(RequestId, LocalTask),
    /// Nobody waits for this task any more. Apart from such tasks, there is never more than one at a time.
    GiveUp(RequestId),
    /// Do this to stdin or the ranks' output, at once.
    Streams(StreamOrder),
    /// Send this to a command that waits.
    Respond(CallId, Response),
    /// That command has had its last response.
    HangUp(CallId),
    /// Tell the user, if it is worth a message.
    Event(Event),
    /// Send what is queued, stop this process as Ctrl-Z would, and then give [`Input::Resumed`].
    Suspend,
}

/// A change to the flow of stdin or the ranks' output.
#[derive(Debug)]
pub enum StreamOrder {
    /// Send stdin to these daemons, whenever the job is running.
    FeedInput(Vec<DaemonId>),
    /// This daemon reads no more stdin.
    DropReader(DaemonId),
    /// The job has more ranks now.
    Grow(Rc<Spec>),
    /// Write the output that [`MarkOutput`](crate::task::MarkOutput) held back.
    ResumeOutput,
    /// Drop that output, since a snapshot has it.
    DropHeldOutput,
    /// Give up the readers of output that are behind.
    DropLaggingOutput,
}
