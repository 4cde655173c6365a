//! The daemon: one for each host. It does what the launcher orders, and reports what happens.
//!
//! Its one thread never waits for a disk or a process; the keeper does.

mod batch;
mod benchmark;
mod busy_poll;
mod checkpoints;
mod children;
mod clients;
mod connection;
mod facts;
mod host;
mod input;
mod keeper;
mod labels;
mod library;
mod mesh;
mod output;
mod poller;
mod proxy;
mod recording;
mod reply;
mod stalls;
mod token;
mod wire_up;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Instant;

use link::start::Announcement;
use link::start::slurm::COPY_PREFIX;
use link::wait;
use proto::text::reason;
use proto::{Bootstrap, Error, Kind, Report};
use wire::{DaemonId, Decoder, Frame, Tag};

use self::busy_poll::BusyPoll;
use self::host::{Host, cannot_serve};
use self::mesh::{Event, Mesh};
use self::proxy::{Lifeline, Relay};
use self::recording::Recording;
use crate::keeper::KeeperHandle;

/// Serves the job whose bootstrap comes on stdin. Returns the exit status.
pub fn run() -> u8 {
    // The launcher, too, reads a failure from stdout, where the root fails before it has taken up its link.
    let announce =
        |announcement: Announcement<'_>| drop(io::stdout().write_all(announcement.line().as_bytes()));
    announce(Announcement::Ready);
    let Ok(found) = find_role() else { return Kind::Launcher.status() };
    let Some((bootstrap, lifeline)) = found else { return 0 };
    let me = bootstrap.identity.daemon;
    start(bootstrap, lifeline)
        .inspect_err(|error| announce(Announcement::Failed(me, error)))
        .map_or(Kind::Launcher.status(), |()| 0)
}

/// Serves a step of a script, in a process that the script's agent has forked. Returns the exit status.
pub fn run_for_script(bootstrap: Bootstrap) -> u8 {
    let (name, host) = (bootstrap.spec.job.name.clone(), bootstrap.spec.host_name(bootstrap.identity.daemon));
    // Without a link, the step's launcher cannot be told.
    let report = |error: Error| drop(writeln!(io::stderr(), "rankrun: step {name}: {}", error.on(&host)));
    start(bootstrap, None).map_err(report).map_or(Kind::Launcher.status(), |()| 0)
}

/// Which daemon this process is to be. `None` in a [`proxy`], once its work is done.
fn find_role() -> io::Result<Option<(Bootstrap, Option<Lifeline>)>> {
    let mut stdin = Stdin {
        file: io::stdin().as_fd().try_clone_to_owned()?.into(),
        decoder: Decoder::default(),
        has_ended: false,
    };
    if let Ok(copy) = std::env::current_exe()
        && copy.to_str().is_some_and(|copy| copy.starts_with(COPY_PREFIX))
    {
        let _ = std::fs::remove_file(copy);
    }
    let bootstrap: Bootstrap = loop {
        match stdin.next_frame()? {
            Some(frame) => break wire::decode(&frame.message.body).map_err(io::Error::other)?,
            None if stdin.fill()? => {}
            None => return Ok(None),
        }
    };
    if bootstrap.is_for_slurm_step() || bootstrap.spec.attempt.is_in_slurm && bootstrap.spec.is_savable() {
        return Ok(proxy::run(bootstrap, stdin)?.map(|(bootstrap, lifeline)| (bootstrap, Some(lifeline))));
    }
    Ok(Some((bootstrap, None)))
}

fn start(bootstrap: Bootstrap, lifeline: Option<Lifeline>) -> Result<(), Error> {
    let failed = |error| Error::cannot_start_daemon(reason(&error));
    detach().map_err(failed)?;
    link::log::start(bootstrap.spec.attempt.log_filter.as_deref());
    let file_limit = sys::process::raise_file_limit();
    let (spec, me) = (&bootstrap.spec, bootstrap.identity.daemon);
    let is_recorded = spec.takes_images() && spec.host_of(me).is_some();
    let (enrolment, enrolments) =
        is_recorded.then(supervisor::enrolment).transpose().map_err(failed)?.unzip();
    let keeper = KeeperHandle::fork(spec, me, file_limit, enrolment)?;
    let recording = Recording::new(&bootstrap, keeper.session(), enrolments).map_err(failed)?;
    let mirror = spec.attempt.object_store.as_ref().and_then(|store| store.mirror.clone());
    let ledger = spec.attempt.ledger.clone().filter(|_| me == DaemonId::ROOT);
    let outcome = wait::block_on_task(serve(bootstrap, keeper, recording, lifeline));
    // In case the launcher was killed.
    ledger.iter().flat_map(|path| pool::Ledger::open(path)).for_each(pool::Ledger::remove);
    mirror.filter(|_| me == DaemonId::ROOT).inspect(|mirror| checkpoints::remove_if_orphaned(mirror));
    outcome.map_err(failed)?
}

/// The frames that come before there is an event loop.
struct Stdin {
    file: File,
    decoder: Decoder,
    has_ended: bool,
}

impl Stdin {
    fn next_frame(&mut self) -> io::Result<Option<Frame>> {
        self.decoder.next_frame().map_err(io::Error::other)
    }

    /// Waits for more. Returns false at the end.
    fn fill(&mut self) -> io::Result<bool> {
        let mut piece = [0; 16 << 10];
        let length = self.file.read(&mut piece)?;
        self.decoder.buffer().extend_from_slice(&piece[..length]);
        self.has_ended = length == 0;
        Ok(!self.has_ended)
    }
}

/// Makes this process independent of the login that started it, and heir to its keeper's children.
fn detach() -> io::Result<()> {
    rustix::thread::set_name(c"rankrun")?;
    [libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2].into_iter().for_each(sys::signal::ignore);
    sys::process::seal_inherited_descriptors()?;
    Ok(rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?)
}

async fn serve(
    bootstrap: Bootstrap,
    keeper: KeeperHandle,
    recording: Recording,
    lifeline: Option<Lifeline>,
) -> Result<(), Error> {
    let Bootstrap { identity, parent, spec } = bootstrap;
    let (me, spec) = (identity.daemon, Rc::new(spec));
    let mut terminations = link::wait::Signals::catch(&[libc::SIGTERM]).map_err(cannot_serve)?;
    let mut relay = lifeline.map(|lifeline| Relay::new(lifeline, &spec)).transpose().map_err(cannot_serve)?;
    let mut mesh = Mesh::join(spec.clone(), identity, parent).await?;
    let mut host = Host::new(spec, me, keeper, recording).map_err(cannot_serve)?;
    let mut busy_poll = BusyPoll::default();
    loop {
        let outcome = tokio::select! {
            event = mesh.next() => match event {
                Event::Message(from, message) => match message.tag {
                    Tag::ORDER if from == DaemonId::ROOT => host.obey(message, &mut mesh),
                    // The rank that is to answer needs the core.
                    Tag::HUB => host.hear(from, message, &mut mesh),
                    _ => {
                        busy_poll.note_message(Instant::now());
                        host.hear(from, message, &mut mesh)
                    }
                },
                Event::Tick => {
                    host.tick(&mut mesh);
                    Ok(())
                }
                Event::Settled => Ok(()),
                Event::Orphaned => break,
            },
            work = host.next() => host.work(work, &mut mesh),
            Some(heard) = async { Some(relay.as_mut()?.next().await) } => {
                let Some(signal) = heard else { break };
                mesh.report(&Report::Signalled(signal));
                Ok(())
            }
            () = link::log::ready() => {
                link::log::take().into_iter().for_each(|line| mesh.report(&Report::Log(line)));
                Ok(())
            }
            never = busy_poll.run() => never,
            signal = terminations.next() => {
                mesh.report(&Report::Signalled(signal));
                Ok(())
            }
        };
        if let Err(error) = outcome.and_then(|()| host.flush(&mut mesh)) {
            mesh.report(&Report::Failed(error));
        }
    }
    let _gate = pool::Gate::close();
    // The daemons below clear up while this one does.
    let children = mesh.leave();
    let (keeper, recording) = host.into_parts();
    let keeper = keeper.dismiss().await;
    children.wait().await;
    drop(keeper);
    // Only now, since a change that waits for the root would go ahead unrecorded.
    recording.close();
    Ok(())
}
