"""The time of an allreduce: from PyTorch against gloo, and from Rust against each MPI."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from statistics import median

from contest import by_turns, compare, show
from lab import MPICH_4, MPICH_5, OPEN_MPI_4, OPEN_MPI_5, PEERS, REPOSITORY, Command, Lab, installed

SIZES = {"8 B": 8, "4 KiB": 4 << 10, "256 KiB": 256 << 10, "16 MiB": 16 << 20}
# By size.
FASTER_THAN_GLOO_ON_ONE_HOST = (20, 20, 8, 3)
FASTER_THAN_GLOO_ON_TWO_HOSTS = (5, 5, 3, 2)
FASTER_THAN_GLOO_WHEN_CROWDED = (1, 1, 1, 1)
SHARE_OF_THE_BEST_MPI = (1.0, 1.0, 0.8, 0.8)

# Microseconds, by what was timed.
Times = dict[str, float]


def workload_times(lab: Lab, command: Command) -> Times:
    medians = dict(line.split() for line in lab.output(command).splitlines() if line[:1].isdigit())
    return {name: float(medians[str(size)]) for name, size in SIZES.items()}


def own_times(lab: Lab, *options: str) -> Times:
    """`rankrun bench` follows the method of allreduce.c."""
    report = json.loads(lab.output([lab.rankrun, "bench", "allreduce", "--json", *options]))
    medians = {size["bytes"]: size["p50_us"] for size in report["sizes"]}
    contexts = {name: report[name]["p50_us"] for name in ("make_context", "duplicate_context")}
    return {name: medians[size] for name, size in SIZES.items()} | contexts


def compete(lab: Lab, contenders: Mapping[str, Callable[[], Times]]) -> dict[str, dict[str, list[float]]]:
    """The samples, by what was timed and then by contender."""
    samples: dict[str, dict[str, list[float]]] = {}
    for name, runs in by_turns(lab.rounds, contenders).items():
        for what in runs[0]:
            samples.setdefault(what, {})[name] = [run[what] for run in runs]
    return samples


def install_package(lab: Lab) -> Path:
    """Builds the Python package with optimisation, into a directory that all hosts share."""
    tools, target = installed(PEERS / "tools/bin"), lab.directory / "python"
    variables = {"PATH": f"{tools}:{os.environ['PATH']}", "RANKRUN_BINARY": str(lab.rankrun)}
    offline = ["--quiet", "--disable-pip-version-check", "--no-index", "--no-build-isolation"]
    command: Command = [tools / "pip", "install", *offline, "--target", target, REPOSITORY]
    subprocess.run(command, env=os.environ | variables, check=True)
    return target


def against_gloo(lab: Lab, package: Path, targets: tuple[float, ...], *placement: str) -> None:
    script = shutil.copy(REPOSITORY / "tests/workloads/allreduce.py", lab.directory)
    job: Command = [
        lab.rankrun,
        *placement,
        "-x",
        f"PYTHONPATH={package}",
        installed(PEERS / "torch/bin/python"),
    ]
    backends = {
        name: partial(workload_times, lab, [*job, script, "--backend", name]) for name in ("rankrun", "gloo")
    }
    samples = compete(lab, backends)
    for size, times_faster in zip(SIZES, targets):
        compare(size, "µs", samples[size].pop("rankrun"), samples[size], at_most=1 / times_faster)


def one_host(lab: Lab) -> None:
    """`allreduce.py` on 2 ranks of one host"""
    against_gloo(lab, install_package(lab), FASTER_THAN_GLOO_ON_ONE_HOST, "-n", "2")


def two_hosts(lab: Lab) -> None:
    """`allreduce.py` on 2 hosts"""
    package = install_package(lab)
    with lab.cluster(2) as nodes:
        against_gloo(lab, package, FASTER_THAN_GLOO_ON_TWO_HOSTS, "-H", ",".join(nodes))


def crowded(lab: Lab) -> None:
    """`allreduce.py` on 8 ranks that have 2 cores"""
    package, cores = install_package(lab), os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        against_gloo(lab, package, FASTER_THAN_GLOO_WHEN_CROWDED, "-n", "8")
    finally:
        os.sched_setaffinity(0, cores)


def against_mpi(lab: Lab) -> None:
    """From Rust on 2 ranks, against `allreduce.c` with the best of four MPIs"""
    contenders: dict[str, Callable[[], Times]] = {"rankrun": partial(own_times, lab)}
    for number, mpi in enumerate((OPEN_MPI_4, OPEN_MPI_5, MPICH_4, MPICH_5)):
        program = lab.build(mpi, "allreduce").rename(lab.directory / f"allreduce{number}")
        contenders[mpi.name] = partial(workload_times, lab, mpi.mpiexec("-n", "2", program))
    samples = compete(lab, contenders)
    for size, at_most in zip(SIZES, SHARE_OF_THE_BEST_MPI):
        compare(size, "µs", samples[size].pop("rankrun"), samples[size], at_most)


# The store is there beforehand for both backends, and so is no part of the time.
MAKE_GROUPS = """
import statistics, sys, time
import torch.distributed as dist

dist.init_process_group(sys.argv[1])
times = []
for _ in range(11):
    dist.barrier()
    began = time.perf_counter()
    dist.barrier(group := dist.new_group())
    times.append(time.perf_counter() - began)
    dist.destroy_process_group(group)
if dist.get_rank() == 0:
    print(1e6 * statistics.median(times))
dist.destroy_process_group()
"""


def contexts(lab: Lab) -> None:
    """Making a context"""
    python = ("-x", f"PYTHONPATH={install_package(lab)}", installed(PEERS / "torch/bin/python"))

    def group_time(ranks: str, backend: str) -> Times:
        return {"group": float(lab.output([lab.rankrun, "-n", ranks, *python, "-c", MAKE_GROUPS, backend]))}

    for ranks in ("2", "8"):
        backends = {name: partial(group_time, ranks, name) for name in ("rankrun", "gloo")}
        samples = compete(lab, {"Rust": partial(own_times, lab, "-n", ranks), **backends})
        show(f"{ranks} ranks: `Context::from_env`", median(samples["make_context"]["Rust"]), "µs")
        show(f"{ranks} ranks: `duplicate`", median(samples["duplicate_context"]["Rust"]), "µs")
        compare(
            f"{ranks} ranks: `new_group` and a barrier",
            "µs",
            samples["group"].pop("rankrun"),
            samples["group"],
        )
