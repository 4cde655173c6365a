//! What rankrun's processes agree on: the description of a job, the messages about it, its events and its errors.
//!
//! The launcher sends [`Order`]s to daemons, which send [`Report`]s back. An order that needs an answer is a
//! [`request`]. Commands such as `rankrun ps` talk to the launcher with the messages in [`control`].

mod ask;
mod command;
pub mod control;
mod error;
mod event;
pub mod flow;
mod options;
mod order;
pub mod path;
mod rank;
mod report;
pub mod request;
mod settings;
mod spec;
pub mod text;

pub use ask::{Ask, RequestId};
pub use command::CommandLine;
pub use error::{Error, Kind};
pub use event::{Activity, Event, Hang, Recovery};
pub use options::{CheckpointPolicy, Cost, FileNames, Limits, Logs, Period, Plan, Presentation, Script};
pub use order::{Go, JobUpdate, Order};
pub use rank::{Channel, Ending, Exit, Stream, Thread, Usage};
pub use report::{Facts, Loss, Ready, Report, StartRequest, Traffic};
pub use settings::{Fabric, Network, Readers, Settings};
pub use spec::{
    AttemptSpec, Bootstrap, Build, CheckpointMode, Elastic, Growth, JobSpec, ObjectStore, OwnNode, PbsJob,
    Program, SHARED_PREFIX, Share, Spec, Starter, Variables, is_credential,
};
pub use stacks::{Standstill, Wait};
