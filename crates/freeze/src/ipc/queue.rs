//! A System V message queue, whose messages can be copied without being taken.

use std::mem::offset_of;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::objects::{Object, Ownership, field, list};
use crate::error::{Error, Result, SAVE_IT_YOURSELF};
use crate::remote::{Remote, SCRATCH_LENGTH};
use crate::stopped::StoppedProcess;

/// What comes before a message's text: its type.
const HEAD: usize = size_of::<libc::c_long>();
/// The longest text. The kernel's limit is this too, unless `kernel.msgmax` has been raised.
const MAX_TEXT: u64 = 8192;
/// The most bytes that a queue in a new IPC namespace takes, unless root raises that.
const DEFAULT_CAPACITY: usize = 16384;
const _: () = assert!(MAX_TEXT < SCRATCH_LENGTH);

#[derive(Debug, Serialize, Deserialize)]
pub struct Queue {
    queue: Object,
    /// Oldest first, each as `msgsnd` takes it.
    messages: Vec<ByteBuf>,
    /// Its `msg_qbytes`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    capacity: Option<u64>,
}

impl Queue {
    pub fn capture(process: &StoppedProcess, remote: &Remote, ownership: &Ownership) -> Result<Vec<Self>> {
        const MSG_STAT: u64 = 11;
        const MSG_INFO: u64 = 12;
        const PEEK: u64 = (0o40000 | libc::IPC_NOWAIT) as u64;
        let control = |index, command| (libc::SYS_msgctl, vec![index, command]);
        let mut queues = Vec::new();
        for (queue, status) in list(remote, size_of::<libc::msqid_ds>(), (MSG_INFO, MSG_STAT), control)? {
            let users = [offset_of!(libc::msqid_ds, msg_lspid), offset_of!(libc::msqid_ds, msg_lrpid)];
            if !ownership.covers(users.map(|offset| i32::from_ne_bytes(field(&status, offset)))) {
                continue;
            }
            let mut messages = Vec::<ByteBuf>::new();
            loop {
                let arguments = [queue.id as u64, remote.scratch(), MAX_TEXT, messages.len() as u64, PEEK];
                match remote.call(libc::SYS_msgrcv, &arguments) {
                    Ok(length) => messages.push(remote.fetch(HEAD + length as usize)?.into()),
                    Err(error) if error.raw_os_error() == Some(libc::E2BIG) => {
                        let what =
                            format!("System V queue {} holds a message of over {MAX_TEXT} bytes", queue.id);
                        return Err(Error::refused(process, what, SAVE_IT_YOURSELF));
                    }
                    // The last three are for another program's queue, which it has removed or closed to readers.
                    Err(error) => match error.raw_os_error() {
                        Some(libc::ENOMSG | libc::EINVAL | libc::EIDRM | libc::EACCES) => break,
                        _ => return Err(error.into()),
                    },
                }
            }
            let bytes: usize = messages.iter().map(|message| message.len() - HEAD).sum();
            if bytes > DEFAULT_CAPACITY && !rustix::process::geteuid().is_root() {
                let what = format!("System V queue {} holds over {DEFAULT_CAPACITY} bytes", queue.id);
                return Err(Error::refused(process, what, SAVE_IT_YOURSELF));
            }
            let capacity = u64::from_ne_bytes(field(&status, offset_of!(libc::msqid_ds, msg_qbytes)));
            queues.push(Self { queue, messages, capacity: Some(capacity) });
        }
        Ok(queues)
    }

    pub fn create(&self) -> Result<()> {
        let Object { id, key, mode } = self.queue;
        Ok(sys::ipc::create_queue(
            id,
            key,
            mode,
            self.capacity,
            self.messages.iter().map(|message| &message[..]),
        )?)
    }
}
