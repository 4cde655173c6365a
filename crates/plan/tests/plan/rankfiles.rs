//! Rankfiles, from their text to each rank's host and CPUs.

use rankrun_plan::{Error, HostList, Level, Pinning, Rank, Rankfile};

use crate::machine::{Numbering, read, server};

/// On hosts with two sockets of four cores, whose second threads are CPUs 8 to 15.
fn places(text: impl AsRef<[u8]>, allowed: &str) -> Result<String, Error> {
    let topology = read(&server(2, 8, Numbering::CoresFirst), allowed);
    let hosts = HostList::parse("x,y")?;
    let rankfile = Rankfile::parse("ranks", text.as_ref(), Some(Level::Core))?;
    let (placement, slots) = rankfile.place(&[None], hosts.hosts())?;
    let pinning = Pinning::Ranks(slots);
    let place = |rank| {
        let host = placement.host(placement.host_of(rank));
        Ok(format!("{}:{}", host.name, pinning.assign(&topology, &host, &[(rank, 0)])?[0]))
    };
    Ok((0..placement.size()).map(Rank).map(place).collect::<Result<Vec<_>, Error>>()?.join(" "))
}

#[test]
fn slots_name_cores_sockets_and_threads_among_those_that_are_allowed() {
    for (slots, allowed, cpus) in [
        ("slot=0-1,4", "0-15", "0-1,4,8-9,12"),
        ("slot=1:0,2", "0-15", "4,6,12,14"),
        ("slot=0:*;1:0", "0-7", "0-4"),
        ("slot=0:1,1:0", "0-7", "1,4"),
        ("slot=S1", "0-7", "4-7"),
        ("slot=0:2:1", "0-15", "10"),
        ("slot=1", "2-5", "3"),
        ("", "2-5", "2-5"),
    ] {
        assert_eq!(places(format!("rank 0=a {slots}"), allowed).unwrap(), format!("a:{cpus}"), "{slots}");
    }
}

#[test]
fn lines_come_in_any_order_and_as_editors_save_them() {
    let text =
        "\u{feff}# ranks\r\nRANK 1 = \"b\"\tslot = 1, 2 # two\r\n\r\nrank 0=+n1 slot=0\r\nrank 2=b slot=3";
    let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    for contents in [text.as_bytes(), &utf16] {
        assert_eq!(places(contents, "0-7").unwrap(), "y:0 b:1-2 b:3");
    }
}

#[test]
fn a_mistake_is_refused_with_its_line_or_its_rank() {
    for (text, cause) in [
        ("", "no line for rank 0"),
        ("rank 0=a slot=0\nrank 2=a slot=1", "no line for rank 1"),
        ("rank 0=a slot=0\nrank 0=b slot=0", "ranks:2: rank 0 has a line already"),
        ("a slots=2", "ranks:1: cannot read"),
        ("rank 0=a slot=0 1", "ranks:1: cannot read the slots"),
        ("rank 0=-oProxy slot=0", "is not a host name"),
        ("rank 0=n[1-2] slot=0", "ranks:1: cannot read"),
        ("rank 0=+n2 slot=0", "the job has 2 hosts"),
        ("rank 0=a slot=1:4", "rank 0: there is no core 4"),
    ] {
        let error = places(text, "0-15").unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
}
