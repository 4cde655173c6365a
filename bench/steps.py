"""Sweeps of one-rank steps in a job script."""

from __future__ import annotations

import signal
import time
from functools import partial

from contest import by_turns, compare
from lab import PATIENCE_SECONDS, Command, Lab
from memory import called, mebibytes, on_nodes
from survival import await_line

STEPS = 300


def timed(lab: Lab, around: Command, step: str, count: int = STEPS) -> tuple[float, float]:
    """A sweep's milliseconds, and the MiB that are then rankrun's own on the nodes."""
    script = f"echo begun; seq {count} | xargs -P 8 -I@ {step} /bin/true && echo done && exec sleep 999"
    with lab.running([*around, "sh", "-c", script], PATIENCE_SECONDS * (1 + count / STEPS)) as job:
        await_line(job, b"begun\n")
        began = time.perf_counter()
        await_line(job, b"done\n")
        took = time.perf_counter() - began
        time.sleep(0.2)  # The last steps' daemons leave.
        size = mebibytes(called(("rankrun", "rank-keeper"), on_nodes(lab)), "RssAnon")
        job.send_signal(signal.SIGTERM)
        job.wait()
    return took * 1e3, size


def sweep(lab: Lab) -> None:
    """300 steps of one rank through `xargs -P 8`, on 4 hosts with 2 slots each"""
    with lab.cluster(4, "--slurm"), lab.allocation(4) as inside:
        contenders = {
            "rankrun": partial(timed, lab, [*inside, lab.rankrun, "--script", "--ppn", "2"], "rankrun -n 1"),
            "local processes": partial(timed, lab, [], ""),
            "srun": partial(timed, lab, inside, "srun --overlap -N1 -n1"),
        }
        times = {
            name: [it for it, _ in runs] for name, runs in by_turns(min(lab.rounds, 3), contenders).items()
        }
    for peer, target in (("local processes", 4), ("srun", 1)):
        compare("The sweep", "ms", times["rankrun"], {peer: times[peer]}, target)


def long_sweep(lab: Lab) -> None:
    """10,000 such steps"""
    with lab.cluster(4) as nodes:
        script: Command = [lab.rankrun, "--script", "--ppn", "2", "-H", ",".join(nodes)]
        few, many = (timed(lab, script, "rankrun -n 1", count) for count in (1000, 10_000))
    compare("Time", "ms", [many[0]], {"1,000": [few[0]]}, at_most=11)
    compare("Memory of the standing daemons and agents", "MiB", [many[1]], {"1,000": [few[1]]}, at_most=1.05)
