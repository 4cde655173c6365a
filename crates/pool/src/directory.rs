//! A script's directory on one host, within its job's private one.
//!
//! | Name | What |
//! |---|---|
//! | `pool` | the [`Pool`] |
//! | `bin/` | rankrun, under the names of the commands that it stands in for |
//! | `bash` | read by a script in bash before its first line |
//! | `agent` | the first host's agent listens here |
//! | `slots`, `steps/` | the [`Ledger`](crate::Ledger), and a [`Listing`](crate::Listing) for each step |
//! | `known-*`, `done-*` | what one step has found out about the machine, or has done, for the next |
//! | `gate`, `hold` | see [`Gate`](crate::Gate) |

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use plan::{Host, HostTable};
use proto::{Network, Spec, Variables};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Leads a script, its steps' launchers and their daemons to the directory. Ranks of steps do not get it.
pub const VARIABLE: &str = "RANKRUN_POOL";
const LAUNCHERS: [&str; 5] = ["mpirun", "mpiexec", "mpiexec.hydra", "mpirun.openmpi", "torchrun"];
/// These take their caller's environment to other hosts and later jobs. rankrun takes the script's part out of it first.
pub const SUBMITTERS: [&str; 5] = ["sbatch", "salloc", "srun", "qsub", "bsub"];
/// What batch systems call a job.
const JOB_IDS: [&str; 4] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID"];

/// `module load` puts an MPI's own `mpirun` first on the `PATH`, and this trap puts ours back before the next command.
/// `-T` lets functions and subshells inherit it, but would do the same for the script's own traps of these two kinds.
const BASH: &str = r#"if [[ -r ${RANKRUN_BASH_ENV-} ]]; then . "$RANKRUN_BASH_ENV"; fi
set -T
trap '{
    [[ ! ${RANKRUN_POOL-} || ${PATH-} == "$RANKRUN_POOL/bin:"* ]] || PATH=$RANKRUN_POOL/bin:${PATH-}
    case $BASH_COMMAND in trap*RETURN* | trap*DEBUG*) set +T ;; esac
} 2>&-' DEBUG
"#;

/// The path of a script's directory.
#[derive(Clone, Debug)]
pub struct Directory(PathBuf);

/// What steps learn of their script's job.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pool {
    /// By their names at the script's start, which they keep when the job moves. The script runs on the first.
    pub hosts: HostTable,
    /// The network for steps that name none.
    pub network: Option<Network>,
    /// Likewise the ports.
    pub ports: Option<RangeInclusive<u16>>,
    /// How long the script's job bears a host's silence.
    pub host_timeout: Duration,
    /// Whether the script's job has snapshots.
    pub is_saved: bool,
    /// The script's first values of the variables that each host knows best, such as its list of GPUs.
    pub hosts_own: Variables,
    /// See [`batch_job`].
    batch_job: Option<OsString>,
}

impl Directory {
    /// That of the script whose private directory is `session`.
    pub fn within(session: &Path) -> Self {
        Self(session.join("steps"))
    }

    /// That of the script which this process belongs to.
    pub fn current() -> Option<&'static (Self, Pool)> {
        static CURRENT: LazyLock<Option<(Directory, Pool)>> = LazyLock::new(|| {
            let directory = Directory(std::env::var_os(VARIABLE)?.into());
            // The variable may outlive its script, and another user take the name.
            let found = directory.session().symlink_metadata().ok()?;
            let is_ours = found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o077 == 0;
            let pool: Pool =
                wire::decode(&fs::read(is_ours.then(|| directory.0.join("pool"))?).ok()?).ok()?;
            let is_another_job =
                batch_job().zip(pool.batch_job.as_ref()).is_some_and(|(own, its)| own != *its);
            (!is_another_job).then_some((directory, pool))
        });
        CURRENT.as_ref()
    }

    /// Makes it, for the script of `spec`.
    pub fn create(&self, spec: &Spec, hosts_own: Variables) -> io::Result<()> {
        let callers =
            |name: &str| spec.job.environment.iter().find(|(its, _)| its == name).map(|(_, it)| it.clone());
        let pool = Pool {
            hosts: spec.job.placement.hosts().clone(),
            network: spec.settings.network.clone(),
            ports: spec.settings.ports.clone(),
            host_timeout: spec.settings.host_timeout,
            is_saved: spec.takes_images(),
            hosts_own,
            batch_job: JOB_IDS.iter().find_map(|name| callers(name)),
        };
        ["bin", "steps"].iter().try_for_each(|name| fs::create_dir_all(self.0.join(name)))?;
        fs::write(self.0.join("pool"), wire::encode(&pool))?;
        fs::write(self.0.join("bash"), BASH)?;
        File::create(self.gate()).and_then(|_| File::create(self.hold()))?;
        // Images hold this copy, so that a script goes on with the rankrun that it began with, whichever restarts it.
        let own = format!("/proc/{}/exe", std::process::id());
        if pool.is_saved { fs::copy(own, self.program()).map(drop) } else { symlink(own, self.program()) }?;
        let path = callers("PATH").unwrap_or_default();
        let is_installed =
            |name: &&&str| std::env::split_paths(&path).any(|place| place.join(name).is_file());
        LAUNCHERS
            .iter()
            .chain(SUBMITTERS.iter().filter(is_installed))
            .try_for_each(|name| symlink("rankrun", self.0.join("bin").join(name)))
    }

    /// What the script needs in its environment, given a look-up in the rest of that.
    pub fn variables<'a>(
        &self,
        is_bash: bool,
        value: impl Fn(&OsStr) -> Option<&'a OsString>,
    ) -> Vec<(&'static str, OsString)> {
        let mut path = self.0.join("bin").into_os_string();
        path.extend([":".as_ref(), value("PATH".as_ref()).map_or(OsStr::new("/usr/bin:/bin"), |it| it)]);
        let users = value("BASH_ENV".as_ref()).cloned().unwrap_or_default();
        let for_bash = [("BASH_ENV", self.0.join("bash").into()), ("RANKRUN_BASH_ENV", users)];
        [("PATH", path)].into_iter().chain(for_bash.into_iter().filter(|_| is_bash)).collect()
    }

    /// The value of [`VARIABLE`].
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Where steps make their own private directories.
    pub fn session(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }

    /// The rankrun that all steps run.
    pub fn program(&self) -> PathBuf {
        self.0.join("bin/rankrun")
    }

    /// The same, if it stands in for the command with this `name`.
    pub fn stand_in(&self, name: &OsStr) -> Option<PathBuf> {
        (name == "rankrun" || LAUNCHERS.iter().any(|it| name == *it)).then(|| self.0.join("bin").join(name))
    }

    /// Takes one [`DaemonRequest`](crate::DaemonRequest) on each connection.
    pub fn agent(&self) -> PathBuf {
        self.0.join("agent")
    }

    /// The file of the [`Ledger`](crate::Ledger).
    pub fn slots(&self) -> PathBuf {
        self.0.join("slots")
    }

    /// What `find` gives, which is the same for each step with this `key` on this boot of a machine.
    pub fn remember<T: Serialize + DeserializeOwned>(&self, key: impl Hash, find: impl FnOnce() -> T) -> T {
        let mut hasher = DefaultHasher::new();
        (key, sys::boot::id().ok()).hash(&mut hasher);
        let path = self.0.join(format!("known-{:016x}", hasher.finish()));
        // A file that another step is still writing does not decode.
        let known = fs::read(&path).ok().and_then(|bytes| wire::decode(&bytes).ok());
        known.unwrap_or_else(|| {
            let found = find();
            let _ = fs::write(path, wire::encode(&found));
            found
        })
    }

    /// Whether no step has asked this before, with this `name`.
    pub fn is_first_to(&self, name: &str) -> bool {
        File::create_new(self.0.join(format!("done-{name}"))).is_ok()
    }

    pub(crate) fn steps(&self) -> PathBuf {
        self.0.join("steps")
    }

    pub(crate) fn gate(&self) -> PathBuf {
        self.0.join("gate")
    }

    pub(crate) fn hold(&self) -> PathBuf {
        self.0.join("hold")
    }
}

/// What the batch system calls the job that this process is in.
pub fn batch_job() -> Option<OsString> {
    JOB_IDS.iter().find_map(std::env::var_os)
}

impl Pool {
    /// The hosts, as a list.
    pub fn list(&self) -> Vec<Host> {
        self.hosts.iter().collect()
    }
}
