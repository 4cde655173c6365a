"""What every subject works with: the binary, the peers, a scratch directory and a test bed."""

from __future__ import annotations

import ctypes
import json
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Union

REPOSITORY = Path(__file__).resolve().parent.parent
PEERS = Path(os.environ.get("RANKRUN_PEERS", "/opt/rankrun-peers"))
TESTBED = REPOSITORY / "tests/testbed"
RELEASE = "be601eb"
# Some launchers hang now and then.
PATIENCE_SECONDS = 60

Command = Sequence[Union[str, Path]]


class Unavailable(Exception):
    """A subject cannot be measured here."""


class Failed(Exception):
    """One run went wrong."""


@dataclass(frozen=True)
class Mpi:
    name: str
    compiler: Path
    launcher: Path
    flags: tuple[str, ...] = ()

    def mpiexec(self, *arguments: str | Path) -> Command:
        return [installed(self.launcher), *self.flags, *arguments]


_PERMISSIVE = ("--allow-run-as-root", "--oversubscribe")
OPEN_MPI_4 = Mpi("Open MPI 4", Path("/usr/bin/mpicc.openmpi"), Path("/usr/bin/mpirun.openmpi"), _PERMISSIVE)
OPEN_MPI_5 = Mpi("Open MPI 5", PEERS / "openmpi5/bin/mpicc", PEERS / "openmpi5/bin/mpirun", _PERMISSIVE)
MPICH_4 = Mpi("MPICH 4", Path("/usr/bin/mpicc.mpich"), Path("/usr/bin/mpiexec.mpich"))
MPICH_5 = Mpi("MPICH 5", PEERS / "mpich5/bin/mpicc", PEERS / "mpich5/bin/mpiexec")


def installed(path: Path) -> Path:
    if not path.exists():
        raise Unavailable(f"{path} is missing; run tests/install-peers")
    return path


@cache
def _programs() -> dict[str, Path]:
    """One build makes them all, so that the crates below them are compiled once."""
    command = (
        "cargo build --release --workspace --bins --example costs --message-format=json-render-diagnostics"
    )
    lines = subprocess.check_output(command.split(), cwd=REPOSITORY, text=True).splitlines()
    return {Path(path).name: Path(path) for line in lines if (path := json.loads(line).get("executable"))}


def built(name: str) -> Path:
    """A release of one of the workspace's programs."""
    return _programs()[name]


@cache
def released() -> Path:
    """The last release, built from this repository's history unless RANKRUN_RELEASED_BINARY names it."""
    if given := os.environ.get("RANKRUN_RELEASED_BINARY"):
        return Path(given).absolute()
    source = REPOSITORY / "target/released"
    if not source.exists():
        archive = subprocess.run(
            ["git", "archive", RELEASE], cwd=REPOSITORY, capture_output=True, check=False
        )
        if archive.returncode:
            raise Unavailable(f"this clone lacks {RELEASE}; try `git fetch --unshallow`")
        source.mkdir(parents=True)
        subprocess.run(["tar", "-x"], cwd=source, input=archive.stdout, check=True)
    subprocess.run(
        ["cargo", "build", "--release", "--bin", "rankrun", "--target-dir", "target"], cwd=source, check=True
    )
    return source / "target/release/rankrun"


class Lab:
    def __init__(self, binary: Path, directory: Path, rounds: int) -> None:
        self.directory = directory
        self.rounds = rounds
        # All hosts of a test bed share this directory, so none has to be sent the binary.
        self.rankrun = Path(shutil.copy(binary, directory / "rankrun"))

    @cached_property
    def released(self) -> Path:
        return Path(shutil.copy(released(), self.directory / "released"))

    def build(self, mpi: Mpi, workload: str) -> Path:
        return self.compile(workload, compiler=installed(mpi.compiler))

    def compile(self, workload: str, *flags: str, compiler: str | Path = "cc") -> Path:
        source = REPOSITORY / f"tests/workloads/{workload}.c"
        program = self.directory / source.stem
        subprocess.run([compiler, "-O2", "-o", program, source, *flags], check=True)
        return program

    def install(self, program: Path) -> Path:
        return Path(shutil.copy(program, self.directory))

    @contextmanager
    def cluster(self, nodes: int, *options: str) -> Iterator[list[str]]:
        """Yields the names of a test bed's nodes. Meanwhile commands start on its head."""
        if os.geteuid() != 0:
            raise Unavailable("a test bed needs root")
        self.testbed("up", str(nodes), *options)
        try:
            with _entered(int((self.directory / "testbed-bed/head.pid").read_text())):
                yield [f"node{number}" for number in range(1, nodes + 1)]
        finally:
            self.testbed("down")

    @contextmanager
    def allocation(self, nodes: int) -> Iterator[Command]:
        """Yields the words that put a command inside a Slurm allocation."""
        with subprocess.Popen(
            ["salloc", "--quiet", f"--nodes={nodes}", "sh", "-c", "env | grep ^SLURM; echo; cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as salloc:
            assert salloc.stdout is not None
            yield ["env", *map(str.rstrip, iter(salloc.stdout.readline, "\n"))]

    def testbed(self, *arguments: str) -> str:
        variables = {**os.environ, "TESTBED_ROOT": str(self.directory), "TESTBED": "bed"}
        return subprocess.check_output([TESTBED, *arguments], cwd=self.directory, env=variables, text=True)

    @contextmanager
    def running(
        self, command: Command, patience: float = PATIENCE_SECONDS
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Starts a command whose stdout is a pipe. It is killed if it hangs, or outlasts the block."""
        with (self.directory / "stderr").open("wb") as errors:
            process = subprocess.Popen(
                command,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )

        def kill() -> None:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

        # A timeout given to `wait` would poll, which blurs the time by milliseconds.
        watchdog = threading.Timer(patience, kill)
        watchdog.start()
        with process:
            try:
                yield process
            finally:
                watchdog.cancel()
                kill()

    def check(self, process: subprocess.Popen[bytes]) -> None:
        if status := process.wait():
            words = (self.directory / "stderr").read_text(errors="replace").strip()
            raise Failed(f"status {status}: {words[-300:]}")

    def output(self, command: Command) -> str:
        with self.running(command) as process:
            printed, _ = process.communicate()
        self.check(process)
        return printed.decode()

    def seconds(self, command: Command, expected: bytes = b"") -> float:
        """The time from its start to its exit."""
        began = time.perf_counter()
        with self.running(command) as process:
            printed, _ = process.communicate()
            took = time.perf_counter() - began
        self.check(process)
        if expected not in printed:
            raise Failed(f"it printed {printed[-300:]!r}")
        return took


@contextmanager
def _entered(pid: int) -> Iterator[None]:
    """Puts this thread in the namespaces of `pid`, so that the way there is no part of any time."""
    libc = ctypes.CDLL(None, use_errno=True)
    clone_fs = 0x200

    def enter(namespaces: list[int]) -> None:
        # A thread that shares its root directory with another cannot change its mount namespace.
        if libc.unshare(clone_fs) or any(libc.setns(namespace, 0) for namespace in namespaces):
            raise OSError(ctypes.get_errno(), "cannot change namespaces")

    kinds = ("net", "uts", "ipc", "mnt")
    here, there = (
        [os.open(f"/proc/{who}/ns/{kind}", os.O_RDONLY) for kind in kinds] for who in ("self", pid)
    )
    directory = os.getcwd()
    try:
        enter(there)
        yield
    finally:
        enter(here)
        os.chdir(directory)
        for namespace in here + there:
            os.close(namespace)
