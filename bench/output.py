"""How fast output comes from other hosts, and whether its lines stay whole."""

from __future__ import annotations

import fcntl
import mmap
import os
import time
from functools import partial
from typing import NamedTuple

from contest import Row, by_turns, compare, note, verdict
from lab import MPICH_5, Command, Failed, Lab

HOSTS = 4
LINES = 320_000
LINE_BYTES = 200

# The ranks start together, once the benchmark has seen each arrive.
RANK = "exec 3<gate; echo; read _ <&3; exec cat lines.$(hostname)"


class Run(NamedTuple):
    megabytes_per_second: float
    torn_lines: int


def line_of(node: str) -> bytes:
    return node[-1].encode() * (LINE_BYTES - 1) + b"\n"


def forward(lab: Lab, command: Command, nodes: list[str], received: mmap.mmap) -> Run:
    """Times from the ranks' release to the last byte, so that logging in and out is no part of it."""
    with open(lab.directory / "gate", "r+b", buffering=0) as gate, lab.running(command) as job:
        assert job.stdout is not None
        fcntl.fcntl(job.stdout, fcntl.F_SETPIPE_SZ, 1 << 20)
        job.stdout.read(len(nodes))
        began, length = time.perf_counter(), 0
        gate.write(b"\n" * len(nodes))
        with memoryview(received) as room:
            while length < len(room) and (more := os.readv(job.stdout.fileno(), [room[length:]])):
                length += more
        took = time.perf_counter() - began
        length += len(job.stdout.read())
        lab.check(job)
    if length != len(received):
        raise Failed(f"{length} of {len(received)} bytes")
    whole = {line_of(node) for node in nodes}
    received.seek(0)
    return Run(length / took / 1e6, sum(line not in whole for line in iter(received.readline, b"")))


def rate(lab: Lab) -> None:
    """64 MB of 200-byte lines from each of 4 hosts at once"""
    os.mkfifo(lab.directory / "gate")
    with lab.cluster(HOSTS) as nodes, mmap.mmap(-1, HOSTS * LINES * LINE_BYTES) as received:
        for node in nodes:
            (lab.directory / f"lines.{node}").write_bytes(line_of(node) * LINES)
        hosts, job = ",".join(nodes), ("-n", str(HOSTS), "sh", "-c", RANK)
        commands: dict[str, Command] = {
            "rankrun": [lab.rankrun, "-H", hosts, *job],
            "Hydra": MPICH_5.mpiexec("-hosts", hosts, *job),
        }
        contenders = {name: partial(forward, lab, it, nodes, received) for name, it in commands.items()}
        runs = by_turns(lab.rounds, contenders)
    rates = {name: [run.megabytes_per_second for run in runs[name]] for name in runs}
    compare("Rate", "MB/s", rates["rankrun"], {"Hydra": rates["Hydra"]}, at_least=1)
    ours, theirs = (max(run.torn_lines for run in runs[name]) for name in ("rankrun", "Hydra"))
    note(Row(f"Torn lines of {HOSTS * LINES:,}", f"{ours:,}", f"Hydra, {theirs:,}", target=verdict(ours, 0)))
