"""Large jobs: real ones against a tenth of their size, and simulated ones."""

from __future__ import annotations

import json
import os
import subprocess
from pathlib import Path
from statistics import median
from typing import Any

from contest import by_turns, compare, race, show
from lab import Command, Lab, built
from manual import plot
from memory import called, idling, on_nodes, own_mebibytes
from startup import bare_ssh, timers

# A test bed's links are memory, and its hosts' logins wait for nothing but a CPU.
TEST_BED = ("--latency=2us", "--gigabits=100", "--ssh=0s", "--logins=64", "--ppn=1")


def job_mebibytes(lab: Lab, ranks: int, *options: str) -> float:
    """Asking the test bed for the processes of so many hosts would take longer than a job may."""
    with idling(lab, ranks, *options):
        links = Path("/proc").glob("[0-9]*/exe")
        pids = [int(link.parent.name) for link in links if is_same_file(link, lab.rankrun)]
        return own_mebibytes(pids)


def is_same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return False


def against_a_tenth(lab: Lab, what: str, ranks: int, *hosts: tuple[str, ...]) -> None:
    sizes = {"rankrun": (ranks, hosts[0]), "a tenth": (ranks // 10, hosts[1])}
    commands: dict[str, Command] = {
        name: [lab.rankrun, "-n", str(count), *options, "true"] for name, (count, options) in sizes.items()
    }
    race(min(lab.rounds, 5), f"{what}: time", "ms", timers(lab, commands), at_most=12)
    large, small = (job_mebibytes(lab, count, *options) for count, options in sizes.values())
    compare(f"{what}: rankrun's own memory", "MiB", [large], {"a tenth": [small]}, at_most=12)


def real(lab: Lab) -> None:
    """`true`"""
    against_a_tenth(lab, "4,000 ranks on one host", 4000, (), ())
    with lab.cluster(200):
        against_a_tenth(lab, "200 hosts", 200, ("-H", "node[1-200]"), ("-H", "node[1-20]"))


def simulate(simulator: Path, *options: str) -> Any:
    return json.loads(subprocess.check_output([simulator, *options]))


def fidelity(lab: Lab) -> None:
    """Real runs over their simulations"""
    simulator, cores = built("rankrun-sim"), len(os.sched_getaffinity(0))
    lines: dict[str, list[tuple[float, float]]] = {}
    with lab.cluster(200) as nodes:
        for count in (8, 32, 200):
            hosts = ("-H", f"node[1-{count}]")
            commands: dict[str, Command] = {
                "job": [lab.rankrun, *hosts, "true"],
                "ssh": bare_ssh(nodes[:count]),
            }
            times = by_turns(min(lab.rounds, 3), timers(lab, commands))
            login = f"--ssh-cost={round(1000 * median(times['ssh']) * cores / count)}us"
            bed = (*TEST_BED, login, f"--hosts={count}", f"--cores={cores}")
            pairs = {
                "`true`": (median(times["job"]), 1000 * simulate(simulator, *bed, "--fences=0")["ended"])
            }
            bench = lab.output(
                [lab.rankrun, "bench", "fence", *hosts, "--fence=auto", "--sizes=64,4K", "--json"]
            )
            for result in json.loads(bench)["results"]:
                ends = simulate(simulator, *bed, "--fences=6", f"--collect={result['bytes']}")["fences"]
                pair = result["p50_us"] / 1000, 1000 * (ends[-1] - ends[1]) / 4
                pairs[f"a fence of {result['bytes']:,} B"] = pair
            for what, (measured, simulated) in pairs.items():
                compare(f"{count} hosts: {what}", "ms", [measured], {"simulated": [simulated]})
                for kind, value in (("real", measured), ("simulated", simulated)):
                    lines.setdefault(f"{what.strip('`')}, {kind}", []).append((count, value))
    plot("simulator", "hosts", "milliseconds", lines)


def simulated(lab: Lab) -> None:
    """**Simulated**: 100,000 hosts and 1,000,000 ranks"""
    simulator = built("rankrun-sim")
    with lab.cluster(1) as nodes, idling(lab, 10, "-H", *nodes):
        idle_mebibytes = own_mebibytes(called(("rankrun",), on_nodes(lab)))

    def launch(what: str, *options: str, at_most: float | None = None) -> Any:
        outcome = simulate(simulator, *options)
        show(what, max(outcome["launched"], outcome["fences"][0]), "s", at_most)
        return outcome

    plain = launch("Launch and a fence that collects nothing", at_most=5)
    launch("The same, sending the binary to every host", f"--binary={lab.rankrun.stat().st_size}")
    odd = launch("The same, with host names that follow no pattern", "--odd-names")
    show("Until the job has ended, if its ranks then exit", plain["ended"], "s")
    crash = simulate(simulator, "--crashes=1", "--host-timeout=10s")
    show("From a crash until every host knows, with a timeout of 10 s", crash["fault_known_after"], "s", 11)
    for what, outcome in (("The largest daemon", plain), ("The same, with those names", odd)):
        show(what, idle_mebibytes + outcome["peak_heap_bytes"] / (1 << 20), "MiB", at_most=64)
    show("Frames that reach the root, for each host", plain["frames_at_root"] / 100_000, "")
