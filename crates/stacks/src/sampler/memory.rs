//! Another process's memory: what is mapped where, its bytes, and the files behind it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use sys::maps::{self, Map, Source};

use super::image::Image;
use super::printable;
use super::task::Task;

pub struct Memory {
    task: Task,
    bytes: File,
    mappings: Vec<Map>,
}

impl Memory {
    pub fn of(task: Task) -> io::Result<Self> {
        Ok(Self { task, bytes: File::open(task.path("mem"))?, mappings: maps::list(task.0)? })
    }

    pub fn highest_address(&self) -> u64 {
        self.mappings.last().map_or(u64::MAX, |mapping| mapping.range.end - 1)
    }

    /// The first mapping that ends after `address`.
    fn reaching(&self, address: u64) -> Option<&Map> {
        self.mappings.get(self.mappings.partition_point(|mapping| mapping.range.end <= address))
    }

    /// Whether one mapping has both addresses.
    pub fn are_together(&self, one: u64, other: u64) -> bool {
        self.reaching(one)
            .is_some_and(|mapping| mapping.range.contains(&one) && mapping.range.contains(&other))
    }

    /// The names of the files that it runs code of.
    pub fn libraries(&self) -> impl Iterator<Item = String> {
        let code = self.mappings.iter().filter(|mapping| mapping.protection & libc::PROT_EXEC != 0);
        code.map(|mapping| short_name(&mapping.source))
    }

    pub fn code_at(&self, address: u64) -> Option<&Map> {
        self.reaching(address)
            .filter(|mapping| mapping.protection & libc::PROT_EXEC != 0 && mapping.range.contains(&address))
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
        let is_plain =
            |mapping: &&Map| mapping.protection & libc::PROT_WRITE != 0 && !is_device(&mapping.source);
        let room = self.reaching(address).filter(is_plain).map_or(0, |mapping| mapping.range.end - address);
        let mut bytes = vec![0; length.min(room as usize)];
        let read = self.bytes.read_at(&mut bytes, address).unwrap_or(0);
        bytes.truncate(read);
        bytes
    }

    /// The ELF file behind `mapping`, even if its name now belongs to a newer build.
    pub fn open(&self, mapping: &Map) -> Option<Image> {
        let Map { range, source: Source { name: path, inode, .. }, .. } = mapping;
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

/// As in `libc.so.6`.
pub fn short_name(source: &Source) -> String {
    let name = source.name.file_name().map_or(&b"<generated code>"[..], OsStr::as_bytes);
    printable(name.strip_suffix(b" (deleted)").unwrap_or(name))
}

fn is_device(source: &Source) -> bool {
    source.name.starts_with("/dev") || source.name.starts_with("/sys")
}
