//! A process's mappings, as `/proc/PID/maps` and `smaps` list them.
//!
//! The `procfs` crate will not do: it refuses a path that is not UTF-8, and drops the flags of newer kernels.

use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::{fs, io};

use rustix::process::Pid;

/// One mapping.
#[derive(Clone, Debug)]
pub struct Map {
    /// Its addresses.
    pub range: Range<u64>,
    /// As for `mprotect`.
    pub protection: i32,
    /// Whether it was made with `MAP_SHARED`.
    pub is_shared: bool,
    /// Where in its file it starts.
    pub offset: u64,
    /// What is mapped.
    pub source: Source,
    flags: String,
    has_own_pages: bool,
}

/// What is mapped. The name alone does not tell, since it may mean another file in another mount namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    /// A stacked file system may give `stat` another.
    pub device: u64,
    /// For a System V segment, its id.
    pub inode: u64,
    /// An absolute path, a name of the kernel's such as `[heap]`, or nothing.
    pub name: PathBuf,
}

/// The mappings of a thread's process, in order of address.
pub fn list(thread: Pid) -> io::Result<Vec<Map>> {
    parse(&fs::read(format!("/proc/{thread}/maps"))?)
}

/// The same, with what [`Map::has_flag`] and [`Map::has_own_pages`] need. The kernel walks every page for it.
pub fn list_in_detail(thread: Pid) -> io::Result<Vec<Map>> {
    parse(&fs::read(format!("/proc/{thread}/smaps"))?)
}

fn parse(listing: &[u8]) -> io::Result<Vec<Map>> {
    let mut maps = Vec::<Map>::new();
    for line in listing.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
        match maps.last_mut() {
            // Addresses are in lower case.
            Some(map) if line[0].is_ascii_uppercase() => map.add_detail(line),
            _ => maps.push(Map::parse(line).ok_or_else(|| {
                io::Error::other(format!("the kernel lists a mapping as `{}`", line.escape_ascii()))
            })?),
        }
    }
    Ok(maps)
}

impl Map {
    /// In bytes.
    pub fn length(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Its [name](Source::name).
    pub fn name(&self) -> &[u8] {
        self.source.name.as_os_str().as_encoded_bytes()
    }

    /// Whether it is a System V segment, which is called `/SYSV0000002a (deleted)` after its key.
    pub fn is_segment(&self) -> bool {
        let key = self.name().strip_prefix(b"/SYSV").and_then(|rest| rest.strip_suffix(b" (deleted)"));
        key.is_some_and(|key| key.len() == 8 && key.iter().all(u8::is_ascii_hexdigit))
    }

    /// Whether it has one of the `VmFlags` of proc_pid_smaps(5), such as `gd`.
    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.split(' ').any(|own| own == flag)
    }

    /// Whether any of its pages is anonymous or in swap.
    pub fn has_own_pages(&self) -> bool {
        self.has_own_pages
    }

    /// Reads a line like `7f00-7f80 r-xp 00026000 fe:00 1837    /usr/lib/libc.so.6`.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut text = || str::from_utf8(fields.next()?).ok();
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let ((start, end), access) = (text()?.split_once('-')?, text()?);
        let (offset, (major, minor), inode) =
            (hex(text()?)?, text()?.split_once(':')?, text()?.parse().ok()?);
        let name = unescaped(fields.next().unwrap_or_default().trim_ascii_start());
        let rights = [('r', libc::PROT_READ), ('w', libc::PROT_WRITE), ('x', libc::PROT_EXEC)];
        Some(Self {
            range: hex(start)?..hex(end)?,
            protection: rights
                .iter()
                .filter(|(letter, _)| access.contains(*letter))
                .map(|(_, bit)| bit)
                .sum(),
            is_shared: access.ends_with('s'),
            offset,
            source: Source {
                device: rustix::fs::makedev(hex(major)? as u32, hex(minor)? as u32),
                inode,
                name,
            },
            flags: String::new(),
            has_own_pages: false,
        })
    }

    fn add_detail(&mut self, line: &[u8]) {
        if let Some(flags) = line.strip_prefix(b"VmFlags:") {
            self.flags = String::from_utf8_lossy(flags).into_owned();
        } else if let Some(size) = line.strip_prefix(b"Anonymous:").or(line.strip_prefix(b"Swap:")) {
            self.has_own_pages |= size.trim_ascii() != b"0 kB";
        }
    }
}

/// The kernel escapes newlines, and nothing else.
fn unescaped(mut name: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(name.len());
    while let Some((byte, rest)) =
        name.strip_prefix(br"\012").map(|rest| (&b'\n', rest)).or(name.split_first())
    {
        bytes.push(*byte);
        name = rest;
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_hold_any_byte_and_only_a_segment_is_taken_for_one() {
        let listing = b"1000-3000 r-xp 00002000 fe:01 7    /SYSVOL/caf\xe9\\012 \n\
            Anonymous:    0 kB\nSwap:   4 kB\nVmFlags: rd ex zz \n\
            a000-b000 rw-s 00000000 00:01 9    /SYSV0000002a (deleted)\nAnonymous:    0 kB\n\
            b000-c000 ---p 00000000 00:00 0 \n";
        let [file, segment, anonymous] = &parse(listing).unwrap()[..] else { panic!() };
        assert_eq!((file.name(), file.offset, file.length()), (&b"/SYSVOL/caf\xe9\n "[..], 0x2000, 0x2000));
        assert_eq!(file.protection, libc::PROT_READ | libc::PROT_EXEC);
        assert!(file.has_flag("zz") && file.has_own_pages() && !file.is_segment() && !file.is_shared);
        assert!(segment.is_segment() && segment.is_shared && !segment.has_own_pages());
        assert_eq!((anonymous.name(), anonymous.protection), (&b""[..], 0));
    }
}
