"""How much memory rankrun's own processes take while their reader cannot keep up."""

from __future__ import annotations

import re
import signal
import time
from pathlib import Path

from contest import show, target
from lab import Lab, Unavailable

SECONDS = 5
BYTES_PER_SECOND = 1_000_000
LIMIT_MIB = 32


def peaks(lab: Lab, launcher: int) -> dict[str, float]:
    """The highest resident size, in MiB, that any process of each role has had."""
    highest: dict[str, float] = {}
    for host, pid, *_ in map(str.split, lab.testbed("ps").splitlines()):
        try:
            status = dict(re.findall(r"(\w+):\s*(\S+)", Path(f"/proc/{pid}/status").read_text()))
        except FileNotFoundError:
            continue
        daemon = "daemon beside the launcher" if host == "head" else "daemons of other hosts"
        roles = {"rankrun": "launcher" if int(pid) == launcher else daemon, "rank-keeper": "keepers"}
        if role := roles.get(status["Name"]):
            highest[role] = max(highest.get(role, 0), int(status["VmHWM"]) / 1024)
    return highest


def flood(lab: Lab) -> None:
    """peak resident size while 16 ranks on 4 hosts run yes into a reader of 1 MB/s"""
    with lab.cluster(4) as nodes, lab.running([lab.rankrun, "-H", ",".join(nodes), "-n", "16", "yes"]) as job:
        assert job.stdout is not None
        for _ in range(SECONDS * 10):
            if not job.stdout.read(BYTES_PER_SECOND // 10):
                raise Unavailable(f"rankrun ended with status {job.wait()}")
            time.sleep(0.1)
        highest = peaks(lab, job.pid)
        job.send_signal(signal.SIGINT)
        job.wait()
    for role, mib in highest.items():
        show(role, f"{mib:.1f} MiB", target(f"under {LIMIT_MIB}", mib < LIMIT_MIB))
