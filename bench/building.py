"""What it costs to build rankrun."""

from __future__ import annotations

import os
import resource
import subprocess

from contest import show
from lab import REPOSITORY, Lab


def first_command(lab: Lab) -> None:
    """The README's first command, with the crates downloaded and nothing built"""

    def cpu_minutes() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return (usage.ru_utime + usage.ru_stime) / 60

    target = lab.directory / "target"
    variables = {name: value for name, value in os.environ.items() if not name.endswith("_WRAPPER")}
    before = cpu_minutes()
    subprocess.run(
        ["cargo", "run", "--quiet", "--release", "--", "-n", "4", "true"],
        cwd=REPOSITORY,
        env={**variables, "CARGO_TARGET_DIR": str(target)},
        check=True,
    )
    show("CPU time", cpu_minutes() - before, "minutes", at_most=5)
    show("The binary", (target / "release/rankrun").stat().st_size / (1 << 20), "MiB")
