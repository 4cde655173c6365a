//! Pseudo-terminals whose master is the caller's or the job's, with their settings and unread output.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::fs::{OFlags, major, minor};
use rustix::io::{Errno, ioctl_fionread};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, ptsname, unlockpt};
use rustix::termios::{
    OptionalActions, OutputModes, Winsize, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize,
};
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteArray, ByteBuf};
use sys::terminal::{set_terminal_settings, terminal_device, terminal_settings};

use super::description::{Description, Id, readiness, readiness_for};
use super::opened::Opened;
use crate::error::{During, Error, Result};
use crate::remote::Remote;

/// How long the kernel gets to make room for output that we put back.
const TIMEOUT: Duration = Duration::from_secs(2);

/// The most unread output that can be saved. It is all in the reader's buffer, and so certain to fit again;
/// how much the kernel holds behind that buffer depends on how it was written.
const MAX_OUTPUT: u64 = 4000;

/// The masters that a capture has found, by their slaves' device numbers.
pub type Masters = HashMap<u64, Id>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Terminal {
    /// Absent once the terminal has been hung up.
    master: Option<Master>,
    slaves: Vec<Id>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Master {
    id: Id,
    settings: ByteArray<64>,
    size: [u16; 4],
    output: ByteBuf,
}

pub(super) fn is_pseudo_terminal(description: &Description) -> bool {
    // `/dev/tty` stands for the controlling terminal of whoever opened it.
    let is_alias = (major(description.metadata().rdev()), minor(description.metadata().rdev())) == (5, 0);
    description.metadata().file_type().is_char_device()
        && (is_master(description) || is_alias || major(description.metadata().rdev()) == 136)
}

fn is_master(description: &Description) -> bool {
    (major(description.metadata().rdev()), minor(description.metadata().rdev())) == (5, 2)
}

pub(super) fn capture(ends: &[&Description]) -> Result<(Vec<Terminal>, Masters)> {
    let (masters, mut slaves): (Vec<&Description>, Vec<&Description>) =
        ends.iter().partition(|end| is_master(end));
    let (mut terminals, mut by_device) = (Vec::new(), Masters::new());
    for master in masters {
        let device = terminal_device(master.as_fd())?;
        let belongs_to_it =
            |slave: &mut &Description| terminal_device(slave.as_fd()).is_ok_and(|own| own == device);
        let slaves = slaves.extract_if(.., belongs_to_it).map(|slave| slave.id()).collect();
        terminals.push(Terminal { master: Some(Master::capture(master)?), slaves });
        by_device.insert(device, master.id());
    }
    for slave in slaves {
        if !readiness(slave)?.contains(PollFlags::HUP) {
            return Err(slave.refused_as_outside(format_args!("the terminal {}", slave.shown_as().display())));
        }
        terminals.push(Terminal { master: None, slaves: vec![slave.id()] });
    }
    Ok((terminals, by_device))
}

impl Master {
    fn capture(master: &Description) -> Result<Self> {
        let slave = open_slave(master.as_fd(), OFlags::RDWR)?;
        if ioctl_fionread(&slave)? > 0 {
            return Err(Error::not_now("a rank's terminal has unread input"));
        }
        let settings = ByteArray::new(terminal_settings(slave.as_fd())?);
        let Winsize { ws_row, ws_col, ws_xpixel, ws_ypixel } = tcgetwinsize(master)?;

        // A terminal cannot be peeked at, so its output is taken out and put back.
        if ioctl_fionread(master)? > MAX_OUTPUT
            || !readiness_for(&slave, PollFlags::OUT)?.contains(PollFlags::OUT)
        {
            return Err(Error::not_now("a rank's terminal is full of output that nobody has read"));
        }
        let (mut output, mut buffer) = (Vec::new(), [0; 4096]);
        while readiness(master)?.contains(PollFlags::IN) {
            let length = rustix::io::read(master, &mut buffer)?;
            output.extend(&buffer[..length]);
        }
        put_output(&slave, &output)?;
        Ok(Self {
            id: master.id(),
            settings,
            size: [ws_row, ws_col, ws_xpixel, ws_ypixel],
            output: output.into(),
        })
    }
}

/// Makes the terminal of this `master` the controlling one of a new session's leader.
pub fn make_controlling(leader: &Remote, master: Id, opened: &Opened) -> Result<()> {
    let name = ptsname(opened.get(master)?, Vec::new())?;
    let path = leader.stage_path(OsStr::from_bytes(name.as_bytes()).as_ref())?;
    // The descriptor goes with all the others that the process is not meant to have.
    leader.call(libc::SYS_openat, &[0, path, libc::O_RDONLY as u64]).map(drop).during("open its terminal")
}

/// Puts a process group in the foreground of a session leader's controlling terminal, if the group is still there.
pub fn set_foreground(leader: &Remote, group: i32) -> Result<()> {
    let terminal = leader
        .call(libc::SYS_openat, &[0, leader.stage_path("/dev/tty".as_ref())?, libc::O_RDONLY as u64])?;
    let _ = leader.call(libc::SYS_ioctl, &[terminal, libc::TIOCSPGRP as _, leader.stage(&[group as u64])?]);
    Ok(())
}

impl Terminal {
    pub fn restore(&self, opened: &mut Opened) -> Result<()> {
        let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        unlockpt(&master)?;
        for &id in &self.slaves {
            opened.insert(id, open_slave(master.as_fd(), opened.flags(id) & OFlags::ACCMODE)?)?;
        }
        let Some(Master { id, settings, size, output }) = &self.master else { return Ok(()) };
        // Opened even if the job has no slave left, since only closing one makes the master see an end.
        let slave = open_slave(master.as_fd(), OFlags::RDWR)?;
        set_terminal_settings(slave.as_fd(), settings)?;
        let [ws_row, ws_col, ws_xpixel, ws_ypixel] = *size;
        tcsetwinsize(&master, Winsize { ws_row, ws_col, ws_xpixel, ws_ypixel })?;
        put_output(&slave, output)?;
        opened.insert(*id, master)
    }
}

fn open_slave(master: BorrowedFd, access: OFlags) -> io::Result<OwnedFd> {
    let flags = access | OFlags::NOCTTY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    Ok(ioctl_tiocgptpeer(master, OpenptFlags::from_bits_retain(flags.bits()))?)
}

/// Writes output that has been through newline translation already, and must not go through it again.
fn put_output(slave: &OwnedFd, mut output: &[u8]) -> Result<()> {
    if output.is_empty() {
        return Ok(());
    }
    let settings = tcgetattr(slave)?;
    let mut raw = settings.clone();
    raw.output_modes -= OutputModes::OPOST;
    tcsetattr(slave, OptionalActions::Now, &raw)?;
    let deadline = Instant::now() + TIMEOUT;
    while !output.is_empty() && Instant::now() < deadline {
        match rustix::io::write(slave, output) {
            Ok(written) => output = &output[written..],
            // A kernel worker moves bytes on to the reader's buffer, and wakes nobody when it has.
            Err(Errno::AGAIN | Errno::INTR) => std::thread::sleep(Duration::from_millis(1)),
            Err(_) => break,
        }
    }
    tcsetattr(slave, OptionalActions::Now, &settings)?;
    match output.len() {
        0 => Ok(()),
        lost => Err(Error::failed(format_args!("{lost} bytes of its output did not fit back in"))),
    }
}
