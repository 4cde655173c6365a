//! One program or shared library: its unwind rules and the names of its functions.
//!
//! Addresses here are those of link time, so one of these serves every process, wherever it is loaded.

use cpp_demangle::DemangleOptions;
use elf::abi::{PF_X, PT_LOAD, SHT_DYNSYM, SHT_SYMTAB, STB_LOCAL, STT_FUNC};
use elf::section::SectionHeader;
use elf::symbol::Symbol;
use framehop::{ExplicitModuleSectionInfo, MayAllocateDuringUnwind, Module, Unwinder, UnwinderNative};

use super::image::Image;
use super::printable;
use crate::limits::MAX_NAME;

const SYMBOL_BYTES: u64 = 24;
const MAX_MANGLED: u64 = 4096;

/// The default one is for code of which nothing is known, and follows frame pointers.
#[derive(Default)]
pub struct Library {
    pub rules: UnwinderNative<Vec<u8>, MayAllocateDuringUnwind>,
    image: Option<Image>,
    /// Sorted by address. Their names stay in the file, in the section numbered `names`.
    functions: Vec<Symbol>,
    names: usize,
}

impl Library {
    /// Reads those tables that fit in `budget` bytes, and takes their size from it.
    pub fn read(image: Image, budget: &mut u64) -> Self {
        let mut affordable = |section: &&SectionHeader| {
            budget.checked_sub(section.sh_size).map(|left| *budget = left).is_some()
        };
        let mut load = |name| {
            let SectionHeader { sh_addr, sh_offset, sh_size, .. } =
                *image.section(name).filter(&mut affordable)?;
            Some((sh_addr..sh_addr.checked_add(sh_size)?, image.read(sh_offset, sh_size)?))
        };
        let (eh_frame_svma, eh_frame) = load(".eh_frame").unzip();
        let (eh_frame_hdr_svma, eh_frame_hdr) = load(".eh_frame_hdr").unzip();
        let tables = ExplicitModuleSectionInfo {
            eh_frame_svma,
            eh_frame,
            eh_frame_hdr_svma,
            eh_frame_hdr,
            ..Default::default()
        };
        let mut library = Self::default();
        library.rules.add_module(Module::new(String::new(), 0..u64::MAX, 0, tables));

        let of_type = |kind| image.sections.iter().find(|section| section.sh_type == kind);
        if let Some(table) = [SHT_SYMTAB, SHT_DYNSYM].into_iter().filter_map(of_type).find(affordable) {
            library.names = table.sh_link as usize;
            library.functions =
                image.table(table.sh_offset, table.sh_size / SYMBOL_BYTES).unwrap_or_default();
            library.functions.retain(|symbol| symbol.st_symtype() == STT_FUNC && !symbol.is_undefined());
            library.functions.sort_unstable_by_key(|symbol| symbol.st_value);
            library.functions.shrink_to_fit();
        }
        Self { image: Some(image), ..library }
    }

    /// The address of the code at `offset` in the file.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        let mut code =
            self.image.as_ref()?.segments.iter().filter(|it| it.p_type == PT_LOAD && it.p_flags & PF_X != 0);
        code.find_map(|segment| {
            let inside = offset.checked_sub(segment.p_offset).filter(|&inside| inside < segment.p_filesz)?;
            segment.p_vaddr.checked_add(inside)
        })
    }

    /// The name of the function that holds `address`.
    pub fn function_at(&self, address: u64) -> Option<String> {
        let before = &self.functions[..self.functions.partition_point(|symbol| symbol.st_value <= address)];
        let start = before.last()?.st_value;
        let aliases = before.iter().rev().take_while(|symbol| symbol.st_value == start);
        let named = aliases.filter(|symbol| address - start < symbol.st_size).filter_map(|symbol| {
            Some((
                symbol.st_bind() == STB_LOCAL,
                self.image.as_ref()?.string(self.names, symbol.st_name, MAX_MANGLED)?,
            ))
        });
        // The name that people call is public and plain: `MPI_Recv` and `read`, not `PMPI_Recv` or `__read`.
        let (_, name) = named.min_by_key(|(is_local, name)| (*is_local, name.len(), name.clone()))?;
        Some(readable(&printable(&name)))
    }
}

/// Demangles, and drops what differs between builds: symbol versions, hashes, and suffixes like `.isra.0`.
fn readable(symbol: &str) -> String {
    let symbol = symbol.split('@').next().unwrap_or(symbol);
    let plain = symbol.split('.').next().filter(|plain| !plain.is_empty()).unwrap_or(symbol);
    let rust = || rustc_demangle::try_demangle(symbol).ok().map(|name| format!("{name:#}"));
    let cpp = || {
        let options = DemangleOptions::new().no_params().no_return_type();
        cpp_demangle::Symbol::new(plain).ok()?.demangle_with_options(&options).ok()
    };
    // The C++ demangler alone would read a function called `f` as the type `float`.
    let demangled =
        if symbol.starts_with("_Z") || symbol.starts_with("_R") { rust().or_else(cpp) } else { None };
    let name = demangled.unwrap_or_else(|| plain.to_owned());
    name.char_indices().take_while(|(at, c)| at + c.len_utf8() <= MAX_NAME).map(|(_, c)| c).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_shown_as_they_were_written() {
        for (symbol, expected) in [
            ("f", "f"),
            ("solve.isra.0", "solve"),
            ("memcpy@@GLIBC_2.14", "memcpy"),
            ("_ZN4mesh4Grid8exchangeEid.cold", "mesh::Grid::exchange"),
            ("_Z6reduceIdEvPT_", "reduce<double>"),
            ("_ZN3std6thread5sleep17h0123456789abcdefE", "std::thread::sleep"),
            ("_RNvCs1234_6solver4step", "solver::step"),
            ("_Znonsense", "_Znonsense"),
        ] {
            assert_eq!(readable(symbol), expected);
        }
        assert_eq!(readable(&"é".repeat(MAX_NAME)).len(), MAX_NAME);
    }
}
