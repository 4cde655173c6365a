"""What snapshots cost: saving and restoring memory, the pause on many hosts, and recovery."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from contest import by_turns, compare, race, show
from lab import OPEN_MPI_5, PATIENCE_SECONDS, Command, Failed, Lab

MIB = 1 << 20
RELEASED = "the last release"


class Life(NamedTuple):
    saving: float
    restoring: float


def await_line(job: subprocess.Popen[bytes], line: bytes) -> None:
    assert job.stdout is not None
    if line not in iter(job.stdout.readline, b""):
        raise Failed(f"it never printed {line!r}")


def until_resumed(lab: Lab, command: Command) -> float:
    began = time.perf_counter()
    with lab.running(command) as job:
        await_line(job, b"resumed\n")
        took = time.perf_counter() - began
        lab.check(job)
    return took


def checkpoint(lab: Lab, rankrun: Path | None = None) -> float:
    began = time.perf_counter()
    command: Command = [rankrun or lab.rankrun, "checkpoint", lab.directory.name]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def savable(lab: Lab, *arguments: str | Path, rankrun: Path | None = None) -> Command:
    shutil.rmtree(lab.directory / "snaps", ignore_errors=True)
    return [rankrun or lab.rankrun, "--name", lab.directory.name, "--checkpoint-dir", "snaps", *arguments]


def with_rankrun(lab: Lab, rankrun: Path, gibibytes: int) -> Life:
    (lab.directory / "go").unlink(missing_ok=True)
    command = savable(lab, lab.compile("ballast"), str(gibibytes << 10), rankrun=rankrun)
    with lab.running(command, PATIENCE_SECONDS * gibibytes) as job:
        await_line(job, b"ready\n")
        saving = checkpoint(lab, rankrun)
        job.send_signal(signal.SIGINT)
        job.wait()
    (lab.directory / "go").touch()
    return Life(saving, until_resumed(lab, [rankrun, "restart", "snaps"]))


def with_dd(lab: Lab, source: int, gibibytes: int) -> Life:
    shutil.rmtree(lab.directory / "snaps", ignore_errors=True)
    dd = ["dd", f"if=/proc/{os.getpid()}/fd/{source}", "of=copy", "bs=4M", "oflag=direct", "conv=fsync"]
    life = Life(lab.seconds(dd), until_resumed(lab, [lab.compile("ballast"), str(gibibytes << 10), "copy"]))
    (lab.directory / "copy").unlink()
    return life


def milliseconds(lives: Sequence[Life], step: str) -> list[float]:
    return [getattr(life, step) * 1e3 for life in lives]


def one_gibibyte(lab: Lab) -> None:
    """1 GiB of incompressible memory"""
    with open(os.memfd_create("source"), "wb") as source:
        source.writelines([os.urandom(64 * MIB)] * 16)
        contenders = {
            "rankrun": partial(with_rankrun, lab, lab.rankrun, 1),
            RELEASED: partial(with_rankrun, lab, lab.released, 1),
            "dd": partial(with_dd, lab, source.fileno(), 1),
        }
        lives = by_turns(lab.rounds, contenders)
    saving, restoring = ({name: milliseconds(lives[name], step) for name in lives} for step in Life._fields)
    compare("Until it is durable", "ms", saving["rankrun"], {"dd": saving["dd"]}, at_most=1.25)
    compare("Restoring", "ms", restoring["rankrun"], {RELEASED: restoring[RELEASED]}, at_most=1)
    compare("Restoring", "ms", restoring["rankrun"], {"a plain read": restoring["dd"]}, at_most=1.5)


def ten_gibibytes(lab: Lab) -> None:
    """10 GiB of it, which needs 21 GiB of memory"""
    sizes = {f"{size} GiB": partial(with_rankrun, lab, lab.rankrun, size) for size in (10, 1)}
    lives = by_turns(min(lab.rounds, 3), sizes)
    for what, step in zip(("Until it is durable", "Restoring"), Life._fields):
        large, small = (milliseconds(it, step) for it in lives.values())
        compare(what, "ms", large, {"1 GiB": small}, at_most=12)


def slowdown(lab: Lab) -> None:
    """2 ranks of `churn.c`"""
    job: Command = ["-n", "2", lab.build(OPEN_MPI_5, "churn"), "1000"]
    contenders = {
        "savable": lambda: lab.seconds(savable(lab, *job), b"digest"),
        "without": lambda: lab.seconds([lab.rankrun, *job], b"digest"),
    }
    race(lab.rounds, "With `--checkpoint-dir`", "s", contenders, at_most=1.02)


def stamps(lab: Lab, step: str, count: int) -> list[re.Match[str]]:
    """Waits for so many of the steps that -v explains. Each match's first group is its time."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        found = list(re.finditer(rf"\[ *([\d.]+)s\] {step}", (lab.directory / "stderr").read_text()))
        if len(found) >= count:
            return found
        time.sleep(0.05)
    raise Failed(f"no {step!r}")


def frozen_for(lab: Lab, rankrun: Path, nodes: list[str]) -> float:
    # All hosts share this machine's cores, and ranks that spin would take them from the daemons.
    options = ("-v", "-x", "OMPI_MCA_mpi_yield_when_idle=1", "-H", ",".join(nodes))
    with lab.running(savable(lab, *options, lab.directory / "churn", "999999", rankrun=rankrun)) as job:
        await_line(job, b"step 100\n")
        for _ in range(3):
            checkpoint(lab, rankrun)
        pauses = stamps(lab, r"the job was frozen for ([\d.]+)(m?)s", 3)
        job.send_signal(signal.SIGINT)
        job.wait()
    return median(float(it[2]) * (1 if it[3] else 1e3) for it in pauses)


def pause(lab: Lab) -> None:
    """How long a snapshot freezes `churn.c`, with one rank on each host"""
    lab.build(OPEN_MPI_5, "churn")
    builds = {"rankrun": lab.rankrun, RELEASED: lab.released}
    with lab.cluster(32) as nodes:
        for count, target in ((2, None), (32, 1 / 3)):
            contenders = {
                name: partial(frozen_for, lab, build, nodes[:count]) for name, build in builds.items()
            }
            race(min(lab.rounds, 3), f"{count} hosts", "ms", contenders, at_most=target)


def recovery(lab: Lab) -> None:
    """`churn.c` with 256 MiB on 4 hosts"""
    program = lab.build(OPEN_MPI_5, "churn")
    launches, recoveries = [], []
    with lab.cluster(4) as nodes:
        options = ("-v", "--max-restarts", "1", "-H", ",".join(nodes))
        for _ in range(lab.rounds):
            with lab.running(savable(lab, *options, program, "999999", "64")) as job:
                await_line(job, b"started\n")
                checkpoint(lab)
                ranks = [line.split() for line in lab.testbed("ps", nodes[-1]).splitlines()]
                os.kill(next(int(rank[1]) for rank in ranks if rank[2] == str(program)), signal.SIGKILL)
                launched, recovered = (float(it[1]) for it in stamps(lab, "the ranks run", 2))
                launches.append(launched * 1e3)
                recoveries.append((recovered - float(stamps(lab, "rank 3 was killed", 1)[0][1])) * 1e3)
                job.send_signal(signal.SIGINT)
                job.wait()
    compare("From a rank's death to running again", "ms", recoveries, {"its launch": launches})
    show("The difference", median(recoveries) - median(launches), "ms", at_most=1000)
