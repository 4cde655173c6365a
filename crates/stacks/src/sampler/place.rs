//! Tells from a stack what its thread waits for, and says in a few words where that is.

use super::unwind::Frame;
use crate::Wait;

/// The beginnings of the names of the libraries that a program's threads spin in when they have no work.
const RUNTIMES: &str = "libc. libc- libpthread ld-linux [vdso] libmpi libopen- libpmix libevent mca_ libuc libfabric \
    libgomp libomp libiomp";
/// Likewise those of MPI's libraries and their bindings. Others begin with `libmpi` too.
const MPI: &str = "libmpi. libmpich libmpifort libmpicxx libmpi_mpifh libmpi_usempi libmpi_cxx libmpi_abi libmpi_cray \
    libmpi_gnu libmpi_intel libmpi_nvidia libmpi_ibm";
/// The MPI functions that wait for one other rank, after `MPI_` and in lower case.
const POINT_TO_POINT: &str = "recv send ssend rsend bsend probe mprobe mrecv wait";
/// Those that wait for something outside the job.
const OUTSIDE: &str = "comm_accept comm_connect comm_spawn comm_join lookup_name file_";

fn begins_with_any(name: &str, beginnings: &str) -> bool {
    beginnings.split(' ').any(|beginning| name.starts_with(beginning))
}

pub fn is_mpi(library: &str) -> bool {
    begins_with_any(library, MPI)
}

/// The index of the call by which the program has entered MPI, if it is in there.
pub fn mpi_entry(frames: &[Frame]) -> Option<usize> {
    let entry = frames.iter().rposition(|frame| is_mpi(&frame.file))?;
    // MPI may have called the program back.
    frames[..entry].iter().all(|frame| frame.line.is_none()).then_some(entry)
}

/// Whether a thread runs nothing of the program's, as an idle worker of OpenMP or a progress thread of MPI does.
pub fn is_helper(frames: &[Frame]) -> bool {
    frames.iter().all(|frame| begins_with_any(&frame.file, RUNTIMES))
}

/// What the thread waits for, if its stack shows that.
pub fn wait(frames: &[Frame]) -> Option<Wait> {
    if let Some(entry) = mpi_entry(frames) {
        let names = frames[..=entry].iter().rev().map(|frame| frame.function().to_lowercase());
        let call =
            names.filter_map(|name| Some(name.split_once("mpi_")?.1.to_owned())).next().unwrap_or_default();
        return Some(match &*call {
            _ if call.contains("finalize") => Wait::Finalize,
            _ if begins_with_any(&call, POINT_TO_POINT) => Wait::Message,
            _ if begins_with_any(&call, OUTSIDE) => Wait::Other,
            _ => Wait::Collective,
        });
    }
    let has = |test: fn(&str) -> bool| frames.iter().any(|frame| test(frame.function()));
    if has(|name| name.starts_with("gloo::") && name.contains("UnboundBuffer::wait")) {
        Some(Wait::Message)
    } else if has(|name| name.starts_with("c10d::") && !name.contains("Store")) {
        Some(Wait::Collective)
    } else {
        // Before Python 3.11 a function's name lacks its class.
        let is_loader =
            |it: &Frame| it.function().ends_with("_get_data") && it.file.ends_with("/dataloader.py");
        frames.iter().any(is_loader).then_some(Wait::DataLoader)
    }
}

/// Whether a thread is a DataLoader's worker that is fetching data.
pub fn is_fetching(frames: &[Frame]) -> bool {
    frames.iter().any(|frame| frame.file.ends_with("/torch/utils/data/_utils/fetch.py"))
}

/// The innermost function of the program's own, and what that has called.
pub fn describe(frames: &[Frame]) -> String {
    let frames = Vec::from_iter(frames.iter().filter(|frame| !frame.file.is_empty()));
    let is_installed =
        |frame: &Frame| frame.file.contains("/lib/python3") || frame.file.starts_with("<frozen");
    let in_python = frames.iter().position(|frame| frame.line.is_some() && !is_installed(frame));
    let in_mpi = frames.iter().rposition(|frame| is_mpi(&frame.file)).map(|entry| entry + 1);
    let own = in_python
        .or_else(|| frames.iter().position(|frame| frame.line.is_some()))
        .or(in_mpi)
        .or_else(|| frames.iter().position(|frame| !begins_with_any(&frame.file, RUNTIMES)))
        .filter(|&own| own < frames.len());
    let Some(own) = own else {
        return frames.first().map_or("an unknown function".into(), |frame| frame.name());
    };
    let inner = || frames[..own].iter().rev();
    // A wrapper of PyTorch's, or the glue between two languages, says nothing.
    let is_telling =
        |frame: &&&Frame| !["", "wrapper"].contains(&frame.function().rsplit('.').next().unwrap_or_default());
    let callee = inner().find(|frame| is_mpi(&frame.file) && is_telling(frame));
    let callee = callee.or_else(|| inner().filter(|frame| frame.line.is_some()).find(is_telling));
    let callee = callee.or_else(|| {
        let is_glue = |name: &str| ["Py", "vectorcall", "cfunction_"].iter().any(|part| name.contains(part));
        inner().filter(|frame| in_python.is_none() || !is_glue(frame.function())).find(is_telling)
    });
    match callee {
        Some(callee) => format!("{}, called by {}", callee.name(), frames[own].name()),
        None => frames[own].name(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each is `function@file`, with `:line` for Python.
    fn stack(text: &str) -> Vec<Frame> {
        let frame = |word: &str| {
            let (function, file) = word.split_once('@').unwrap();
            let (file, line) =
                file.split_once(':').map_or((file, None), |(file, line)| (file, line.parse().ok()));
            Frame {
                function: (!function.is_empty()).then(|| function.into()),
                file: file.into(),
                line,
                pc: 0,
                sp: 0,
            }
        };
        text.split(' ').map(frame).collect()
    }

    #[test]
    fn a_place_is_the_programs_own_function_and_its_call() {
        let cases = [
            (
                "poll@libc.so.6 @libopen-pal.so MPI_Recv@libmpi.so solve@app main@app",
                Some(Wait::Message),
                "MPI_Recv, called by solve",
            ),
            (
                "PMPI_Barrier@libmpi.so mpi_barrier_@libmpi_mpifh.so MAIN__@app",
                Some(Wait::Collective),
                "mpi_barrier_, called by MAIN__",
            ),
            (
                "usleep@libc.so.6 ompi_mpi_finalize@libmpi.so main@app",
                Some(Wait::Finalize),
                "ompi_mpi_finalize, called by main",
            ),
            (
                "@libc.so.6 pthread_mutex_lock@libc.so.6 update@app @libc.so.6",
                None,
                "pthread_mutex_lock, called by update",
            ),
            (
                "c10d::Work::wait@libtorch_cpu.so all_reduce@/lib/python3.11/d.py:7 wrapper@/lib/python3.11/l.py:8 train@/w/t.py:9",
                Some(Wait::Collective),
                "all_reduce (d.py:7), called by train (t.py:9)",
            ),
        ];
        for (text, waits, place) in cases {
            assert_eq!((wait(&stack(text)), &*describe(&stack(text))), (waits, place));
        }
    }
}
