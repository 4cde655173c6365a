//! Creates System V objects under chosen ids, in a new IPC namespace of this process's making, and copies the messages
//! of POSIX queues.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::{fs, io, ptr};

use libc::{c_int, c_long, c_void};

use crate::checked;

/// Where Linux systems show POSIX queues. A path below it names a queue, whether or not anything is mounted there.
pub const QUEUE_DIRECTORY: &str = "/dev/mqueue";

const NEW: c_int = libc::IPC_CREAT | libc::IPC_EXCL;

/// Creates a set of System V semaphores. Ids must come in ascending order. One that `is_used` gets a `sem_otime`.
pub fn create_semaphores(
    id: c_int,
    key: libc::key_t,
    mode: u16,
    values: &[u16],
    is_used: bool,
) -> io::Result<()> {
    // SAFETY: these two calls take only numbers.
    let create = || unsafe { libc::semget(key, values.len() as c_int, NEW | c_int::from(mode)) };
    // SAFETY: as above.
    create_as(id, "sem", create, |other| unsafe { libc::semctl(other, 0, libc::IPC_RMID) })?;
    if is_used {
        let mut is_zero = libc::sembuf { sem_num: 0, sem_op: 0, sem_flg: libc::IPC_NOWAIT as i16 };
        // SAFETY: the kernel reads one operation.
        checked(unsafe { libc::semop(id, &raw mut is_zero, 1) })?;
    }
    // SAFETY: the kernel reads one value for each semaphore of the set.
    checked(unsafe { libc::semctl(id, 0, libc::SETALL, values.as_ptr()) }).map(drop)
}

/// Creates a System V message queue. Ids must come in ascending order. Each message begins with its type.
///
/// `capacity` is its `msg_qbytes`. Only root gets more than the kernel's default.
pub fn create_queue<'a>(
    id: c_int,
    key: libc::key_t,
    mode: u16,
    capacity: Option<u64>,
    messages: impl Iterator<Item = &'a [u8]>,
) -> io::Result<()> {
    // SAFETY: this call takes only numbers.
    let create = || unsafe { libc::msgget(key, NEW | c_int::from(mode)) };
    // SAFETY: removal ignores the null argument.
    create_as(id, "msg", create, |other| unsafe { libc::msgctl(other, libc::IPC_RMID, ptr::null_mut()) })?;
    // SAFETY: all fields of a `msqid_ds` are integers.
    let mut status: libc::msqid_ds = unsafe { std::mem::zeroed() };
    // SAFETY: the kernel writes one `msqid_ds`.
    checked(unsafe { libc::msgctl(id, libc::IPC_STAT, &raw mut status) })?;
    let (default, capacity) = (status.msg_qbytes, capacity.unwrap_or(status.msg_qbytes));
    let mut resize = |bytes| {
        status.msg_qbytes = bytes;
        // SAFETY: the kernel reads one `msqid_ds`.
        match checked(unsafe { libc::msgctl(id, libc::IPC_SET, &raw mut status) }) {
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => Ok(()),
            outcome => outcome.map(drop),
        }
    };
    // The capacity may have been lowered below what the queue held.
    resize(capacity.max(default))?;
    for message in messages {
        let length = message.len().checked_sub(size_of::<c_long>()).ok_or(io::ErrorKind::InvalidData)?;
        // SAFETY: the kernel reads the type and `length` bytes after it, which is all of `message`.
        checked(unsafe { libc::msgsnd(id, message.as_ptr().cast(), length, libc::IPC_NOWAIT) })?;
    }
    resize(capacity)
}

/// Where `/proc/sys` is read-only, an id can only be had by using up all before it.
fn create_as(
    id: c_int,
    kind: &str,
    create: impl Fn() -> c_int,
    remove: impl Fn(c_int) -> c_int,
) -> io::Result<()> {
    let _ = fs::write(format!("/proc/sys/kernel/{kind}_next_id"), id.to_string());
    let mut last = -1;
    loop {
        match checked(create())? {
            got if got == id => return Ok(()),
            got if got > id || got <= last => {
                return Err(io::Error::other(format!("the kernel gave id {got} instead of {id}")));
            }
            got => last = checked(remove(got)).map(|_| got)?,
        }
    }
}

/// Creates System V shared memory segments with chosen ids, in a new IPC namespace of this process's making.
#[derive(Debug, Default)]
pub struct SegmentMaker {
    /// Where segments are attached that only take up room, and go when they are detached.
    fillers: Vec<*mut c_void>,
    /// The round that they were made in.
    round: c_int,
}

impl SegmentMaker {
    /// Ids must come in ascending order.
    ///
    /// Containers make `/proc/sys` read-only, and the id can then only be had by using up all before it. The
    /// kernel hands out slots in rounds, which an id's high bits count, and makes a round longer the more
    /// slots are taken. So those of the last round are kept taken, or it might end short of the one we need.
    pub fn create(&mut self, id: c_int, key: libc::key_t, size: usize, mode: c_int) -> io::Result<()> {
        const SLOT_BITS: u32 = 15;
        let _ = fs::write("/proc/sys/kernel/shm_next_id", id.to_string());
        if std::mem::replace(&mut self.round, id >> SLOT_BITS) != self.round {
            self.free_slots();
        }
        let mut last = -1;
        loop {
            // SAFETY: this call takes only numbers.
            let got = unsafe { libc::shmget(key, size, libc::IPC_CREAT | libc::IPC_EXCL | mode) };
            checked(got)?;
            if got == id {
                return Ok(());
            } else if got > id || got <= last {
                return Err(io::Error::other(format!("the kernel gave id {got} instead of {id}")));
            } else if got >> SLOT_BITS == self.round {
                // SAFETY: the kernel chooses an address that is not in use.
                match unsafe { libc::shmat(got, ptr::null(), libc::SHM_RDONLY) } {
                    libc::MAP_FAILED => return Err(io::Error::last_os_error()),
                    filler => self.fillers.push(filler),
                }
            }
            // SAFETY: removal ignores the null argument. It frees the key at once.
            checked(unsafe { libc::shmctl(got, libc::IPC_RMID, ptr::null_mut()) })?;
            last = got;
        }
    }

    fn free_slots(&mut self) {
        for filler in self.fillers.drain(..) {
            // SAFETY: we attached it, and nothing refers to its memory.
            unsafe { libc::shmdt(filler) };
        }
    }
}

impl Drop for SegmentMaker {
    fn drop(&mut self) {
        self.free_slots();
    }
}

/// A POSIX message queue, opened not to block.
#[derive(Clone, Copy, Debug)]
pub struct PosixQueue<'a>(pub BorrowedFd<'a>);

/// The kernel's `mq_attr`: flags, the most messages, the most bytes in one, and how many there are.
type Attributes = [i64; 8];

impl PosixQueue<'_> {
    /// Makes one with these [`limits`](Self::limits). Its name has no slash.
    pub fn create(name: &CStr, [messages, bytes]: [i64; 2]) -> io::Result<OwnedFd> {
        let attributes: Attributes = [0, messages, bytes, 0, 0, 0, 0, 0];
        let flags = c_long::from(libc::O_RDWR | libc::O_CREAT | libc::O_EXCL | libc::O_NONBLOCK);
        // SAFETY: the kernel only reads the name and the attributes.
        let number = unsafe {
            libc::syscall(libc::SYS_mq_open, name.as_ptr(), flags, 0o600usize, &raw const attributes)
        };
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(unsafe { OwnedFd::from_raw_fd(checked(number)? as c_int) })
    }

    /// Whether this process's IPC namespace has a queue of this name, be it another user's.
    pub fn exists(name: &CStr) -> bool {
        let flags = c_long::from(libc::O_RDONLY);
        // SAFETY: the kernel only reads the name.
        match checked(unsafe { libc::syscall(libc::SYS_mq_open, name.as_ptr(), flags, 0usize, 0usize) }) {
            Ok(number) => {
                // SAFETY: the descriptor is new, so nothing else owns it.
                drop(unsafe { OwnedFd::from_raw_fd(number as c_int) });
                true
            }
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }

    /// The most messages, and the most bytes in one.
    pub fn limits(self) -> io::Result<[i64; 2]> {
        let mut attributes: Attributes = [0; _];
        // SAFETY: the kernel writes one `mq_attr`.
        checked(unsafe {
            libc::syscall(libc::SYS_mq_getsetattr, self.number(), 0usize, &raw mut attributes)
        })?;
        Ok([attributes[1], attributes[2]])
    }

    /// Takes the next message and its priority, if there is one. `room` is the limit on its length.
    pub fn receive(self, room: usize) -> io::Result<Option<(u32, Vec<u8>)>> {
        let (mut text, mut priority) = (vec![0; room], 0u32);
        // SAFETY: the kernel writes at most `room` bytes to `text`, and one number to `priority`.
        let length = unsafe {
            libc::syscall(
                libc::SYS_mq_timedreceive,
                self.number(),
                text.as_mut_ptr(),
                room,
                &raw mut priority,
                0usize,
            )
        };
        match checked(length) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            length => text.truncate(length? as usize),
        }
        Ok(Some((priority, text)))
    }

    /// Adds a message.
    pub fn send(self, priority: u32, text: &[u8]) -> io::Result<()> {
        // SAFETY: the kernel only reads `text`.
        checked(unsafe {
            libc::syscall(
                libc::SYS_mq_timedsend,
                self.number(),
                text.as_ptr(),
                text.len(),
                priority as usize,
                0usize,
            )
        })
        .map(drop)
    }

    fn number(self) -> c_long {
        self.0.as_raw_fd().into()
    }
}
