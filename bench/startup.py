"""The time to start a job that does next to nothing, and to end it."""

from __future__ import annotations

import json
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping
from functools import partial

from contest import by_turns, compare, race
from lab import MPICH_4, MPICH_5, OPEN_MPI_4, OPEN_MPI_5, PEERS, Command, Lab, installed

HELLO_TARGETS = {OPEN_MPI_4: 1 / 3, OPEN_MPI_5: 1 / 3, MPICH_4: 1.0, MPICH_5: 1 / 3}
BARE_SSH = 'for host; do ssh -n $host true & all="$all $!"; done; for one in $all; do wait $one || exit; done'


def timers(
    lab: Lab, commands: Mapping[str, Command], expected: bytes = b""
) -> dict[str, Callable[[], float]]:
    """Each gives its command's time in milliseconds."""

    def milliseconds(command: Command) -> float:
        return 1000 * lab.seconds(command, expected)

    return {name: partial(milliseconds, command) for name, command in commands.items()}


def bare_ssh(nodes: list[str]) -> Command:
    return ["sh", "-c", BARE_SSH, "sh", *nodes]


def hello(lab: Lab) -> None:
    """`hello.c` on 2 ranks"""
    for mpi, at_most in HELLO_TARGETS.items():
        job = ("-n", "2", lab.build(mpi, "hello"))
        plan = json.loads(subprocess.check_output([lab.rankrun, "--dry-run", "--json", *job]))
        settings = [f"{name}={value}" for name, value in plan["tuning"].items()]
        # All three go through `env`, so that it costs each the same.
        commands: dict[str, Command] = {
            "rankrun": ["env", lab.rankrun, *job],
            "its launcher": ["env", *mpi.mpiexec(*job)],
            "the same with our settings": ["env", *settings, *mpi.mpiexec(*job)],
        }
        times = by_turns(lab.rounds, timers(lab, commands, b"ranks=2 sum=1"))
        ours = times.pop("rankrun")
        for (peer, theirs), target in zip(times.items(), (at_most, None)):
            compare(mpi.name, "ms", ours, {peer: theirs}, target)


def many_ranks(lab: Lab) -> None:
    """`true` on one host"""
    job = ("-n", "256", "true")
    commands: dict[str, Command] = {"rankrun": [lab.rankrun, *job], "Hydra": MPICH_5.mpiexec(*job)}
    race(lab.rounds, "256 ranks", "ms", timers(lab, commands), at_most=0.7)


def many_hosts(lab: Lab) -> None:
    """`true` over ssh"""
    with lab.cluster(32) as nodes:
        commands: dict[str, Command] = {
            "rankrun": [lab.rankrun, "-H", ",".join(nodes), "true"],
            "32 bare ssh at once": bare_ssh(nodes),
        }
        race(lab.rounds, "32 hosts", "ms", timers(lab, commands), at_most=1.15)


def sent_copy(lab: Lab) -> None:
    """The same, where the hosts lack rankrun and run the copy that it has sent before"""
    with lab.cluster(32) as nodes:
        # Each host has its own /run.
        private = shutil.copy(lab.rankrun, "/run/rankrun")
        commands: dict[str, Command] = {
            "rankrun": [private, "-H", ",".join(nodes), "true"],
            "32 bare ssh at once": bare_ssh(nodes),
        }
        race(lab.rounds, "32 hosts", "ms", timers(lab, commands), at_most=1.15)


def under_slurm(lab: Lab) -> None:
    """`true` in a Slurm allocation"""
    with lab.cluster(16, "--slurm"), lab.allocation(16) as inside:
        commands: dict[str, Command] = {
            "rankrun": [*inside, lab.rankrun, "--ppn", "1", "true"],
            "srun": [*inside, "srun", "true"],
        }
        race(lab.rounds, "16 hosts", "ms", timers(lab, commands), at_most=1.25)


def first_line(lab: Lab) -> None:
    """Until the first line of a worker that imports PyTorch"""
    python = installed(PEERS / "torch/bin/python")
    (lab.directory / "worker.py").write_text("import torch\nprint('up', flush=True)\n")

    def milliseconds(*launcher: str) -> float:
        began = time.perf_counter()
        with lab.running(
            ["env", f"PYTHON_EXEC={python}", *launcher, "--nproc-per-node=2", "worker.py"]
        ) as job:
            assert job.stdout is not None
            job.stdout.readline()
            took = time.perf_counter() - began
            lab.check(job)
        return 1000 * took

    contenders = {
        "rankrun": partial(milliseconds, str(lab.rankrun), "torchrun"),
        "torchrun": partial(milliseconds, str(python.with_name("torchrun"))),
    }
    race(lab.rounds, "2 workers", "ms", contenders, at_most=0.55)
