//! The layer's thread, which obeys the keeper. Ranks may be computing, so MPI's own calls cannot be waited for.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use super::endpoint::Endpoint;
use super::process::{Pause, Process, random_id};
use crate::control::{self, Reply};

/// Between two polls of the provider in a drain. Ranks may outnumber the cores.
const DRAIN_PAUSE: Duration = Duration::from_micros(50);
const PAUSED_POLL: Duration = Duration::from_millis(5);
const SIG_SETMASK: c_int = 2;

unsafe extern "C" {
    safe fn pthread_sigmask(how: c_int, new: &[u64; 16], old: &mut [u64; 16]) -> c_int;
}

/// Starts the thread, and returns when no snapshot is under way that may have overlooked this process.
pub fn start(directory: &Path) -> io::Result<()> {
    let name = format!("{:x}.{}", random_id(), control::SOCKET);
    let listener = UnixListener::bind(directory.join(&name)).or_else(|_| {
        // A socket's address has room for a short path only.
        let directory = File::open(directory)?;
        UnixListener::bind(format!("/proc/self/fd/{}/{name}", directory.as_raw_fd()))
    })?;
    // The program's signals are for its own threads.
    let mut mask = [0; 16];
    pthread_sigmask(SIG_SETMASK, &[u64::MAX; 16], &mut mask);
    let thread = std::thread::Builder::new().name("rankrun-fabric".into()).spawn(move || serve(&listener));
    pthread_sigmask(SIG_SETMASK, &mask, &mut [0; 16]);
    thread?;
    while directory.join(control::PAUSED).exists() {
        std::thread::sleep(PAUSED_POLL);
    }
    Ok(())
}

fn serve(listener: &UnixListener) {
    let (mut pause, mut is_draining) = (None::<Pause>, false);
    loop {
        match listener.accept().and_then(|(keeper, _)| Ok((read_command(&keeper)?, keeper))) {
            Ok((command, mut keeper)) => {
                let process = pause.get_or_insert_with(Pause::begin).process.as_mut();
                let reply = process.map_or(Ok(Vec::new()), |process| obey(process, command));
                is_draining = reply.is_ok() && matches!(command, control::DRAIN | control::JOIN);
                let _ = listener.set_nonblocking(is_draining);
                pause.take_if(|_| command == control::RESUME && reply.is_ok());
                let _ = keeper.write_all(&control::encode(&reply));
            }
            Err(_) if is_draining => {
                let process = pause.as_mut().and_then(|pause| pause.process.as_mut());
                process.into_iter().flat_map(Process::open_endpoints).for_each(Endpoint::drain);
                std::thread::sleep(DRAIN_PAUSE);
            }
            Err(_) => std::thread::sleep(PAUSED_POLL),
        }
    }
}

fn read_command(mut keeper: &UnixStream) -> io::Result<u8> {
    let mut command = [0];
    keeper.read_exact(&mut command).map(|()| command[0])
}

fn obey(process: &mut Process, command: u8) -> Reply {
    match command {
        control::DRAIN => {
            process.open_endpoints().for_each(Endpoint::drain);
            Ok(process.status().line().into())
        }
        control::CLOSE => process.close().map(|()| Vec::new()),
        control::OPEN => process.open(),
        control::JOIN => process.join().map(|()| Vec::new()),
        _ => process.resume().map(|()| Vec::new()),
    }
}
