//! A link over a TCP connection.

use std::ffi::c_int;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::ioctl::{Getter, Opcode, ioctl};
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags};

use super::ended;
use crate::tuning::{TCP_DIRECT, TCP_STAGE};

pub struct Tcp {
    pub(super) socket: OwnedFd,
    stage: Box<[u8]>,
    /// The part of `stage` that has been received and not consumed.
    unread: Range<usize>,
}

impl Tcp {
    /// `socket` is connected, and does not block.
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        net::sockopt::set_tcp_nodelay(&socket, true)?;
        Ok(Self { socket, stage: vec![0; TCP_STAGE].into(), unread: 0..0 })
    }

    pub(super) fn write(&mut self, head: &[u8], body: &[u8]) -> io::Result<usize> {
        let parts = [IoSlice::new(head), IoSlice::new(body)];
        match net::sendmsg(&self.socket, &parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            Err(Errno::PIPE | Errno::CONNRESET) => Err(ended()),
            result => Ok(result?),
        }
    }

    pub(super) fn peek(&mut self, least: usize) -> io::Result<&[u8]> {
        if self.unread.len() < least {
            self.stage.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            self.unread.end += receive(&self.socket, &mut self.stage[self.unread.end..])?;
        }
        Ok(if self.unread.len() < least { &[] } else { &self.stage[self.unread.clone()] })
    }

    pub(super) fn consume(&mut self, length: usize) {
        self.unread.start += length;
    }

    pub(super) fn has_unsent(&self) -> bool {
        const SIOCOUTQNSD: Opcode = 0x894b;
        // SAFETY: this request writes one `int`.
        unsafe { ioctl(&self.socket, Getter::<SIOCOUTQNSD, c_int>::new()) }.is_ok_and(|bytes| bytes > 0)
    }

    /// `None` where the stage has to be used, or is the faster way.
    pub(super) fn read_directly(&mut self, into: &mut [u8]) -> Option<io::Result<usize>> {
        (self.unread.is_empty() && into.len() >= TCP_DIRECT).then(|| receive(&self.socket, into))
    }
}

impl Drop for Tcp {
    /// Closing with unread input resets the connection, and that would lose what is still on its way out.
    fn drop(&mut self) {
        let unread = rustix::io::ioctl_fionread(&self.socket).unwrap_or(0) as usize;
        for _ in 0..unread.div_ceil(TCP_STAGE) {
            let _ = receive(&self.socket, &mut self.stage);
        }
    }
}

fn receive(socket: &OwnedFd, into: &mut [u8]) -> io::Result<usize> {
    match net::recv(socket, into, RecvFlags::empty()) {
        Ok((0, _)) | Err(Errno::CONNRESET) => Err(ended()),
        Ok((length, _)) => Ok(length),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(error) => Err(error.into()),
    }
}
