//! What an ELF program says of its machine and its libraries.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use elf::endian::AnyEndian;
use elf::{ElfStream, abi};

/// The names of the libraries that a program needs. It is looked for on this process's `PATH`.
pub fn libraries(program: &OsStr) -> Vec<String> {
    candidates(program).find_map(|path| dynamic_strings(&path, &[abi::DT_NEEDED])).unwrap_or_default()
}

/// Where the library `name` is, if a program needs it and it is in one of the usual places.
pub fn library(program: &OsStr, name: &str) -> Option<PathBuf> {
    let needs = |path: &PathBuf| dynamic_strings(path, &[abi::DT_NEEDED]).map(|names| (path.clone(), names));
    let (program, _) =
        candidates(program).find_map(|path| needs(&path)).filter(|it| it.1.iter().any(|it| it == name))?;
    let listed = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let system =
        [format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH), "/usr/lib64".into(), "/usr/lib".into()];
    let places =
        run_paths(&program).into_iter().chain(std::env::split_paths(&listed)).chain(system.map(Into::into));
    places.map(|place| place.join(name)).find(|path| path.is_file())
}

fn candidates(program: &OsStr) -> impl Iterator<Item = PathBuf> {
    let search =
        std::env::var_os("PATH").filter(|_| !program.as_encoded_bytes().contains(&b'/')).unwrap_or_default();
    let places = Vec::from_iter(std::env::split_paths(&search).chain([PathBuf::new()]));
    places.into_iter().map(move |place| place.join(program))
}

/// The directories in which it says that they are.
pub(super) fn run_paths(program: &Path) -> Vec<PathBuf> {
    let origin = program.parent().and_then(Path::to_str).unwrap_or_default();
    let lists = dynamic_strings(program, &[abi::DT_RUNPATH, abi::DT_RPATH]).unwrap_or_default();
    lists
        .iter()
        .flat_map(|list| list.split(':'))
        .map(|path| path.replace("${ORIGIN}", origin).replace("$ORIGIN", origin).into())
        .collect()
}

/// False for a binary that the kernel will refuse. The C library would then give it to `/bin/sh`, as it does a
/// script that has no `#!`.
pub(crate) fn is_runnable(program: &Path) -> bool {
    let machine = |path: &Path| {
        Some(ElfStream::<AnyEndian, _>::open_stream(File::open(path).ok()?).ok()?.ehdr.e_machine)
    };
    let line = first_line(program);
    let is_text = line.starts_with(b"#!") || !line.contains(&0);
    let is_native =
        |its| [Some(abi::EM_386), Some(abi::EM_ARM), machine("/proc/self/exe".as_ref())].contains(&Some(its));
    // Beside its two files of control, this directory has one for each format that the kernel was taught.
    let may_be_emulated =
        || std::fs::read_dir("/proc/sys/fs/binfmt_misc").is_ok_and(|formats| formats.count() > 2);
    is_text || machine(program).is_some_and(is_native) || may_be_emulated()
}

/// What a script names after its `#!`.
pub fn interpreter(script: &Path) -> Option<String> {
    Some(String::from_utf8_lossy(first_line(script).strip_prefix(b"#!")?).trim_matches(' ').to_owned())
}

fn first_line(program: &Path) -> Vec<u8> {
    let mut head = Vec::new();
    let _ = File::open(program).and_then(|file| file.take(256).read_to_end(&mut head));
    head.into_iter().take_while(|&byte| byte != b'\n').collect()
}

fn dynamic_strings(program: &Path, tags: &[i64]) -> Option<Vec<String>> {
    let mut file =
        ElfStream::<AnyEndian, _>::open_stream(File::open(program.is_file().then_some(program)?).ok()?)
            .ok()?;
    let offsets: Vec<_> = file
        .dynamic()
        .ok()??
        .iter()
        .filter(|entry| tags.contains(&entry.d_tag))
        .map(|entry| entry.d_val())
        .collect();
    let section = *file.section_header_by_name(".dynstr").ok()??;
    let strings = file.section_data_as_strtab(&section).ok()?;
    offsets.into_iter().map(|offset| strings.get(offset as usize).ok().map(String::from)).collect()
}
