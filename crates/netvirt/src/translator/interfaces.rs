//! The two `ioctl` requests that list IPv4 addresses. They show the first machine's.
//!
//! Open MPI learns its address this way, and has the same ports on every host. Ranks that were saved before
//! they had looked, and restarted on each other's machines, could otherwise not be told apart. Libraries that
//! use `getifaddrs` see the real addresses, and are told apart by their random ports.

use std::io;
use std::net::Ipv4Addr;

use sys::memory::{Address, Memory};
use sys::seccomp::{Answer, Call, Trap};

use super::Translator;
use super::caller::encode;

pub const REQUESTS: [u32; 2] = [LIST_ALL, ADDRESS_OF_ONE];
const LIST_ALL: u32 = 0x8912;
const ADDRESS_OF_ONE: u32 = 0x8915;
const ENTRY: usize = size_of::<libc::ifreq>();

impl Translator {
    /// With an argument that cannot be used, the kernel is left to give the error.
    pub(super) fn show_interfaces(&self, trap: &Trap, call: &Call) -> Answer {
        let (Some(shown), Some(thread)) = (self.network.shown_interfaces(), call.thread) else {
            return Answer::Proceed;
        };
        let (memory, argument) = (Memory(thread), Address(call.arguments[2]));
        let write = |to, bytes: &[u8]| match trap.is_waiting(call) {
            true => memory.write(to, bytes),
            false => Err(io::ErrorKind::Interrupted.into()),
        };
        let list_all = || {
            let [room, buffer] = memory.read_words(argument)?;
            let room = if buffer == 0 { usize::MAX } else { (room as i32).max(0) as usize };
            let entries: Vec<_> = shown.iter().take(room / ENTRY).flat_map(entry).collect();
            if buffer != 0 {
                write(Address(buffer), &entries)?;
            }
            write(argument, &(entries.len() as i32).to_ne_bytes())
        };
        let address_of_one = || {
            let mut name = [0; libc::IFNAMSIZ];
            memory.read(argument, &mut name)?;
            let name = name.split(|&byte| byte == 0).next();
            let found = shown.iter().find(|(own, _)| Some(own.as_bytes()) == name);
            write(argument, &entry(found.ok_or(io::ErrorKind::NotFound)?))
        };
        let outcome = if call.arguments[1] as u32 == LIST_ALL { list_all() } else { address_of_one() };
        outcome.map_or(Answer::Proceed, |()| Answer::Done)
    }
}

/// An `ifreq`: a name, then an address.
fn entry((name, ip): &(String, Ipv4Addr)) -> Vec<u8> {
    let mut entry = name.as_bytes().to_vec();
    entry.resize(libc::IFNAMSIZ, 0);
    entry.extend(encode((*ip, 0).into()));
    entry.resize(ENTRY, 0);
    entry
}
