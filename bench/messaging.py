"""Round trips and fences between hosts, and what a safe point costs."""

from __future__ import annotations

import json
import platform
import subprocess
from functools import partial
from pathlib import Path

from contest import by_turns, compare, race, show
from lab import OPEN_MPI_4, OPEN_MPI_5, REPOSITORY, Command, Lab, built, installed
from manual import plot


def last_number(lab: Lab, command: Command) -> float:
    return float(lab.output(command).split()[-1])


def fence(lab: Lab) -> None:
    """12 rounds of `fence.c` on 16 hosts, against the fastest of Open MPI 4 and 5 and srun that works"""
    pmix = installed(Path(f"/usr/lib/{platform.machine()}-linux-gnu/pmix2"))
    program = lab.compile("fence", f"-I{pmix}/include", f"-L{pmix}/lib", "-lpmix")
    with lab.cluster(16, "--slurm") as nodes:
        hosts = ("-H", ",".join(nodes))
        launchers: dict[str, Command] = {
            "rankrun": [lab.rankrun, *hosts],
            **{mpi.name: mpi.mpiexec(*hosts) for mpi in (OPEN_MPI_4, OPEN_MPI_5)},
            "srun": ["srun", "--nodes=16", "--mpi=pmix"],
        }
        for what, size in (("64 B", 64), ("32 KiB", 32 << 10)):
            runs = {
                name: partial(last_number, lab, [*it, program, str(size), "12"])
                for name, it in launchers.items()
            }
            race(min(lab.rounds, 5), what, "µs", runs, at_most=0.5)


def algorithms(lab: Lab) -> None:
    """`rankrun bench fence`: `auto` against the best algorithm, in one run"""
    sizes = ("--sizes", "64,1K,8K,32K,128K,1M")
    with lab.cluster(16) as nodes:
        for count in (4, 16):
            report = json.loads(
                lab.output([lab.rankrun, "bench", "fence", "-H", ",".join(nodes[:count]), *sizes, "--json"])
            )
            lines: dict[str, list[tuple[float, float]]] = {}
            for result in report["results"]:
                lines.setdefault(result["by"], []).append((result["bytes"], result["p50_us"]))
            for index, (size, auto) in list(enumerate(lines["auto"]))[::2] + [(-1, lines["auto"][-1])]:
                others = {name: [points[index][1]] for name, points in lines.items() if name != "auto"}
                compare(f"{count} hosts, {size:,} B", "µs", [auto], others)
    plot("fences", "bytes from each of 16 hosts", "microseconds", lines)


def round_trips(lab: Lab) -> None:
    """A round trip of 8 B between two hosts"""
    bare, program = lab.compile("pingpong"), lab.install(built("costs"))
    with lab.cluster(2) as nodes:
        hosts = ("-H", ",".join(nodes))

        def daemons(route: str) -> float:
            report = json.loads(lab.output([lab.rankrun, "bench", "pingpong", *hosts, "--sizes=8", "--json"]))
            return float(next(it["p50_us"] for it in report["results"] if it["by"] == route))

        contenders = {
            "Daemons, directly": partial(daemons, "direct"),
            "Daemons, through a third": partial(daemons, "tree"),
            "Ranks, by the library's messages": partial(
                last_number, lab, [lab.rankrun, *hosts, program, "round-trip"]
            ),
            "bare TCP": partial(last_number, lab, [lab.rankrun, *hosts, bare]),
        }
        times = by_turns(lab.rounds, contenders)
    tcp = {"bare TCP": times.pop("bare TCP")}
    for (what, ours), at_most in zip(times.items(), (1.5, None, 3)):
        compare(what, "µs", ours, tcp, at_most)


def safe_point(lab: Lab) -> None:
    """A safe point with no snapshot wanted"""
    prefix = lab.directory / "prefix"
    subprocess.run(
        ["make", "--silent", "-C", REPOSITORY / "bindings/c", "all", "install", f"PREFIX={prefix}"],
        check=True,
    )
    flags = (f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lrankrun")
    programs: dict[str, Command] = {
        "Rust": [lab.install(built("costs")), "safe-point"],
        "C": [lab.compile("safe_point", *flags)],
    }
    job: Command = [lab.rankrun, "--checkpoint-dir", "snaps", "--checkpoint-mode", "app"]
    times = by_turns(
        lab.rounds, {name: partial(last_number, lab, [*job, *it]) for name, it in programs.items()}
    )
    for language, samples in times.items():
        show(f"From {language}", sorted(samples)[len(samples) // 2], "ns", at_most=20)
