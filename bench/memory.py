"""How much memory and CPU rankrun's own processes take."""

from __future__ import annotations

import re
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from contest import show
from lab import Command, Failed, Lab, Unavailable

FLOOD_SECONDS = 5
BYTES_PER_SECOND = 1_000_000
IDLE_SECONDS = 10
IDLING = ("sh", "-c", "echo; exec sleep 999")


def mebibytes(pids: list[int], field: str) -> float:
    found = (re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()) for pid in pids)
    return sum(int(match[1]) for match in found if match) / 1024


def own_mebibytes(pids: list[int]) -> float:
    """Leaves out the clean pages of the binary and of libc, which a host holds once for all processes."""
    return mebibytes(pids, "RssAnon") + mebibytes(pids, "RssShmem")


def family(pid: int) -> list[int]:
    lists = [path.read_text().split() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    return [pid, *(below for children in lists for child in children for below in family(int(child)))]


def called(names: tuple[str, ...], pids: list[int]) -> list[int]:
    return [pid for pid in pids if Path(f"/proc/{pid}/comm").read_text().strip() in names]


def on_nodes(lab: Lab) -> list[int]:
    return [int(pid) for host, pid, *_ in map(str.split, lab.testbed("ps").splitlines()) if host != "head"]


@contextmanager
def idling(lab: Lab, ranks: int, *options: str) -> Iterator[int]:
    """Yields the launcher's pid while all ranks sleep."""
    command: Command = [lab.rankrun, "-n", str(ranks), *options, *IDLING]
    with lab.running(command) as job:
        assert job.stdout is not None
        if len(job.stdout.read(ranks)) < ranks:
            raise Failed(f"status {job.wait()}")
        yield job.pid
        job.send_signal(signal.SIGINT)
        job.wait()


def flood(lab: Lab) -> None:
    """Peak size while 16 ranks on 4 hosts run `yes` into a reader of 1 MB/s"""
    with lab.cluster(4) as nodes, lab.running([lab.rankrun, "-H", ",".join(nodes), "-n", "16", "yes"]) as job:
        assert job.stdout is not None
        for _ in range(FLOOD_SECONDS * 10):
            if not job.stdout.read(BYTES_PER_SECOND // 10):
                raise Unavailable(f"rankrun ended with status {job.wait()}")
            time.sleep(0.1)
        daemons = called(("rankrun",), family(job.pid)[1:] + on_nodes(lab))
        show("The launcher", mebibytes([job.pid], "VmHWM"), "MiB", at_most=32)
        show("The largest daemon", max(mebibytes([pid], "VmHWM") for pid in daemons), "MiB", at_most=32)
        job.send_signal(signal.SIGINT)
        job.wait()


def idle(lab: Lab) -> None:
    """A host with 8 idle ranks, for 10 s"""

    def cpu_seconds(pids: list[int]) -> float:
        return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9

    with lab.cluster(1) as nodes, idling(lab, 8, "-H", *nodes):
        daemon, keeper = (called((name,), on_nodes(lab)) for name in ("rankrun", "rank-keeper"))
        before = cpu_seconds(daemon + keeper)
        time.sleep(IDLE_SECONDS)
        share = (cpu_seconds(daemon + keeper) - before) / IDLE_SECONDS
        show("The daemon's own memory", own_mebibytes(daemon), "MiB", at_most=8)
        show("The keeper's own", own_mebibytes(keeper), "MiB")
        show("The daemon's resident size, with shared pages of files", mebibytes(daemon, "VmRSS"), "MiB")
        show("The CPU time of both", 100 * share, "% of a core", at_most=0.1)
