//! The daemon: one for each host. It does what the launcher orders, and reports what happens.
//!
//! Its one thread never waits for a disk or a process; the [keeper](crate::keeper) does.

mod checkpoint;
mod children;
mod clients;
mod facts;
mod host;
mod input;
mod mesh;
mod output;
mod poller;
mod wire_up;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::rc::Rc;

use wire::{Bootstrap, DaemonId, Decoder, Problem, Report, Tag};

use self::host::Host;
use self::mesh::{Event, Mesh};
use crate::failure::{problem, reason, status};
use crate::keeper::Keeper;
use crate::start::Announcement;
use crate::wait;

/// Serves the job whose bootstrap comes on stdin. Returns the exit status.
pub fn run() -> u8 {
    // The launcher, too, reads a failure from stdout, where the root fails before it has taken up its link.
    let announce =
        |announcement: Announcement<'_>| drop(io::stdout().write_all(announcement.line().as_bytes()));
    announce(Announcement::Ready);
    match start() {
        Ok(()) => 0,
        Err(problem) => {
            announce(Announcement::Failed(&problem));
            status::LAUNCHER
        }
    }
}

fn start() -> Result<(), Problem> {
    let failed = |error| crate::start::cannot_start(reason(&error), "");
    let bootstrap = read_bootstrap().map_err(failed)?;
    detach().map_err(failed)?;
    let file_limit = sys::process::raise_file_limit();
    let keeper = Keeper::fork(&bootstrap.spec, bootstrap.identity.daemon, file_limit)?;
    wait::block_on(serve(bootstrap, keeper)).map_err(failed)?
}

fn read_bootstrap() -> io::Result<Bootstrap> {
    let (mut stdin, mut decoder) =
        (File::from(io::stdin().as_fd().try_clone_to_owned()?), Decoder::default());
    loop {
        if let Some(frame) = decoder.next_frame().map_err(io::Error::other)? {
            return wire::decode(&frame.message.body).map_err(io::Error::other);
        }
        let mut piece = [0; 16 << 10];
        match stdin.read(&mut piece)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => decoder.buffer().extend_from_slice(&piece[..length]),
        }
    }
}

/// Makes this process independent of the login that started it, and heir to its keeper's children.
fn detach() -> io::Result<()> {
    rustix::thread::set_name(c"rankrun")?;
    sys::signal::ignore(libc::SIGHUP);
    sys::process::seal_inherited_descriptors()?;
    Ok(rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?)
}

async fn serve(bootstrap: Bootstrap, keeper: Keeper) -> Result<(), Problem> {
    let Bootstrap { identity, parent, spec } = bootstrap;
    let (me, spec) = (identity.daemon, Rc::new(spec));
    let failed = |error| problem("cannot serve ranks", reason(&error), "");
    let mut terminations = crate::wait::Signals::catch(&[libc::SIGTERM]).map_err(failed)?;
    let mut mesh = Mesh::join(spec.clone(), identity, parent).await?;
    let mut host = Host::new(spec, me, keeper).map_err(failed)?;
    loop {
        let outcome = tokio::select! {
            event = mesh.next() => match event {
                Event::Message(from, message) => match message.tag {
                    Tag::ORDER if from == DaemonId::ROOT => host.obey(message, &mut mesh),
                    _ => host.hear(from, message),
                },
                Event::Tick => Ok(host.tick(&mut mesh)),
                Event::Settled => Ok(()),
                Event::Orphaned => break,
            },
            work = host.next() => host.work(work, &mut mesh),
            _ = terminations.next() => Ok(mesh.report(&Report::Terminated)),
        };
        if let Err(problem) = outcome.and_then(|()| host.speak(&mut mesh)) {
            mesh.report(&Report::Failed(problem));
        }
    }
    // The daemons below clear up while this one does.
    let children = mesh.leave();
    let keeper = host.into_keeper().dismiss().await;
    children.wait().await;
    drop(keeper);
    Ok(())
}
