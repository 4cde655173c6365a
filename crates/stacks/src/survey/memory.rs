//! Another process's memory: what is mapped where, its bytes, and the files behind it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::image::Image;
use super::printable;
use super::task::Task;

pub struct Memory {
    task: Task,
    bytes: File,
    mappings: Vec<Mapping>,
}

pub struct Mapping {
    pub range: Range<u64>,
    /// Where in the file it starts.
    pub offset: u64,
    pub source: Source,
    is_code: bool,
    is_writable: bool,
}

/// What is mapped. The path alone would not do, since it may mean another file in another mount namespace.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Source {
    device: String,
    inode: u64,
    path: PathBuf,
}

impl Memory {
    pub fn of(task: Task) -> io::Result<Self> {
        let (bytes, maps) = (File::open(task.path("mem"))?, fs::read(task.path("maps"))?);
        Ok(Self {
            task,
            bytes,
            mappings: maps.split(|&byte| byte == b'\n').filter_map(Mapping::parse).collect(),
        })
    }

    pub fn highest_address(&self) -> u64 {
        self.mappings.last().map_or(u64::MAX, |mapping| mapping.range.end - 1)
    }

    /// The first mapping that ends after `address`.
    fn reaching(&self, address: u64) -> Option<&Mapping> {
        self.mappings.get(self.mappings.partition_point(|mapping| mapping.range.end <= address))
    }

    pub fn code_at(&self, address: u64) -> Option<&Mapping> {
        self.reaching(address).filter(|mapping| mapping.is_code && mapping.range.contains(&address))
    }

    pub fn has_code(&self, address: u64, expected: [u8; 8]) -> bool {
        let mut code = [0; 8];
        self.code_at(address).is_some()
            && self.bytes.read_exact_at(&mut code, address).is_ok()
            && code == expected
    }

    /// Up to `length` bytes of what could be a stack, which may have grown since the mappings were listed.
    /// A wild address must not lead into a device's registers, where reading has effects.
    pub fn stack(&self, address: u64, length: usize) -> Vec<u8> {
        let is_plain = |mapping: &&Mapping| mapping.is_writable && !mapping.source.is_device();
        let room = self.reaching(address).filter(is_plain).map_or(0, |mapping| mapping.range.end - address);
        let mut bytes = vec![0; length.min(room as usize)];
        let read = self.bytes.read_at(&mut bytes, address).unwrap_or(0);
        bytes.truncate(read);
        bytes
    }

    /// The ELF file behind `mapping`, even if its name now belongs to a newer build.
    pub fn open(&self, mapping: &Mapping) -> Option<Image> {
        let Mapping { range, source: Source { path, inode, .. }, .. } = mapping;
        if path == Path::new("[vdso]") {
            return Image::open(self.bytes.try_clone().ok()?, range.start);
        }
        let in_its_root = self.task.path("root").join(path.strip_prefix("/").ok()?);
        let privileged = self.task.path(&format!("map_files/{:x}-{:x}", range.start, range.end));
        let ways = [&in_its_root, path, &self.task.path("exe"), &privileged];
        let is_same =
            |way: &&PathBuf| fs::metadata(way).is_ok_and(|file| file.is_file() && file.ino() == *inode);
        // Stacked file systems may number a file differently in the two places.
        let by_name = Some(&in_its_root).filter(|way| way.is_file());
        Image::open(ways.into_iter().filter(is_same).chain(by_name).find_map(|way| File::open(way).ok())?, 0)
    }
}

impl Mapping {
    /// Reads a line like `7f00-7f80 r-xp 00026000 fe:00 1837    /usr/lib/libc.so.6`.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut text = || str::from_utf8(fields.next()?).ok();
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let ((start, end), access) = (text()?.split_once('-')?, text()?);
        let (offset, device, inode) = (hex(text()?)?, text()?.to_owned(), text()?.parse().ok()?);
        let path = OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).into();
        Some(Self {
            range: hex(start)?..hex(end)?,
            offset,
            source: Source { device, inode, path },
            is_code: access.contains('x'),
            is_writable: access.contains('w'),
        })
    }
}

impl Source {
    /// As in `libc.so.6`.
    pub fn name(&self) -> String {
        let name = self.path.file_name().map_or(&b"<generated code>"[..], OsStr::as_bytes);
        printable(name.strip_suffix(b" (deleted)").unwrap_or(name))
    }

    fn is_device(&self) -> bool {
        self.path.starts_with("/dev") || self.path.starts_with("/sys")
    }
}
