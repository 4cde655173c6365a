//! Finds out whether this host can save and restart jobs, by doing a little of each.

use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;

use netvirt::Aliases;
use netvirt::Resolver;
use netvirt::VirtualAddresses;
use netvirt::{JobNetwork, Translator};
use sys::descriptor::take_descriptor;
use sys::kcmp::compare_descriptions;

use crate::error::{Error, Result};
use crate::host::HostView;
use crate::init::Init;
use crate::namespace::{REMEDY, RestoreNamespace};

/// Creates namespaces and a process with a chosen pid in them, takes a descriptor from it, and removes it
/// all again. Takes some milliseconds, and leaves no child behind. An [`Error::Unfit`] has the remedy.
pub fn probe() -> Result<()> {
    crate::arch::require_support()?;
    let (socket, _peer) = UnixStream::pair()?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let resolver = Resolver::with_addresses(0, VirtualAddresses::of_this_machine()?, listener)?;
    // The resolver needs no secret: it is open for a moment only, and knows of no listener.
    let (init, handle) =
        Init::new(Translator::new(JobNetwork::new(resolver, &[], &[]), Aliases::new(false)?), None)?;
    let mut namespace =
        RestoreNamespace::new(&HostView::present(), &|| Ok(()), Vec::new(), init, (&handle, None))?;
    let template = namespace.template();
    let process = namespace.tree().spawn_sibling(&template, 300).map_err(|error| match error {
        Error::Failed { what } => {
            Error::unfit(format_args!("a process cannot be given its old pid: {what}"), REMEDY)
        }
        other => other,
    })?;

    let take_and_compare =
        || compare_descriptions(take_descriptor(process.pid(), socket.as_raw_fd())?.as_fd(), socket.as_fd());
    take_and_compare().map_err(|error| {
        let help = "let the container use pidfd_getfd and kcmp; in Docker, pass --cap-add SYS_PTRACE";
        Error::unfit(format_args!("a child's descriptors cannot be examined: {error}"), help)
    })?;
    sys::sock_diag::unix_socket(rustix::fs::fstat(&socket)?.st_ino).map(drop).map_err(|error| {
        let help = "have an administrator run `modprobe unix_diag`";
        Error::unfit(format_args!("the kernel does not say how Unix sockets are connected: {error}"), help)
    })
}
