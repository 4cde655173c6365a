//! The libraries that `tests/install-peers` installs, and programs built against them.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Site, fixture, require, require_root, tool, words};

/// A file of the system's.
pub fn installed(path: impl AsRef<Path>) -> Option<PathBuf> {
    require(&path.as_ref().display().to_string(), path.as_ref().exists()).map(|()| path.as_ref().into())
}

/// A file below `$RANKRUN_PEERS`.
pub fn peer(path: &str) -> Option<PathBuf> {
    installed(
        PathBuf::from(std::env::var_os("RANKRUN_PEERS").unwrap_or("/opt/rankrun-peers".into())).join(path),
    )
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mpi {
    OpenMpi4,
    OpenMpi5,
    Mpich4,
    Mpich5,
    Intel,
    Mvapich,
    /// An Open MPI 4 whose PMIx client is 3.2.
    Pmix3,
}

impl Mpi {
    fn compiler(self) -> Option<Command> {
        let mut command = Command::new(match self {
            Self::OpenMpi4 => installed("/usr/bin/mpicc.openmpi")?,
            Self::Mpich4 => installed("/usr/bin/mpicc.mpich")?,
            Self::OpenMpi5 => peer("openmpi5/bin/mpicc")?,
            Self::Mpich5 => peer("mpich5/bin/mpicc")?,
            Self::Pmix3 => peer("pmix3/bin/mpicc")?,
            Self::Intel => peer("intelmpi/bin/mpicc")?,
            Self::Mvapich => peer("mvapich/bin/mpicc")?,
        });
        // In place of conda's compiler.
        if self == Self::Mvapich {
            command.arg("-cc=cc");
        }
        if self == Self::Intel {
            command.env("I_MPI_ROOT", peer("intelmpi")?);
        }
        Some(command)
    }
}

impl Site {
    /// `head`, where commands run, and `node1` to `nodeN`. See `tests/testbed`.
    pub fn cluster(nodes: u32) -> Option<Self> {
        Self::cluster_with(nodes, "")
    }

    /// The same, with an option of `testbed up`.
    pub fn cluster_with(nodes: u32, option: &str) -> Option<Self> {
        require_root()?;
        installed("/usr/sbin/sshd")?;
        let mut site = Self::local();
        site.is_cluster = true;
        site.testbed(&format!("up {nodes} {option}"));
        Some(site)
    }

    /// Builds a source of `tests/`: `workloads/hello.c` becomes `./hello`.
    pub fn build(&self, mpi: Mpi, source: &str) -> Option<()> {
        self.build_with(mpi, source, "")
    }

    /// The same with more flags.
    pub fn build_with(&self, mpi: Mpi, source: &str, flags: &str) -> Option<()> {
        self.compile(mpi.compiler()?, source, flags);
        Some(())
    }

    /// The same without MPI.
    pub fn build_plain(&self, source: &str, flags: &str) {
        self.compile(Command::new("cc"), source, flags);
    }

    /// The same for a client of libpmix.
    pub fn build_pmix(&self, source: &str) -> Option<()> {
        let prefix = installed(format!("/usr/lib/{}-linux-gnu/pmix2", std::env::consts::ARCH))?;
        self.build_plain(source, &format!("-I{0}/include -L{0}/lib -lpmix", prefix.display()));
        Some(())
    }

    /// The same for the OpenSHMEM of Open MPI 5, whose wrapper wants conda's compiler.
    pub fn build_openshmem(&self, source: &str) -> Option<()> {
        let flags = format!(
            "-I{0}/include -L{0}/lib -Wl,-rpath,{0}/lib -loshmem -lmpi",
            peer("openshmem5")?.display()
        );
        self.build_plain(source, &flags);
        Some(())
    }

    /// The same for Fortran with Debian's OpenCoarrays, over `openmpi` or `mpich`.
    pub fn build_coarrays(&self, mpi: &str, source: &str) -> Option<()> {
        let library = installed(format!("/usr/lib/{}-linux-gnu/libcaf_{mpi}.so", std::env::consts::ARCH))?;
        self.compile(Command::new("gfortran"), source, &format!("-fcoarray=lib {}", library.display()));
        Some(())
    }

    fn compile(&self, mut compiler: Command, source: &str, flags: &str) {
        let program = self.directory().join(Path::new(source).file_stem().unwrap());
        tool(compiler.args(["-O1", "-o"]).arg(program).arg(fixture(source)).args(words(flags)));
    }
}
