"""What snapshots cost: saving and restoring memory, the pause on many hosts, and recovery."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from contest import by_turns, compare, race, show
from lab import OPEN_MPI_5, PATIENCE_SECONDS, Command, Failed, Lab
from memory import family, mebibytes

MIB = 1 << 20


class Life(NamedTuple):
    saving: float
    restoring: float
    extra_mib: float = 0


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


def checkpoint(lab: Lab) -> float:
    began = time.perf_counter()
    subprocess.run([lab.rankrun, "checkpoint", lab.directory.name], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def savable(lab: Lab, *arguments: str | Path) -> Command:
    shutil.rmtree(lab.directory / "snaps", ignore_errors=True)
    return [lab.rankrun, "--name", lab.directory.name, "--checkpoint-dir", "snaps", *arguments]


def with_rankrun(lab: Lab, ballast: Command) -> Life:
    (lab.directory / "go").unlink(missing_ok=True)
    with lab.running(savable(lab, *ballast)) as job:
        await_line(job, b"ready\n")
        pids = family(job.pid)
        before = mebibytes(pids, "VmRSS")
        saving = checkpoint(lab)
        extra = mebibytes(pids, "VmHWM") - before
        job.send_signal(signal.SIGINT)
        job.wait()
    (lab.directory / "go").touch()
    return Life(saving, until_resumed(lab, [lab.rankrun, "restart", "snaps"]), extra)


def with_dd(lab: Lab, ballast: Command, source: int) -> Life:
    (lab.directory / "copy").unlink(missing_ok=True)
    dd = ["dd", f"if=/proc/{os.getpid()}/fd/{source}", "of=copy", "bs=4M", "oflag=direct", "conv=fsync"]
    return Life(lab.seconds(dd), until_resumed(lab, [*ballast, "copy"]))


def memory_image(lab: Lab, gibibytes: int, rounds: int) -> None:
    ballast: Command = [lab.compile("ballast"), str(gibibytes << 10)]
    with open(os.memfd_create("source"), "wb") as source:
        source.writelines([os.urandom(64 * MIB)] * 16 * gibibytes)
        contenders = {
            "rankrun": partial(with_rankrun, lab, ballast),
            "dd": partial(with_dd, lab, ballast, source.fileno()),
        }
        lives = by_turns(rounds, contenders)
    for step, peer in (("saving", "dd"), ("restoring", "a plain read")):
        ours, theirs = ([getattr(life, step) * 1e3 / gibibytes for life in lives[name]] for name in lives)
        compare(step.title(), "ms/GiB", ours, {peer: theirs}, at_most=1.5)
    extra = max(life.extra_mib for life in lives["rankrun"])
    show("Extra memory while saving", extra, "MiB", at_most=64)


def one_gibibyte(lab: Lab) -> None:
    """1 GiB of incompressible memory"""
    memory_image(lab, 1, lab.rounds)


def eight_gibibytes(lab: Lab) -> None:
    """8 GiB, which needs 17 GiB of memory and of disk"""
    memory_image(lab, 8, min(lab.rounds, 3))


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


def pause(lab: Lab) -> None:
    """How long a snapshot freezes `churn.c`, with one rank on each host"""
    program = lab.build(OPEN_MPI_5, "churn")
    # All hosts share this machine's cores, and ranks that spin would take them from the daemons.
    yielding = ("-x", "OMPI_MCA_mpi_yield_when_idle=1")
    with lab.cluster(32) as nodes:
        for count in (2, 8, 32):
            with lab.running(
                savable(lab, "-v", *yielding, "-H", ",".join(nodes[:count]), program, "999999")
            ) as job:
                await_line(job, b"step 100\n")
                for _ in range(lab.rounds):
                    checkpoint(lab)
                pauses = stamps(lab, r"the job was frozen for ([\d.]+)(m?)s", lab.rounds)
                job.send_signal(signal.SIGINT)
                job.wait()
            show(f"{count} hosts", median(float(it[2]) * (1 if it[3] else 1e3) for it in pauses), "ms")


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
