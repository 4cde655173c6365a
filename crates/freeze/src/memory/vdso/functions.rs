//! Finds where a vDSO's functions begin: in its code, or else from the pointers that glibc holds.

use std::collections::BTreeMap;
use std::ops::Range;

use elf::ElfBytes;
use elf::endian::NativeEndian;
use sys::memory::{Address, Memory};

use crate::arch::vdso::FUNCTIONS;
use crate::error::{Error, Result};

/// Offsets from the start of the code, by name. Each function has a name that begins with `__vdso_`.
pub type Functions = BTreeMap<String, Range<usize>>;

pub fn in_code(code: &[u8]) -> Result<Functions> {
    let read = || -> Result<Functions, elf::ParseError> {
        let (mut functions, file) = (Functions::new(), ElfBytes::<NativeEndian>::minimal_parse(code)?);
        let Some((symbols, names)) = file.dynamic_symbol_table()? else { return Ok(functions) };
        for symbol in symbols.iter().filter(|symbol| symbol.st_symtype() == elf::abi::STT_FUNC) {
            let (name, start) = (names.get(symbol.st_name as usize)?, symbol.st_value as usize);
            let range = start..start.saturating_add(symbol.st_size as usize);
            if name.starts_with("__vdso_") && range.end <= code.len() {
                functions.insert(name.to_owned(), range);
            }
        }
        Ok(functions)
    };
    read().map_err(|error| Error::failed(format_args!("cannot read a vDSO's symbols: {error}")))
}

/// Searches a mapping of the dynamic linker's variables. The functions' lengths stay unknown.
///
/// Since 2.31 glibc keeps there, in a row, the address of the vDSO's `code`, a pointer to its own record of the vDSO,
/// and a pointer to each function. The last, `getrandom`, came with 2.41.
pub fn in_glibc(
    memory: Memory,
    variables: Range<Address>,
    code: &Range<Address>,
) -> Result<Option<Functions>> {
    let mut bytes = vec![0; (variables.end - variables.start) as usize];
    memory.read_pages(variables.start, &mut bytes)?;
    let words = Vec::from_iter(bytes.as_chunks().0.iter().map(|word| Address(u64::from_ne_bytes(*word))));
    Ok(words.windows(2 + FUNCTIONS.len()).find_map(|row| {
        let pointers =
            row[2..].iter().take_while(|&pointer| code.contains(pointer) && *pointer != code.start);
        let offsets = pointers.map(|&pointer| (pointer - code.start) as usize);
        let found =
            Functions::from_iter(FUNCTIONS.iter().zip(offsets).map(|(&(name, _), at)| (name.into(), at..at)));
        (row[0] == code.start && !code.contains(&row[1]) && found.len() >= FUNCTIONS.len() - 1)
            .then_some(found)
    }))
}

#[cfg(all(test, target_arch = "x86_64", target_env = "gnu"))]
mod tests {
    use super::*;
    use crate::memory::vdso::{Vdso, own_code};

    #[test]
    fn glibc_points_at_the_functions_that_the_code_names() {
        let pid = rustix::process::getpid();
        let maps = sys::maps::list(pid).unwrap();
        let (code, named) = (Vdso::find(&maps).unwrap().code, in_code(&own_code().unwrap()).unwrap());
        let found =
            maps.iter().filter(|map| map.name().ends_with(b"/ld-linux-x86-64.so.2")).find_map(|map| {
                in_glibc(Memory(pid), Address(map.range.start)..Address(map.range.end), &code).unwrap()
            });
        for (name, range) in found.unwrap() {
            assert_eq!(range.start, named[&name].start, "{name}");
        }
    }
}
