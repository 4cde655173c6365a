//! Pseudo-terminals.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes, Winsize};

use crate::checked;

/// The rows and columns of `fd`, if it is a terminal.
pub fn size(fd: impl AsFd) -> Option<(u16, u16)> {
    termios::tcgetwinsize(fd).ok().map(|size| (size.ws_row, size.ws_col))
}

/// Sets the rows and columns of a terminal.
pub fn resize(fd: impl AsFd, (rows, columns): (u16, u16)) -> io::Result<()> {
    Ok(termios::tcsetwinsize(fd, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })?)
}

/// Opens a terminal that passes output on unchanged. Returns the reading end, then the program's.
pub fn open(size: (u16, u16)) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
    let mut modes = termios::tcgetattr(&slave)?;
    modes.output_modes.remove(OutputModes::OPOST);
    termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
    resize(&master, size)?;
    Ok((master, slave))
}

/// Room for any architecture's kernel `termios`.
pub type Settings = [u8; 64];

/// Reads a terminal's settings.
pub fn terminal_settings(terminal: BorrowedFd) -> io::Result<Settings> {
    let mut settings: Settings = [0; _];
    // SAFETY: this request writes one kernel `termios`, which fits.
    checked(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TCGETS, settings.as_mut_ptr()) })?;
    Ok(settings)
}

/// Replaces a terminal's settings, without waiting for its output to drain.
pub fn set_terminal_settings(terminal: BorrowedFd, settings: &Settings) -> io::Result<()> {
    // SAFETY: this request reads one kernel `termios`, which is no longer than `settings`.
    checked(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TCSETS, settings.as_ptr()) }).map(drop)
}

/// The device number of the terminal that a descriptor leads to, which for a master is its slave.
pub fn terminal_device(terminal: BorrowedFd) -> io::Result<u64> {
    let mut device: libc::c_uint = 0;
    // SAFETY: this request writes one unsigned int.
    checked(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCGDEV, &raw mut device) })?;
    Ok(device.into())
}
