//! Reads the parts of an ELF file that are asked for, since a library can be a gigabyte long.
//!
//! Nothing is mapped: a file that shrank meanwhile would kill this process with SIGBUS.

use std::fs::File;
use std::os::unix::fs::FileExt;

use elf::endian::NativeEndian;
use elf::file::{Class, FileHeader, parse_ident};
use elf::parse::{ParseAt, ParsingTable};
use elf::section::SectionHeader;
use elf::segment::ProgramHeader;

/// A 64-bit ELF file in this machine's byte order.
pub struct Image {
    file: File,
    start: u64,
    pub segments: Vec<ProgramHeader>,
    pub sections: Vec<SectionHeader>,
    section_names: usize,
}

impl Image {
    /// The image that begins at `start` in `file`.
    pub fn open(file: File, start: u64) -> Option<Self> {
        let mut image = Self { file, start, segments: Vec::new(), sections: Vec::new(), section_names: 0 };
        let bytes = image.read(0, 64)?;
        let (ident, tail) = bytes.split_at(elf::abi::EI_NIDENT);
        let header = FileHeader::<NativeEndian>::parse_tail(parse_ident(ident).ok()?, tail).ok()?;
        if header.class != Class::ELF64 {
            return None;
        }
        image.segments = image.table(header.e_phoff, header.e_phnum.into())?;
        image.sections = image.table(header.e_shoff, header.e_shnum.into())?;
        image.section_names = header.e_shstrndx.into();
        Some(image)
    }

    pub fn read(&self, offset: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.file.read_exact_at(&mut bytes, self.start.checked_add(offset)?).ok().map(|()| bytes)
    }

    pub fn table<T: ParseAt>(&self, offset: u64, entries: u64) -> Option<Vec<T>> {
        let bytes = self.read(offset, entries * T::size_for(Class::ELF64) as u64)?;
        Some(ParsingTable::new(NativeEndian, Class::ELF64, &bytes).into_iter().collect())
    }

    /// The string at `index` in the section numbered `table`, cut at `limit` bytes.
    pub fn string(&self, table: usize, index: u32, limit: u64) -> Option<Vec<u8>> {
        let (table, index) = (self.sections.get(table)?, u64::from(index));
        let mut bytes =
            self.read(table.sh_offset.checked_add(index)?, table.sh_size.checked_sub(index)?.min(limit))?;
        bytes.truncate(bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len()));
        Some(bytes)
    }

    pub fn section(&self, name: &str) -> Option<&SectionHeader> {
        let name_of = |section: &SectionHeader| self.string(self.section_names, section.sh_name, 32);
        self.sections.iter().find(|section| name_of(section).is_some_and(|found| found == name.as_bytes()))
    }
}
