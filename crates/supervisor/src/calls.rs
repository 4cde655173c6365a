//! Turns each trapped system call into the change that it asks for.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use journal::{Changes, Rename, Target, Write};
use rustix::fs::FileType;
use sys::seccomp::Answer;
use sys::stat::Stat;

use crate::caller::Caller;
use crate::outcome::Outcome;
use crate::{mappings, queues, rules, watched};

const HERE: u64 = libc::AT_FDCWD as u64;
const NO_FOLLOW: u64 = libc::AT_SYMLINK_NOFOLLOW as u64;

pub fn handle(caller: &Caller) -> Outcome {
    let [a, b, c, d, ..] = caller.call().arguments;
    let outcome = match caller.call().number {
        libc::SYS_openat => watched::open(caller, a, b, c, d, true),
        libc::SYS_openat2 => {
            caller.words(c, 3).and_then(|how| watched::open(caller, a, b, how[0], how[1], false))
        }
        #[cfg(target_arch = "x86_64")]
        libc::SYS_open => watched::open(caller, HERE, a, b, c, true),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_creat => {
            watched::open(caller, HERE, a, (libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC) as u64, b, true)
        }
        libc::SYS_dup => watched::duplicate(caller, caller.descriptor(a), 0, false),
        libc::SYS_fcntl => {
            watched::duplicate(caller, caller.descriptor(a), c, b as i32 == libc::F_DUPFD_CLOEXEC)
        }
        #[cfg(target_arch = "x86_64")]
        libc::SYS_rt_sigreturn => crate::interruption::undo(caller).and(None),
        libc::SYS_mq_open => queues::create(caller, a).and(None),
        libc::SYS_mq_unlink => queues::unlink(caller, a).and(None),
        libc::SYS_bind => {
            caller.bind(b, c);
            Some(Outcome::Relay)
        }
        _ => (!caller.note_contents() && !caller.note_names() && !caller.note_attributes())
            .then_some(Outcome::Relay),
    };
    outcome.unwrap_or(Outcome::Answer(Answer::Proceed))
}

/// Each `note_` method returns whether the call is one of its kind.
impl Caller<'_> {
    fn note_contents(&self) -> bool {
        let [a, b, c, d, e, f] = self.call().arguments;
        let file = Target::Descriptor(self.descriptor(a));
        let buffer = |offset| self.write(a, offset, false, &[b, c]);
        let vector = |offset, appends| {
            self.write(a, offset, appends, &self.words(b, (c as usize).min(libc::UIO_MAXIOV as usize) * 2)?)
        };
        match self.call().number {
            libc::SYS_write => buffer(None),
            libc::SYS_pwrite64 => buffer(Some(d)),
            libc::SYS_writev => vector(None, false),
            libc::SYS_pwritev => vector(Some(d), false),
            libc::SYS_pwritev2 => {
                vector(Some(d).filter(|&d| d != u64::MAX), f as i32 & libc::RWF_APPEND != 0)
            }
            libc::SYS_sendfile => self.copy((b, c), (a, 0), d),
            libc::SYS_splice | libc::SYS_copy_file_range => self.copy((a, b), (c, d), e),
            libc::SYS_lseek => self.seek(a, b, c as i32),
            libc::SYS_dup3 => self.place(a, b),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_dup2 => self.place(a, b),
            libc::SYS_ftruncate => self.record(|changes| changes.truncate(file, b)),
            libc::SYS_truncate => self.on_file(HERE, a, 0, |changes, file| changes.truncate(file, b)),
            libc::SYS_fallocate => self.allocate(a, b as i32, c, c.saturating_add(d)),
            libc::SYS_mmap => mappings::map(self, self.descriptor(e), f, b, c as i32),
            libc::SYS_mprotect | libc::SYS_pkey_mprotect => mappings::make_writable(self, a, b),
            libc::SYS_ioctl if b as u32 == libc::FICLONE as u32 => {
                self.record(|changes| changes.replace(file, 0..u64::MAX))
            }
            libc::SYS_ioctl if b as u32 == libc::FICLONERANGE as u32 => self.words(c, 4).and_then(|asked| {
                let end = if asked[2] == 0 { u64::MAX } else { asked[3].saturating_add(asked[2]) };
                self.record(|changes| changes.replace(file, asked[3]..end))
            }),
            libc::SYS_fsync | libc::SYS_fdatasync | libc::SYS_sync_file_range | libc::SYS_syncfs => {
                self.recorder().sync_entries();
                None
            }
            _ => return false,
        };
        true
    }

    fn note_names(&self) -> bool {
        let [a, b, c, d, e, _] = self.call().arguments;
        match self.call().number {
            libc::SYS_mkdirat | libc::SYS_mknodat => self.create(a, b),
            libc::SYS_symlinkat => self.create(b, c),
            libc::SYS_linkat => self.link((a, b), (c, d), e),
            libc::SYS_unlinkat => self.remove(a, b, c as i32 & libc::AT_REMOVEDIR != 0),
            libc::SYS_renameat => self.rename((a, b), (c, d), 0),
            libc::SYS_renameat2 => self.rename((a, b), (c, d), e as u32),
            #[cfg(target_arch = "x86_64")]
            old => match old {
                libc::SYS_mkdir | libc::SYS_mknod => self.create(HERE, a),
                libc::SYS_symlink => self.create(HERE, b),
                libc::SYS_link => self.link((HERE, a), (HERE, b), 0),
                libc::SYS_unlink | libc::SYS_rmdir => self.remove(HERE, a, old == libc::SYS_rmdir),
                libc::SYS_rename => self.rename((HERE, a), (HERE, b), 0),
                _ => return false,
            },
            #[cfg(not(target_arch = "x86_64"))]
            _ => return false,
        };
        true
    }

    fn note_attributes(&self) -> bool {
        let [a, b, c, d, e, _] = self.call().arguments;
        // A null path stands for the descriptor itself.
        let (directory, path, flags, xattr) = match self.call().number {
            libc::SYS_fchmod | libc::SYS_fchown => (a, 0, 0, None),
            libc::SYS_fchmodat => (a, b, 0, None),
            rules::FCHMODAT2 | libc::SYS_utimensat => (a, b, d, None),
            libc::SYS_fchownat => (a, b, e, None),
            libc::SYS_setxattr | libc::SYS_removexattr => (HERE, a, 0, Some(b)),
            libc::SYS_lsetxattr | libc::SYS_lremovexattr => (HERE, a, NO_FOLLOW, Some(b)),
            libc::SYS_fsetxattr | libc::SYS_fremovexattr => (a, 0, 0, Some(b)),
            rules::SETXATTRAT | rules::REMOVEXATTRAT => (a, b, c, Some(d)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_chmod | libc::SYS_chown | libc::SYS_utime | libc::SYS_utimes => (HERE, a, 0, None),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_lchown => (HERE, a, NO_FOLLOW, None),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_futimesat => (a, b, 0, None),
            _ => return false,
        };
        let xattr = xattr.and_then(|name| self.text(name));
        self.on_file(directory, path, flags, |changes, file| match &xattr {
            Some(name) => changes.set_xattr(file, name),
            None => changes.set_attributes(file),
        });
        true
    }

    fn record(&self, note: impl FnOnce(&mut Changes) -> Result<(), journal::Error>) -> Option<()> {
        self.recorder().record(note)
    }

    fn on_file(
        &self,
        directory: u64,
        path: u64,
        flags: u64,
        note: impl FnOnce(&mut Changes, Target) -> Result<(), journal::Error>,
    ) -> Option<()> {
        let given = if path == 0 { PathBuf::new() } else { self.path(path)? };
        if path == 0 || given.as_os_str().is_empty() && flags as i32 & libc::AT_EMPTY_PATH != 0 {
            return self.record(|changes| note(changes, Target::Descriptor(self.descriptor(directory))));
        }
        let real = match flags & NO_FOLLOW {
            0 => self.follow(directory, &given)?.0,
            _ => self.locate(directory, &given)?,
        };
        self.record(|changes| note(changes, Target::Name(&real)))
    }

    /// `pieces` are addresses and lengths, in turn.
    fn write(&self, number: u64, offset: Option<u64>, appends: bool, pieces: &[u64]) -> Option<()> {
        let pieces = pieces.as_chunks().0;
        let length = pieces.iter().fold(0, |sum: u64, &[_, length]| sum.saturating_add(length));
        let tail = &|most: u64| {
            let &[address, length] = pieces.iter().rfind(|[_, length]| *length > 0)?;
            self.bytes(address.wrapping_add(length.saturating_sub(most)), length.min(most) as usize)
        };
        self.record(|changes| {
            changes.write(&Write { descriptor: self.descriptor(number), offset, appends, length, tail })
        })
    }

    /// Each side is a descriptor, and the address of an offset or else null.
    fn copy(&self, from: (u64, u64), to: (u64, u64), mut length: u64) -> Option<()> {
        let offset =
            |address| if address == 0 { Some(None) } else { self.words(address, 1).map(|it| Some(it[0])) };
        // Programs ask for all that there might be. The kernel's own files have no true length.
        let source = self.descriptor(from.0);
        let stat = Stat::of(&source.link()).ok()?;
        if stat.kind == FileType::RegularFile && stat.size > 0 {
            let start = offset(from.1)?.or_else(|| Some(source.describe().ok()?.offset))?;
            length = length.min(stat.size.saturating_sub(start));
        }
        let write = Write {
            descriptor: self.descriptor(to.0),
            offset: offset(to.1)?,
            appends: false,
            length,
            tail: &|_| None,
        };
        self.record(|changes| changes.write(&write))
    }

    fn seek(&self, number: u64, distance: u64, whence: i32) -> Option<()> {
        let descriptor = self.descriptor(number);
        // Most seeks are a reader's, which need not wait for the recorder.
        descriptor.describe().ok().filter(|description| description.is_writable())?;
        let destination = |offset: u64, size: u64| match whence {
            libc::SEEK_CUR => offset.wrapping_add(distance),
            libc::SEEK_END => size.wrapping_add(distance),
            _ => distance,
        };
        self.record(|changes| changes.hold(descriptor, Some(descriptor), destination))
    }

    /// A watched descriptor is duplicated under a number of the caller's choice.
    fn place(&self, original: u64, number: u64) -> Option<()> {
        let holder =
            Some(self.descriptor(number)).filter(|holder| !rules::WATCHED.contains(&holder.number))?;
        self.record(|changes| changes.hold(self.descriptor(original), Some(holder), |offset, _| offset))
    }

    fn allocate(&self, number: u64, mode: i32, start: u64, end: u64) -> Option<()> {
        const SHIFTS: i32 = libc::FALLOC_FL_COLLAPSE_RANGE | libc::FALLOC_FL_INSERT_RANGE;
        let file = Target::Descriptor(self.descriptor(number));
        self.record(|changes| match mode & !libc::FALLOC_FL_UNSHARE_RANGE {
            0 | libc::FALLOC_FL_KEEP_SIZE => changes.replace(file, 0..0),
            mode if mode & SHIFTS != 0 => changes.replace(file, start..u64::MAX),
            _ => changes.replace(file, start..end),
        })
    }

    fn create(&self, directory: u64, path: u64) -> Option<()> {
        let path = self.locate(directory, &self.path(path)?)?;
        self.record(|changes| changes.create(&path))
    }

    fn link(&self, from: (u64, u64), to: (u64, u64), flags: u64) -> Option<()> {
        let follows = flags as i32 & libc::AT_SYMLINK_FOLLOW != 0;
        self.on_file(from.0, from.1, if follows { flags } else { flags | NO_FOLLOW }, Changes::link);
        self.create(to.0, to.1)
    }

    fn bind(&self, address: u64, length: u64) -> Option<()> {
        let address = self.bytes(address, (length as u32 as usize).min(size_of::<libc::sockaddr_un>()))?;
        let name =
            address.strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes())?.split(|&byte| byte == 0).next()?;
        let path = self.locate(HERE, OsStr::from_bytes(name).as_ref())?;
        self.record(|changes| changes.create(&path))
    }

    fn remove(&self, directory: u64, path: u64, is_directory: bool) -> Option<()> {
        let path = self.locate(directory, &self.path(path)?)?;
        self.record(|changes| changes.remove(&path, is_directory))
    }

    fn rename(&self, from: (u64, u64), to: (u64, u64), flags: u32) -> Option<()> {
        let (from, to) = (self.locate(from.0, &self.path(from.1)?)?, self.locate(to.0, &self.path(to.1)?)?);
        let how = match flags {
            libc::RENAME_EXCHANGE => Rename::Exchange,
            libc::RENAME_NOREPLACE => Rename::Refuse,
            _ => Rename::Replace,
        };
        self.record(|changes| changes.rename(&from, &to, how))
    }
}
