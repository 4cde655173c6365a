//! Epoll sets. The kernel keys each entry by description and descriptor number together, so a set has to be
//! filled by a process that has its targets under the same numbers.

use std::os::fd::RawFd;

use rustix::event::epoll::{CreateFlags, create};
use serde::{Deserialize, Serialize};
use sys::kcmp::epoll_still_watches;

use super::description::{Description, Id, ProcessFd};
use super::opened::Opened;
use crate::error::{During, Error, Result, SAVE_IT_YOURSELF};
use crate::remote::Remote;

#[derive(Debug, Serialize, Deserialize)]
pub struct Epoll {
    id: Id,
    /// The process that fills it, and its number there.
    owner: (i32, RawFd),
    watches: Vec<Watch>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Watch {
    number: RawFd,
    events: u32,
    data: u64,
}

impl Epoll {
    pub fn capture(description: &Description) -> Result<Self> {
        let watches: Option<Vec<_>> = description.info()?.values("tfd").map(Watch::parse).collect();
        let watches =
            watches.ok_or_else(|| Error::failed("the kernel lists its entries in an unknown form"))?;
        let has_all = |descriptor: &&ProcessFd| {
            watches
                .iter()
                .all(|watch| epoll_still_watches(descriptor.process, descriptor.number, watch.number))
        };
        let owner = description.descriptors().iter().find(has_all).ok_or_else(|| {
            description.refused(
                "an epoll set that watches a descriptor which has since been closed",
                SAVE_IT_YOURSELF,
            )
        })?;
        Ok(Self { id: description.id(), owner: (owner.known_as, owner.number), watches })
    }

    pub fn create(&self, opened: &mut Opened) -> Result<()> {
        opened.insert(self.id, create(CreateFlags::CLOEXEC)?)
    }

    /// Does nothing unless `pid` is the owner. An edge-triggered entry that is ready fires once more.
    pub fn fill(&self, pid: i32, process: &Remote) -> Result<()> {
        let (owner, epoll) = self.owner;
        for Watch { number, events, data } in self.watches.iter().filter(|_| owner == pid) {
            // Some architectures pad between the two fields.
            let mut event = events.to_ne_bytes().to_vec();
            event.resize(size_of::<libc::epoll_event>() - size_of_val(data), 0);
            event.extend(data.to_ne_bytes());
            let arguments =
                [epoll as u64, libc::EPOLL_CTL_ADD as u64, *number as u64, process.stage_at(0, &event)?];
            process
                .call(libc::SYS_epoll_ctl, &arguments)
                .during(format_args!("watch descriptor {number}"))?;
        }
        Ok(())
    }
}

impl Watch {
    /// Parses `5 events: 19 data: 7f00 pos:0 ino:61af sdev:7`.
    fn parse(line: &str) -> Option<Self> {
        let [number, "events:", events, "data:", data, ..] = line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Self {
            number: number.parse().ok()?,
            events: u32::from_str_radix(events, 16).ok()?,
            data: u64::from_str_radix(data, 16).ok()?,
        })
    }
}
