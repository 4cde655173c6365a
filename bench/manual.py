"""Writes tables and plots into docs/performance.md, each between the marks that bear its subject's name."""

from __future__ import annotations

import os
import platform
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from contest import Row
from lab import REPOSITORY, installed

PAGE = REPOSITORY / "docs/performance.md"
HEADING = ("rankrun", "Peer", "Ratio", "Target")

# Each line's points, by its title.
Lines = Mapping[str, Sequence[tuple[float, float]]]
# The gnuplot scripts of the present subject, by the names of their plots.
PLOTS: dict[str, str] = {}


def plot(name: str, x_label: str, y_label: str, lines: Lines) -> None:
    """Notes a plot with two logarithmic axes."""
    styles = ", ".join(f"'-' with linespoints linewidth 2 title '{title}'" for title in lines)
    data = "".join("".join(f"{x} {y}\n" for x, y in points) + "e\n" for points in lines.values())
    axes = f"set logscale xy; set grid; set key top left; set xlabel '{x_label}'; set ylabel '{y_label}'"
    PLOTS[name] = f"set terminal svg size 640,400 background 'white'; {axes}; plot {styles}\n{data}"


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gibibytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    cpus, kernel = len(os.sched_getaffinity(0)), platform.release().split("-")[0]
    return f"{cpus} CPUs ({model[1] if model else platform.machine()}), {gibibytes:.0f} GiB, Linux {kernel}"


def replace(name: str, text: str) -> None:
    start, end = f"<!-- {name} -->\n", "<!-- end -->"
    before, found, rest = PAGE.read_text().partition(start)
    if not found:
        raise SystemExit(f"{PAGE} has no mark {start.strip()}")
    PAGE.write_text(f"{before}{start}{text}\n{rest[rest.index(end) :]}")


def write(subject: str, method: str, rows: Sequence[Row]) -> None:
    """Leaves out the columns that no row uses."""
    used = [column for column in range(len(Row._fields)) if any(row[column] for row in rows)]
    table = [(method, *HEADING), ("---",) * len(Row._fields), *rows]
    text = "\n".join(f"| {' | '.join(row[column] for column in used)} |" for row in table)
    for name, script in PLOTS.items():
        picture = PAGE.with_name("plots") / f"{name}.svg"
        picture.parent.mkdir(exist_ok=True)
        picture.write_text(
            subprocess.check_output(installed(Path("/usr/bin/gnuplot")), input=script, text=True)
        )
        text += f"\n\n![{name}](plots/{picture.name})"
    replace(subject, text)
    replace("hardware", f"Measured on {hardware()}.")
