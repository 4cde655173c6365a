#!/usr/bin/env python3
"""Measures rankrun against other launchers, by turns, and prints medians, ratios and targets.

Needs the peers of tests/install-peers. Subjects with several hosts use tests/testbed, and so need root.
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

import building
import collectives
import fabric
import lost_time
import manual
import memory
import messaging
import output
import rollback
import scale
import startup
import steps
import survival
import watching
from contest import ROWS, TURNS
from lab import Failed, Lab, Unavailable, built

SUBJECTS = {
    "hello": startup.hello,
    "ranks": startup.many_ranks,
    "hosts": startup.many_hosts,
    "sent-copy": startup.sent_copy,
    "slurm": startup.under_slurm,
    "torchrun": startup.first_line,
    "sweep": steps.sweep,
    "long-sweep": steps.long_sweep,
    "fence": messaging.fence,
    "algorithms": messaging.algorithms,
    "pingpong": messaging.round_trips,
    "safe-point": messaging.safe_point,
    "output": output.rate,
    "flood": memory.flood,
    "idle": memory.idle,
    "scale": scale.real,
    "fidelity": scale.fidelity,
    "simulated": scale.simulated,
    "mpi": collectives.against_mpi,
    "gloo": collectives.one_host,
    "gloo-tcp": collectives.two_hosts,
    "crowded": collectives.crowded,
    "contexts": collectives.contexts,
    "1gib": survival.one_gibibyte,
    "10gib": survival.ten_gibibytes,
    "lost-time": lost_time.changing,
    "slow-disk": lost_time.slow_storage,
    "slowdown": survival.slowdown,
    "pause": survival.pause,
    "recovery": survival.recovery,
    "watched": watching.watched,
    "hang": watching.hang,
    "lost-node": watching.lost_node,
    "fabric": fabric.messages,
    "lammps": fabric.lammps,
    "programs": rollback.programs,
    "writing": rollback.writing,
    "journal": rollback.journal_size,
    "rollback": rollback.going_back,
    "build": building.first_command,
}


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:12}{subject.__doc__}" for name, subject in SUBJECTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"subjects:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT", help="default: all")
    parser.add_argument("--rounds", type=int, default=11, help="turns for each contender (default: 11)")
    parser.add_argument("--binary", type=Path, help="measure this rankrun instead of building one")
    parser.add_argument(
        "--write", action="store_true", help="put the tables and plots into docs/performance.md"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.subjects if name not in SUBJECTS]:
        parser.error(f"no subject is called {unknown[0]}; there are {', '.join(SUBJECTS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    binary = arguments.binary or built("rankrun")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that test beds are taken down.
    print(f"{manual.hardware()}, load {os.getloadavg()[0]:.1f}; medians of {arguments.rounds}")
    complete = True
    for name in arguments.subjects or SUBJECTS:
        print(f"\n{name}: {SUBJECTS[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory(prefix="rankrun-bench.", dir="/tmp") as directory:
            try:
                SUBJECTS[name](Lab(binary, Path(directory), arguments.rounds))
            except (Failed, Unavailable) as lack:
                print(f"  not measured: {lack}")
                complete = False
            else:
                if arguments.write:
                    turns = f"; {max(TURNS)} turn{'s' * (max(TURNS) > 1)}" if TURNS else ""
                    manual.write(name, f"{SUBJECTS[name].__doc__}{turns}", ROWS)
        ROWS.clear()
        TURNS.clear()
        manual.PLOTS.clear()
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
