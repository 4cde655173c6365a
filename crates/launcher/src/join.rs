//! `--join`: every host starts its own rankrun, and they meet.
//!
//! One of them, the *leader*, becomes the job's launcher. Each of the others, a *follower*, starts its host's daemon
//! when the leader says so, shows that host's output, and exits with the leader's status. What a follower runs, and
//! which files it touches, is settled by its own command line alone.

mod follower;
mod leader;
mod meeting;

use link::wait::{self, Signals};
use proto::{Error, Plan, Starter};

use self::meeting::Role;
use crate::frontend::prepare_process;
use crate::join_protocol::{Hello, Join};

/// Like [`run`](crate::run), for one host's share of a job. The plan is of that host alone.
pub fn join(mut plan: Plan, join: Join) -> Result<(), Error> {
    plan.spec.attempt.starter = Starter::Join;
    environment::give_store_key(&mut plan.spec.job.environment, &join.secret);
    let terms =
        (join.nodes.clone(), join.ranks, plan.spec.is_savable(), env!("CARGO_PKG_VERSION").to_owned());
    let (name, role) = (plan.spec.attempt.head.clone(), join.role.clone());
    let hello = Hello { name, slots: join.slots, node_rank: join.node_rank, role, terms };
    let take_part = async {
        let mut signals = prepare_process(&mut plan)?;
        match unless_stopped(&mut signals, meeting::find_role(&join, &plan.spec)).await? {
            Role::Leader(post) => leader::lead(plan, &join, hello, post, signals).await,
            Role::Follower(connection) => follower::follow(plan, &join, hello, connection, signals).await,
        }
    };
    wait::block_on(take_part).map_err(Error::cannot("start"))?.map_err(explain_restart)
}

/// Only `rankrun restart` has `--seq` and `--force`, and it reaches hosts in a way that this user may not have set up.
fn explain_restart(error: Error) -> Error {
    if !error.helps().iter().any(|help| help.contains("`rankrun restart")) {
        return error;
    }
    error.help(
        "hosts cannot join `rankrun restart`, so run it once: in a Slurm allocation, with -H and hosts that \
         ssh reaches, or with `-H localhost` to have all ranks here",
    )
}

async fn unless_stopped<T>(
    signals: &mut Signals,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let stop = async {
        loop {
            if let Some(failure) = coordinator::stopped_by(signals.next().await) {
                return Err(failure);
            }
        }
    };
    tokio::select! {
        outcome = work => outcome,
        stopped = stop => stopped,
    }
}
