#!/usr/bin/env python3
"""Measures rankrun against other launchers, by turns, and prints medians, ratios and targets.

Needs the peers of tests/install-peers. Subjects with several hosts use tests/testbed, and so need root.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import collectives
import memory
import output
import startup
import survival
from lab import REPOSITORY, Lab, Unavailable

SUBJECTS = {
    "hello": startup.hello,
    "ranks": startup.many_ranks,
    "hosts": startup.many_hosts,
    "output": output.rate,
    "memory": memory.flood,
    "1gib": survival.one_gibibyte,
    "8gib": survival.eight_gibibytes,
    "slowdown": survival.slowdown,
    "pause": survival.pause,
    "recovery": survival.recovery,
    "mpi": collectives.against_mpi,
    "gloo": collectives.one_host,
    "gloo-tcp": collectives.two_hosts,
    "crowded": collectives.crowded,
    "contexts": collectives.contexts,
}


def build() -> Path:
    command = ["cargo", "build", "--release", "--bin", "rankrun", "--message-format=json-render-diagnostics"]
    lines = subprocess.check_output(command, cwd=REPOSITORY, text=True).splitlines()
    return next(Path(path) for line in lines if (path := json.loads(line).get("executable")))


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:10}{subject.__doc__}" for name, subject in SUBJECTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"subjects:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT", help="default: all")
    parser.add_argument("--rounds", type=int, default=11, help="turns for each contender (default: 11)")
    parser.add_argument("--binary", type=Path, help="measure this rankrun instead of building one")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.subjects if name not in SUBJECTS]:
        parser.error(f"no subject is called {unknown[0]}; there are {', '.join(SUBJECTS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    binary = arguments.binary or build()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that test beds are taken down.
    cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    print(f"{cores} CPUs, Linux {platform.release()}, load {load:.1f}; medians of {arguments.rounds}")
    complete = True
    for name in arguments.subjects or SUBJECTS:
        print(f"\n{name}: {SUBJECTS[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory(prefix="rankrun-bench.", dir="/tmp") as directory:
            try:
                SUBJECTS[name](Lab(binary, Path(directory), arguments.rounds))
            except Unavailable as lack:
                print(f"  not measured: {lack}")
                complete = False
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
