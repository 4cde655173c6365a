//! What is left to do of a call that a stop has cut short, as further calls.
//!
//! Only those calls have a remainder whose short result a program without signal handlers could never see otherwise.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use libc::c_long;
use rustix::fs::{FileType, OFlags, major, minor};
use rustix::net::{SocketType, sockopt};
use rustix::process::Pid;
use rustix::termios::{LocalModes, SpecialCodeIndex, tcgetattr};
use sys::descriptor::take_descriptor;
use sys::memory::{Address, Memory};
use sys::socket::socket_option;

/// A system call's number and arguments.
pub type Call = (c_long, [u64; 6]);
/// An address and a length, as in an `iovec`.
type Buffer = [u64; 2];

/// With any of these flags, a call on a socket does not wait for its data.
const IMMEDIATE: i32 = libc::MSG_DONTWAIT | libc::MSG_ERRQUEUE | libc::MSG_OOB;

#[derive(Debug)]
pub enum Remainder {
    /// The call's result counts bytes.
    Bytes(Bytes),
    /// It counts messages.
    Messages(Messages),
    /// A peek consumes nothing, so it is made once more from the start. `None` once that is done.
    Peek(Option<Call>),
}

/// The buffers that a call must get through, and the call that moves a piece of one.
#[derive(Debug)]
pub struct Bytes {
    buffers: Vec<Buffer>,
    call: Call,
    /// Which arguments of that call take the piece's address, if any does, and its length.
    address_at: Option<usize>,
    length_at: usize,
}

/// A `sendmmsg` or `recvmmsg`. On a stream, the last message that it has counted may be incomplete.
#[derive(Debug)]
pub struct Messages {
    process: Pid,
    call: Call,
    /// How many messages it waits for.
    count: u64,
    /// Whether the call under way is for the rest of the last message.
    is_completing: bool,
}

/// The kinds of file on which calls wait for more than one byte.
enum Kind {
    /// With its `SO_RCVLOWAT`.
    StreamSocket(u64),
    MessageSocket,
    Pipe,
    /// With the number of bytes that a read waits for.
    Terminal(u64),
    Regular,
    /// `/dev/zero`, `/dev/urandom` and their like.
    Endless,
}

impl Remainder {
    /// That of a call which has returned `done`, if it would have done more but for the stop.
    pub fn of(process: Pid, call: Call, done: u64) -> Option<Self> {
        let mut remainder = match call {
            (libc::SYS_sendmmsg | libc::SYS_recvmmsg, _) => Self::Messages(Messages::of(process, call)?),
            _ => Self::Bytes(Bytes::of(process, call)?),
        };
        let (next, [_, _, _, flags, ..]) = remainder.next_call(done)?;
        let peeks = next == libc::SYS_recvfrom && flags as i32 & libc::MSG_PEEK != 0;
        Some(if peeks { Self::Peek(Some(call)) } else { remainder })
    }

    /// The call to make next, if the program's call would now return `done`.
    pub fn next_call(&mut self, done: u64) -> Option<Call> {
        match self {
            Self::Bytes(bytes) => bytes.next_call(done),
            Self::Messages(messages) => messages.next_call(done),
            Self::Peek(call) => *call,
        }
    }

    /// Takes the `result` of the last [`next_call`](Self::next_call), and returns the new `done`.
    pub fn add(&mut self, done: u64, result: u64) -> io::Result<u64> {
        Ok(match self {
            Self::Messages(messages) if messages.is_completing => {
                messages.set_length(done - 1, messages.length(done - 1)? + result)?;
                done
            }
            Self::Bytes(_) | Self::Messages(_) => done + result,
            Self::Peek(call) => {
                *call = None;
                done.max(result)
            }
        })
    }

    /// Whether a socket's timeout starts over whenever `done` grows.
    pub fn times_each_step(&self) -> bool {
        matches!(self, Self::Messages(_))
    }
}

impl Bytes {
    fn of(process: Pid, (number, arguments): Call) -> Option<Self> {
        let ([a, b, c, d, e, f], memory) = (arguments, Memory(process));
        let vector = |[start, count]: [u64; 2]| -> Option<Vec<Buffer>> {
            let entries = 0..count.min(libc::UIO_MAXIOV as u64);
            entries.map(|index| memory.read_words(Address(start + index * 16)).ok()).collect()
        };
        let message = || vector(memory.read_words(Address(b + 16)).ok()?);
        // A pipe takes what fits, so a short copy into one is always possible.
        let copy = |destination, arguments: [u64; 6], length_at: usize| {
            let buffers = vec![[0, arguments[length_at]]];
            matches!(
                Kind::of(process, destination)?,
                Kind::StreamSocket(_) | Kind::Terminal(_) | Kind::Regular
            )
            .then_some(Self { buffers, call: (number, arguments), address_at: None, length_at })
        };
        match number {
            libc::SYS_write => Self::to_send(process, a, vec![[b, c]], 0),
            libc::SYS_writev => Self::to_send(process, a, vector([b, c])?, 0),
            libc::SYS_pwritev2 if f as i32 == 0 => Self::to_send(process, a, vector([b, c])?, 0),
            libc::SYS_sendto => Self::to_send(process, a, vec![[b, c]], d),
            libc::SYS_sendmsg => Self::to_send(process, a, message()?, c),
            libc::SYS_read => Self::to_receive(process, a, vec![[b, c]], 0),
            libc::SYS_readv => Self::to_receive(process, a, vector([b, c])?, 0),
            libc::SYS_preadv2 if f as i32 == 0 => Self::to_receive(process, a, vector([b, c])?, 0),
            libc::SYS_recvfrom => Self::to_receive(process, a, vec![[b, c]], d),
            libc::SYS_recvmsg => Self::to_receive(process, a, message()?, c),
            libc::SYS_sendfile => copy(a, arguments, 3),
            libc::SYS_copy_file_range => copy(c, arguments, 4),
            // Once it has moved some bytes, a splice does not wait for its pipe to fill again.
            libc::SYS_splice => copy(c, [a, b, c, d, e, f | u64::from(libc::SPLICE_F_NONBLOCK)], 4),
            libc::SYS_getrandom => Some(Self {
                buffers: vec![[a, b]],
                call: (number, arguments),
                address_at: Some(0),
                length_at: 1,
            }),
            _ => None,
        }
    }

    fn to_send(process: Pid, descriptor: u64, buffers: Vec<Buffer>, flags: u64) -> Option<Self> {
        let number = match Kind::of(process, descriptor).filter(|_| flags as i32 & libc::MSG_DONTWAIT == 0)? {
            Kind::StreamSocket(_) => libc::SYS_sendto,
            Kind::Pipe | Kind::Terminal(_) => libc::SYS_write,
            Kind::MessageSocket | Kind::Regular | Kind::Endless => return None,
        };
        Some(Self::through(number, descriptor, buffers, flags))
    }

    fn to_receive(process: Pid, descriptor: u64, mut buffers: Vec<Buffer>, flags: u64) -> Option<Self> {
        let (number, mut wanted) = match Kind::of(process, descriptor)
            .filter(|_| flags as i32 & IMMEDIATE == 0)?
        {
            Kind::StreamSocket(_) if flags as i32 & libc::MSG_WAITALL != 0 => (libc::SYS_recvfrom, u64::MAX),
            Kind::StreamSocket(least) => (libc::SYS_recvfrom, least),
            Kind::Terminal(least) => (libc::SYS_read, least),
            Kind::Endless => (libc::SYS_read, u64::MAX),
            Kind::MessageSocket | Kind::Pipe | Kind::Regular => return None,
        };
        for [_, length] in &mut buffers {
            *length = wanted.min(*length);
            wanted -= *length;
        }
        Some(Self::through(number, descriptor, buffers, flags | libc::MSG_WAITALL as u64))
    }

    /// For the calls that take a descriptor, an address and a length. `read` and `write` ignore the flags.
    fn through(number: c_long, descriptor: u64, buffers: Vec<Buffer>, flags: u64) -> Self {
        Self { buffers, call: (number, [descriptor, 0, 0, flags, 0, 0]), address_at: Some(1), length_at: 2 }
    }

    /// The call for what is left of the first buffer that is not done.
    fn next_call(&self, mut done: u64) -> Option<Call> {
        let [start, length] = self.buffers.iter().find_map(|&[start, length]| {
            let rest = (done < length).then(|| [start + done, length - done]);
            done = done.saturating_sub(length);
            rest
        })?;
        let (number, mut arguments) = self.call;
        self.address_at.into_iter().for_each(|index| arguments[index] = start);
        arguments[self.length_at] = length;
        Some((number, arguments))
    }
}

impl Messages {
    fn of(process: Pid, (number, mut arguments): Call) -> Option<Self> {
        let [descriptor, _, count, flags, ..] = arguments;
        let count = match number {
            libc::SYS_sendmmsg => (count as u32).min(libc::UIO_MAXIOV as u32),
            _ if flags as i32 & libc::MSG_WAITFORONE != 0 => 1,
            _ => count as u32,
        };
        arguments[3] &= !(libc::MSG_WAITFORONE as u64);
        let waits =
            flags as i32 & (IMMEDIATE | libc::MSG_PEEK) == 0 && Kind::of(process, descriptor).is_some();
        waits.then_some(Self {
            process,
            call: (number, arguments),
            count: count.into(),
            is_completing: false,
        })
    }

    /// Moves one message at a time, since a `recvmmsg` for several leaves an error on the socket if it is cut short.
    fn next_call(&mut self, done: u64) -> Option<Call> {
        let (number, [descriptor, _, _, flags, time_left, _]) = self.call;
        let last = (done <= self.count).then_some(done - 1)?;
        let single = if number == libc::SYS_sendmmsg { libc::SYS_sendmsg } else { libc::SYS_recvmsg };
        let rest_of_last =
            Bytes::of(self.process, (single, [descriptor, self.header(last).0, flags, 0, 0, 0]))
                .and_then(|bytes| bytes.next_call(self.length(last).ok()?));
        self.is_completing = rest_of_last.is_some();
        // After each message, `recvmmsg` writes back what is left of its own timeout, and ends if that is nothing.
        let is_overdue = number == libc::SYS_recvmmsg
            && Memory(self.process).read_words(Address(time_left)).is_ok_and(|left| left == [0, 0]);
        let next = (number, [descriptor, self.header(done).0, 1, flags, time_left, 0]);
        rest_of_last.or((done < self.count && !is_overdue).then_some(next))
    }

    fn header(&self, index: u64) -> Address {
        let (_, [_, headers, ..]) = self.call;
        Address(headers) + index * size_of::<libc::mmsghdr>() as u64
    }

    /// Where a message's `msg_len` is, which counts the bytes that have been moved.
    fn length_field(&self, index: u64) -> Address {
        self.header(index) + std::mem::offset_of!(libc::mmsghdr, msg_len) as u64
    }

    fn length(&self, index: u64) -> io::Result<u64> {
        let mut length = [0; 4];
        Memory(self.process).read(self.length_field(index), &mut length)?;
        Ok(u32::from_ne_bytes(length).into())
    }

    fn set_length(&self, index: u64, length: u64) -> io::Result<()> {
        Memory(self.process).write(self.length_field(index), &(length as u32).to_ne_bytes())
    }
}

impl Kind {
    /// `None` also for a stream that is set not to block.
    fn of(process: Pid, descriptor: u64) -> Option<Self> {
        const MEMORY_DEVICES: u32 = 1;
        const TERMINAL_MASTER: (u32, u32) = (5, 2);
        let file = take_descriptor(process, descriptor as i32).ok()?;
        let stat = rustix::fs::fstat(&file).ok()?;
        let device = (major(stat.st_rdev), minor(stat.st_rdev));
        Some(match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => Self::Regular,
            FileType::CharacterDevice if device.0 == MEMORY_DEVICES => Self::Endless,
            _ if rustix::fs::fcntl_getfl(&file).ok()?.contains(OFlags::NONBLOCK) => return None,
            FileType::Fifo => Self::Pipe,
            FileType::Socket if sockopt::socket_type(&file).ok()? == SocketType::STREAM => {
                Self::StreamSocket(low_water_mark(&file)?)
            }
            FileType::Socket => Self::MessageSocket,
            // A master shows the settings of its slave, which do not apply to its own reads.
            FileType::CharacterDevice if device == TERMINAL_MASTER => Self::Terminal(1),
            _ => Self::Terminal(least_input(&file)?),
        })
    }
}

fn low_water_mark(socket: &OwnedFd) -> Option<u64> {
    let mark = socket_option(socket.as_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT).ok()?;
    Some(u32::from_ne_bytes(*mark.first_chunk()?).into())
}

/// `VMIN`, for a raw terminal without a timer. `None` if it is no terminal.
fn least_input(terminal: &OwnedFd) -> Option<u64> {
    let modes = tcgetattr(terminal).ok()?;
    let [least, tenths] = [SpecialCodeIndex::VMIN, SpecialCodeIndex::VTIME].map(|at| modes.special_codes[at]);
    Some(if modes.local_modes.contains(LocalModes::ICANON) || tenths > 0 { 1 } else { least.into() })
}
