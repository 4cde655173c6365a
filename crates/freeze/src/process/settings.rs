//! The small things that a process inherits and may change: directory, umask, limits and the like.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use snapshot::path::{As, Raw};

use crate::arch;
use crate::error::{During, Error, Result};
use crate::proc_links;
use crate::remote::Remote;
use crate::stopped::StoppedProcess;

const LIMITS: u64 = 16;

#[derive(Debug, Serialize, Deserialize)]
pub struct Settings {
    #[serde(with = "As::<Raw>")]
    directory: PathBuf,
    umask: u32,
    /// Soft and hard, by resource.
    limits: Vec<[u64; 2]>,
    personality: u64,
    subreaper: bool,
    huge_pages_disabled: bool,
    cpu_features: u64,
}

impl Settings {
    pub fn capture(process: &StoppedProcess, umask: u32, remote: &Remote) -> Result<Self> {
        let link = format!("/proc/{}/cwd", process.pid());
        if fs::metadata(&link)?.nlink() == 0 {
            let help = "keep the directory until the job has ended";
            return Err(Error::refused(process, "its working directory has been removed", help));
        }
        let out = remote.scratch();
        let limits = (0..LIMITS).map(|resource| sys::process::limit_of(process.pid(), resource));
        Ok(Self {
            directory: proc_links::portable(&fs::read_link(link)?),
            umask,
            limits: limits.collect::<std::io::Result<_>>()?,
            personality: remote.call(libc::SYS_personality, &[u32::MAX.into()])?,
            subreaper: remote.ask(libc::SYS_prctl, &[libc::PR_GET_CHILD_SUBREAPER as u64, out])? != [0],
            huge_pages_disabled: remote.call(libc::SYS_prctl, &[libc::PR_GET_THP_DISABLE as u64])? != 0,
            cpu_features: arch::enabled_features(|call, what| {
                remote.ask(call, &[what, out]).map(|[word]| word)
            }),
        })
    }

    /// The features that the process has asked the kernel for.
    pub fn cpu_features(&self) -> u64 {
        self.cpu_features
    }

    /// Under a lower limit, the stack would end the job with a fault at some later time.
    pub fn check(&self) -> Result<()> {
        let ceiling =
            rustix::process::getrlimit(rustix::process::Resource::Stack).maximum.unwrap_or(u64::MAX);
        let Some(&[wanted, _]) =
            self.limits.get(libc::RLIMIT_STACK as usize).filter(|[soft, _]| *soft > ceiling)
        else {
            return Ok(());
        };
        let wanted = if wanted == u64::MAX { "no limit".into() } else { format!("{} KiB", wanted >> 10) };
        let why =
            format!("the hard limit on the stack is {} KiB here, and the job had {wanted}", ceiling >> 10);
        Err(Error::unfit(
            why,
            "restart where `ulimit -Hs` is as high; `ulimit -s` without -S lowers that too",
        ))
    }

    /// Comes late, since the limits might not allow what a restore does.
    pub fn restore(&self, remote: &Remote) -> Result<()> {
        let directory = proc_links::local(&self.directory, remote.pid());
        remote.call(libc::SYS_chdir, &[remote.stage_path(&directory)?]).map_err(|error| {
            let why =
                format!("the working directory {} cannot be entered: {error}", self.directory.display());
            Error::unfit(why, "create the directory again, or mount it on this host")
        })?;
        remote.call(libc::SYS_umask, &[self.umask.into()])?;
        remote.call(libc::SYS_personality, &[self.personality])?;
        remote.call(libc::SYS_prctl, &[libc::PR_SET_CHILD_SUBREAPER as u64, self.subreaper.into()])?;
        remote.call(libc::SYS_prctl, &[libc::PR_SET_THP_DISABLE as u64, self.huge_pages_disabled.into()])?;
        arch::enable_features(self.cpu_features, |call, arguments| remote.call(call, arguments))
            .during("enable its CPU features")?;
        for (resource, limit) in (0..).zip(&self.limits) {
            // A hard limit of this host is its administrator's decision.
            let [_, ceiling] = remote.ask(libc::SYS_prlimit64, &[0, resource, 0, remote.scratch()])?;
            let limit = remote.stage(&limit.map(|value| value.min(ceiling)))?;
            remote.call(libc::SYS_prlimit64, &[0, resource, limit, 0]).during("set its limits")?;
        }
        Ok(())
    }
}
