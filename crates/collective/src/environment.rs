//! Making a context from what a launcher provides.

use std::sync::Arc;

use client::Job;
use store::{Meeting, Store, Url};

use crate::context::Context;
use crate::error::Result;
use crate::options::{Interrupt, Options};

impl Context {
    /// A context of all the job's ranks. Every rank calls this, as often as the others do.
    ///
    /// Under rankrun they meet at the job's own store, unless `RANKRUN_STORE` names another. Under any other
    /// launcher they meet as [`store::from_env`] says. A process without a launcher is a job of one rank.
    ///
    /// ```
    /// let context = rankrun_collective::Context::from_env()?;
    /// assert!(context.rank() < context.size());
    /// # Ok::<(), rankrun_collective::Error>(())
    /// ```
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(Options::default())
    }

    /// The same, with options.
    pub fn from_env_with(options: Options) -> Result<Self> {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let job = prefers_the_job_store(variable).then(Job::current).transpose()?;
        let Meeting { rank, size, store } = match job.filter(|job| job.is_launched()) {
            Some(job) => Meeting { rank: job.rank(), size: job.size(), store: job.store() },
            None => {
                let is_interrupted = &|| options.interrupt.as_ref().is_some_and(Interrupt::is_wanted);
                store::from_env_with(store::WaitLimit { timeout: options.timeout, is_interrupted }, variable)?
            }
        };
        Self::new(rank as usize, size as usize, &*store, options)
    }
}

/// A launcher that rankrun has started passes rankrun's variables on to its own ranks, which are not the job's.
fn prefers_the_job_store(variable: impl Fn(&str) -> Option<String>) -> bool {
    let is_rankruns = |[own, common]: [&str; 2]| variable(own).is_some() && variable(own) == variable(common);
    [["RANKRUN_RANK", "RANK"], ["RANKRUN_SIZE", "WORLD_SIZE"]].into_iter().all(is_rankruns)
        && ["RANKRUN_STORE", "TORCHELASTIC_RUN_ID"].into_iter().all(|name| variable(name).is_none())
}

/// Like [`store::open`], but it also knows `rankrun:`, the store of this process's job.
///
/// ```
/// use rankrun_collective::{Context, Options, open_store};
///
/// let context = Context::new(0, 1, &*open_store("rankrun:")?, Options::default())?;
/// # Ok::<(), rankrun_collective::Error>(())
/// ```
pub fn open_store(url: &str) -> Result<Arc<dyn Store>> {
    match url.parse()? {
        Url::Launcher => Ok(Job::current()?.store()),
        url => Ok(url.open(store::WaitLimit::default())?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_job_store_is_for_rankruns_own_ranks_that_name_no_other() {
        let prefers = |more: &str| {
            let all = format!("{more} RANKRUN_RANK=1 RANKRUN_SIZE=2 RANK=1 WORLD_SIZE=2");
            prefers_the_job_store(|name| {
                all.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
            })
        };
        assert!(prefers(""));
        for more in ["RANK=0", "WORLD_SIZE=8", "TORCHELASTIC_RUN_ID=x", "RANKRUN_STORE=memory:"] {
            assert!(!prefers(more), "{more}");
        }
        assert!(!prefers_the_job_store(|_| None));
    }
}
