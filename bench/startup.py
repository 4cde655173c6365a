"""The time to start a job that does next to nothing, and to end it."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Mapping
from functools import partial

from contest import by_turns, show_median, show_ratio
from lab import MPICH_4, MPICH_5, OPEN_MPI_4, OPEN_MPI_5, Command, Lab

HELLO_TARGETS = {OPEN_MPI_4: 1 / 3, OPEN_MPI_5: 1 / 3, MPICH_4: 1.0, MPICH_5: 1 / 3}
BARE_SSH = 'for host; do ssh -n $host true & all="$all $!"; done; for one in $all; do wait $one || exit; done'


def milliseconds(lab: Lab, commands: Mapping[str, Command], expected: bytes = b"") -> list[list[float]]:
    """Times the commands by turns and shows each one's median."""
    timers = {name: partial(lab.seconds, command, expected) for name, command in commands.items()}
    times = {name: [1000 * took for took in runs] for name, runs in by_turns(lab.rounds, timers).items()}
    for name, samples in times.items():
        show_median(name, samples, "ms")
    return list(times.values())


def hello(lab: Lab) -> None:
    """hello.c on 2 ranks, against each library's own launcher"""
    for mpi, at_most in HELLO_TARGETS.items():
        job = ("-n", "2", lab.build(mpi, "hello"))
        plan = json.loads(subprocess.check_output([lab.rankrun, "--dry-run", "--json", *job]))
        settings = [f"{name}={value}" for name, value in plan["tuning"].items()]
        # All three go through `env`, so that it costs each the same.
        commands: dict[str, Command] = {
            f"{mpi.name}: rankrun": ["env", lab.rankrun, *job],
            f"{mpi.name}: its launcher": ["env", *mpi.mpiexec(*job)],
            f"{mpi.name}: its launcher with our settings": ["env", *settings, *mpi.mpiexec(*job)],
        }
        ours, stock, tuned = milliseconds(lab, commands, b"ranks=2 sum=1")
        show_ratio("  rankrun / its launcher", ours, stock, at_most=at_most)
        show_ratio("  rankrun / its launcher with our settings", ours, tuned)


def many_ranks(lab: Lab) -> None:
    """true on 256 ranks of one host, against Hydra"""
    job = ("-n", "256", "true")
    ours, hydra = milliseconds(lab, {"rankrun": [lab.rankrun, *job], "Hydra": MPICH_5.mpiexec(*job)})
    show_ratio("rankrun / Hydra", ours, hydra)


def many_hosts(lab: Lab) -> None:
    """true on 32 hosts, against 32 bare ssh at once"""
    with lab.cluster(32) as nodes:
        commands: dict[str, Command] = {
            "rankrun": [lab.rankrun, "-H", ",".join(nodes), "true"],
            "bare ssh": ["sh", "-c", BARE_SSH, "sh", *nodes],
        }
        ours, bare = milliseconds(lab, commands)
    show_ratio("rankrun / bare ssh", ours, bare)
