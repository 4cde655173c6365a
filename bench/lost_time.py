"""The time that a snapshot costs a job which keeps changing its memory.

That is the time from the request until the snapshot is durable, less the time in which the job would have
done the same work at the pace that it had just before and just after.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

from contest import by_turns, compare, show
from lab import Lab, Unavailable
from memory import called, family
from survival import RELEASED, await_line, checkpoint, savable

PACE_SECONDS = 0.5
SLOW_BYTES_PER_SECOND = 100_000_000


class Work(NamedTuple):
    seconds: float
    pages: float


class Cost(NamedTuple):
    lost_ms: float
    new_percent: float


def second_snapshot(lab: Lab, rankrun: Path, stride: int, is_slow: bool = False) -> Cost:
    with lab.running(savable(lab, lab.directory / "changing", "1024", str(stride), rankrun=rankrun)) as job:
        await_line(job, b"ready\n")
        checkpoint(lab, rankrun)
        (rank,) = called(("changing",), family(job.pid))

        def progress() -> Work:
            os.kill(rank, signal.SIGUSR1)
            assert job.stdout is not None
            return Work(*map(float, job.stdout.readline().split()))

        def over(step: Callable[[], object]) -> Work:
            began, _, ended = progress(), step(), progress()
            return Work(ended.seconds - began.seconds, ended.pages - began.pages)

        with slow_disk(lab, family(job.pid)) if is_slow else nullcontext():
            wait = partial(time.sleep, PACE_SECONDS)
            before, during, after = over(wait), over(partial(checkpoint, lab, rankrun)), over(wait)
            job.send_signal(signal.SIGINT)
            job.wait()
    pace = (before.pages + after.pages) / (before.seconds + after.seconds)
    listed = json.loads(subprocess.check_output([rankrun, "inspect", "snaps", "--json"], cwd=lab.directory))[
        -1
    ]
    return Cost(
        (during.seconds - during.pages / pace) * 1e3,
        listed.get("new_bytes", listed["bytes"]) / (1 << 30) * 100,
    )


@contextmanager
def slow_disk(lab: Lab, pids: list[int]) -> Iterator[None]:
    """Limits how fast these processes read and write the lab's disk, in a control group of version 1."""
    group, device = Path("/sys/fs/cgroup/blkio") / lab.directory.name, lab.directory.stat().st_dev
    if os.geteuid() != 0 or not group.parent.exists():
        raise Unavailable("a slow disk needs root, and the blkio controller")
    group.mkdir()
    try:
        for direction in ("read", "write"):
            limit = f"{os.major(device)}:{os.minor(device)} {SLOW_BYTES_PER_SECOND}"
            (group / f"blkio.throttle.{direction}_bps_device").write_text(limit)
        for pid in pids:
            (group / "cgroup.procs").write_text(str(pid))
        yield
    finally:
        for left in (group / "cgroup.procs").read_text().split():
            (group.parent / "cgroup.procs").write_text(left)
        group.rmdir()


def changing(lab: Lab) -> None:
    """The time that one rank with 1 GiB loses for its second snapshot"""
    lab.compile("changing")
    for what, stride, target in (("All of it changes", 1, 0.4), ("One page in 100 changes", 100, 0.15)):
        builds = {"rankrun": lab.rankrun, RELEASED: lab.released}
        costs = by_turns(
            lab.rounds, {name: partial(second_snapshot, lab, it, stride) for name, it in builds.items()}
        )
        ours, theirs = ([cost.lost_ms for cost in costs[name]] for name in builds)
        compare(what, "ms", ours, {RELEASED: theirs}, at_most=target)
    show("The bytes written then", max(cost.new_percent for cost in costs["rankrun"]), "%", at_most=3)


def slow_storage(lab: Lab) -> None:
    """The same, where all of it changes"""
    lab.compile("changing")
    disks = {name: partial(second_snapshot, lab, lab.rankrun, 1, name == "slow") for name in ("slow", "fast")}
    costs = by_turns(min(lab.rounds, 5), disks)
    slow, fast = ([cost.lost_ms for cost in costs[name]] for name in disks)
    compare("On a disk of 100 MB/s", "ms", slow, {"the fast disk": fast}, at_most=1.2)
