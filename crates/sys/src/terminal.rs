//! Pseudo-terminals.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes, Winsize};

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
