//! Brings a job back to a snapshot, or its files back to its start.
//!
//! | Memory images | A program that saves itself | The start |
//! |---|---|---|
//! | examine the parts; plan the undoing | unpack the ranks' files | plan the undoing |
//! | undo; rebuild the ranks, stopped | | undo |
//! | keep; take the output back; release | show the saved output | keep; take the output back |
//!
//! Until the undoing is kept, a failure makes each host put the files as they were.

mod cuts;
mod undo;
mod unpack;

use std::collections::BTreeMap;

use bytes::Bytes;
use plan::HostId;
use proto::request::{self, Examine};
use proto::{Error, Kind, Order};
use tracing::info;
use wire::DaemonId;

pub(crate) use self::undo::Rollback;
use self::unpack::unpack;
use super::fabric;
use super::relay::ask_about_parts;
use crate::attempt::{Attempt, PhaseError};
use crate::barrier::Barrier;
use crate::hang_guard::HangGuard;
use crate::machines;
use crate::task::{RestorePoint, RewindOutput};

/// What one attempt goes back to, and what has come of that.
pub(crate) struct Restore<'a> {
    /// `None` for the job's start.
    point: Option<&'a RestorePoint>,
    /// Whether the user wants the snapshot even if the files cannot be taken back to it exactly.
    is_forced: bool,
    /// Whether the job goes back because something failed.
    is_recovery: bool,
    /// Whether the hosts have begun to rebuild the ranks.
    is_rebuilding: bool,
    lacks_file: bool,
    damage: Option<Error>,
}

impl<'a> Restore<'a> {
    pub fn new(point: Option<&'a RestorePoint>, is_forced: bool, is_recovery: bool) -> Self {
        Self { point, is_forced, is_recovery, is_rebuilding: false, lacks_file: false, damage: None }
    }

    pub fn point(&self) -> Option<&'a RestorePoint> {
        self.point
    }

    /// Whether a file that the snapshot needs is missing, or not as it was.
    pub fn lacks_file(&self) -> bool {
        self.lacks_file
    }

    /// Why the snapshot cannot be used, if an earlier one is worth a try.
    pub fn into_damage(self) -> Option<Error> {
        self.damage
    }

    /// Returns whether the ranks run, or may be started.
    pub async fn run(&mut self, attempt: &mut Attempt<'_>, guard: &mut HangGuard) -> bool {
        let spec = attempt.spec();
        let outcome = match self.point {
            Some(point) if spec.saves_itself() => unpack(attempt, point).await,
            Some(point) => self.restore_images(attempt, guard, point).await,
            None if spec.takes_images() => self.return_to_start(attempt, guard).await,
            None => Ok(()),
        };
        let is_restored = outcome.map_err(|failure| self.give_up(attempt, failure)).is_ok();
        // Restored ranks have been released, and may have failed already. Others must not start then.
        is_restored && (self.is_rebuilding || !attempt.has_failed())
    }

    /// Has every host check its part and plan its share of the undoing. Changes no file. Gives the hosts' resolvers.
    pub async fn examine(
        &self,
        attempt: &mut Attempt<'_>,
        point: &RestorePoint,
        is_dry_run: bool,
    ) -> Result<(Vec<Bytes>, Rollback), PhaseError> {
        let spec = attempt.spec();
        let parts = Vec::from_iter(point.parts.iter().map(|part| (spec.daemon_on(HostId(part.host)), *part)));
        let examined = ask_about_parts(attempt, point.seq, &parts, |source| Examine { source }).await?;
        let (resolvers, files) =
            examined.into_iter().map(|(daemon, it)| (it.resolver, (daemon, it.files))).unzip();
        Ok((resolvers, Rollback::plan(attempt, Some(point.seq), files, self.is_forced, is_dry_run).await?))
    }

    async fn restore_images(
        &mut self,
        attempt: &mut Attempt<'_>,
        guard: &mut HangGuard,
        point: &RestorePoint,
    ) -> Result<(), PhaseError> {
        let (resolvers, mut rollback) = self.examine(attempt, point, false).await?;
        rollback.undo(attempt).await?;

        info!("restoring snapshot {}", point.seq);
        self.is_rebuilding = true;
        let mut barrier = Barrier::hosts(attempt, request::Restore { resolvers, secret: attempt.secret() });
        // Hosts that restore wait for each other, so a host that has given up would keep the rest waiting.
        barrier
            .wait(attempt, None, |attempt, barrier| attempt.has_failed() || !barrier.errors().is_empty())
            .await;
        if !barrier.errors().is_empty() && !attempt.has_failed() {
            return Err(PhaseError::Hosts(barrier.errors().to_vec()));
        }
        barrier.finish(attempt).await?;

        rollback.keep(attempt, guard).await?;
        attempt.perform(RewindOutput { snapshot: Some((point.seq, point.output)) }).await?;
        attempt.monitor_mut().count_as_exited(point.exited.iter());
        attempt.order_hosts(Order::Release);
        fabric::resume_restored(attempt).await;
        Ok(())
    }

    async fn return_to_start(
        &self,
        attempt: &mut Attempt<'_>,
        guard: &mut HangGuard,
    ) -> Result<(), PhaseError> {
        let mut rollback = Rollback::plan(attempt, None, BTreeMap::new(), self.is_forced, false).await?;
        rollback.undo(attempt).await?;
        rollback.keep(attempt, guard).await?;
        attempt.perform(RewindOutput { snapshot: None }).await
    }

    /// Fails the attempt, or notes damage for which an earlier snapshot is worth a try.
    pub fn give_up(&mut self, attempt: &mut Attempt<'_>, failure: PhaseError) {
        let errors = match failure {
            PhaseError::Ending => return,
            PhaseError::Launcher(error) if error.kind() == Kind::Damaged => vec![(DaemonId::ROOT, error)],
            PhaseError::Launcher(error) => return attempt.monitor_mut().cause_mut().interrupt(error),
            PhaseError::Hosts(errors) => errors,
        };
        for (daemon, error) in errors {
            self.lacks_file |= error.kind() == Kind::Outdated;
            match (error.kind(), self.point) {
                (Kind::Damaged, Some(_)) => return self.damage = Some(error),
                (Kind::Damaged, None) => {
                    let help = "to start with the files as they are, run the job without --resume";
                    attempt.interrupt(error.during("cannot go back to the start").help(help));
                }
                (Kind::Outdated | Kind::Launcher, Some(point))
                    if self.may_fall_back(attempt, daemon, point) =>
                {
                    return self.damage = Some(error.on(&attempt.spec().host_name(daemon)));
                }
                _ if self.is_rebuilding => attempt.monitor_mut().cause_mut().host_failed(daemon, error),
                _ => attempt.monitor_mut().refuse(daemon, error),
            }
        }
    }

    /// Whether a snapshot that `daemon` cannot restore is passed over. `rankrun restart` leaves that to the user.
    ///
    /// A machine that is new to the job may be at fault itself, and is replaced first. A recovery that fails while it
    /// rebuilds the ranks is tried again, since another host's death may be the cause.
    fn may_fall_back(&self, attempt: &Attempt<'_>, daemon: DaemonId, point: &RestorePoint) -> bool {
        let (spec, control) = (attempt.spec(), attempt.control());
        let had_a_part = |host| machines::is_among(&point.spec.machines(), &spec.machine(host));
        match self.is_recovery {
            true => !self.is_rebuilding && spec.host_of(daemon).is_some_and(had_a_part),
            false => {
                attempt.plan().policy.resume && control.spares().is_empty() && !control.queue().is_moving()
            }
        }
    }
}
