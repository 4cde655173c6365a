"""What the libfabric layer costs, against the same provider without it."""

from __future__ import annotations

import re
import shutil
from functools import partial
from pathlib import Path
from statistics import median

from contest import by_turns, compare, race, show
from lab import MPICH_5, OPEN_MPI_5, REPOSITORY, Command, Lab, Unavailable

# What has each MPI use libfabric's tcp by itself.
DIRECTLY = [
    "FI_PROVIDER=tcp",
    "FI_TCP_IFACE=eth0",
    "MPIR_CVAR_CH4_NETMOD=ofi",
    "OMPI_MCA_pml=cm",
    "OMPI_MCA_mtl=ofi",
    "OMPI_MCA_opal_common_ofi_provider_include=tcp",
]


def launchers(lab: Lab, nodes: list[str]) -> dict[str, Command]:
    """Both jobs can be saved, so that they differ in the layer alone. Each rank gets a core to itself."""
    job: Command = [lab.rankrun, "-H", ",".join(nodes), "--checkpoint-dir", "snaps"]
    bound = ["sh", "-c", 'exec taskset -c "$RANK" "$@"', "bound"]
    return {
        "layer": [*job, "--fabric", "tcp", "-x", "MPIR_CVAR_CH4_NETMOD=ofi", *bound],
        "without": [*job, *(word for it in DIRECTLY for word in ("-x", it)), *bound],
    }


def figure(lab: Lab, pattern: str, command: Command) -> float:
    shutil.rmtree(lab.directory / "snaps", ignore_errors=True)
    return float(re.findall(pattern, lab.output(command))[-1])


def messages(lab: Lab) -> None:
    """Messages between two hosts over libfabric's `tcp`, with the layer and without"""
    for mpi in (OPEN_MPI_5, MPICH_5):
        program = lab.build(mpi, "wire")
        with lab.cluster(2) as nodes:
            latency, bandwidth = (
                {
                    name: partial(figure, lab, r"\S+", [*it, program, what])
                    for name, it in launchers(lab, nodes).items()
                }
                for what in ("latency", "bandwidth")
            )
            times = by_turns(lab.rounds, latency)
            ours = times.pop("layer")
            compare(f"{mpi.name}: 8 B, one way", "µs", ours, times, at_most=1.05)
            show(
                f"{mpi.name}: more for each message",
                (median(ours) - median(times["without"])) * 1000,
                "ns",
                150,
            )
            race(lab.rounds, f"{mpi.name}: time for 1 MiB of a stream", "µs", bandwidth, at_most=1.02)


def lammps(lab: Lab) -> None:
    """LAMMPS's loop on two hosts, over Open MPI 4 and libfabric's `tcp`, with the layer and without"""
    if not Path("/usr/bin/lmp").exists():
        raise Unavailable("run `apt-get install lammps`")
    script = lab.install(REPOSITORY / "tests/workloads/melt.lmp")
    program: Command = ["/usr/bin/lmp", "-log", "none", "-in", script]
    (lab.directory / "out").mkdir()
    with lab.cluster(2) as nodes:
        runs = {
            name: partial(figure, lab, r"Loop time of (\S+)", [*it, *program])
            for name, it in launchers(lab, nodes).items()
        }
        race(lab.rounds, "LAMMPS", "s", runs, at_most=1.02)
