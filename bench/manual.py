"""Writes tables and plots into docs/performance.md, each between the marks that bear its subject's name.

The README's figures and plot are taken from those tables. Run by itself, this script renews only those.
"""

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
README = REPOSITORY / "README.md"
HEADING = ("rankrun", "Peer", "Ratio", "Target")

# The README's bars: a subject, how its row begins, and the bar's label. Each row compares two times.
HEADLINES = (
    ("hello", "Open MPI 5", "A 2-rank MPI job, against Open MPI 5"),
    ("hello", "Open MPI 4", "The same, against Open MPI 4"),
    ("hello", "MPICH 5", "The same, against MPICH 5"),
    ("slurm", "16 hosts", "Starting on 16 hosts, against srun"),
    ("torchrun", "2 workers", "Starting PyTorch, against torchrun"),
    ("lost-node", "Until it", "Recovering from a dead node, against torchrun"),
    ("gloo", "16 MiB", "A 16 MiB allreduce on one host, against Gloo"),
)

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


def around(name: str, page: Path) -> tuple[str, str, str]:
    """A page's text before, between and after a subject's marks."""
    start = f"<!-- {name} -->\n"
    before, found, rest = page.read_text().partition(start)
    if not found:
        raise SystemExit(f"{page} has no mark {start.strip()}")
    between, end, after = rest.partition("<!-- end -->")
    return before + start, between, end + after


def replace(name: str, text: str, page: Path = PAGE) -> None:
    before, _, after = around(name, page)
    page.write_text(f"{before}{text}\n{after}")


def draw(name: str, script: str) -> None:
    picture = PAGE.with_name("plots") / f"{name}.svg"
    picture.parent.mkdir(exist_ok=True)
    picture.write_text(subprocess.check_output(installed(Path("/usr/bin/gnuplot")), input=script, text=True))


def recorded(subject: str, what: str) -> Row:
    """The first row of a subject's table that begins so, with the peer's figure but not its name."""
    for line in around(subject, PAGE)[1].splitlines()[2:]:
        if line.startswith(f"| {what}"):
            row = Row(*line.strip("| ").split(" | "))
            return row._replace(theirs=row.theirs.rpartition(", ")[2])
    raise LookupError(f"the table of {subject} has no row for {what}")


def write_headlines() -> None:
    bars = [(label, recorded(subject, what)) for subject, what, label in HEADLINES]
    start, recovery = recorded("hello", "Open MPI 4"), recorded("lost-node", "Until it")
    snapshot = recorded("lost-time", "All of it")
    text = (
        f"A 2-rank MPI job takes {start.ours} from start to exit, against {start.theirs} under Open MPI 4's "
        f"`mpirun`.\nA snapshot costs a rank with 1 GiB of memory {snapshot.ours}. Training continues "
        f"{recovery.ours} after a node dies, against {recovery.theirs} under `torchrun`."
    )
    replace("headlines", text, README)

    data = "".join(f'"{label}" {row.ratio} "{row.ours} / {row.theirs}"\n' for label, row in bars)
    width = max(1.0, *(float(row.ratio) for _, row in bars))
    script = f"""$bars <<END\n{data}END
        set terminal svg size 820,260 background 'white'; unset key; set border 1; set tics nomirror scale 0
        set xrange [0:{width * 1.6}]; set yrange [{len(bars) - 0.4}:-0.6]
        set xlabel "rankrun's time divided by the other's; left of the line, rankrun is faster"
        set arrow from 1, graph 0 to 1, graph 1 nohead dashtype 2 front
        plot $bars using 2:0:(0):2:($0-0.3):($0+0.3):($2 < 1 ? 0x2b7bba : 0x999999):ytic(1) \\
                with boxxyerror fill solid noborder linecolor rgb variable, \\
            $bars using ({width * 1.04}):0:3 with labels left
    """
    draw("headlines", script)


def write(subject: str, method: str, rows: Sequence[Row]) -> None:
    """Leaves out the columns that no row uses."""
    used = [column for column in range(len(Row._fields)) if any(row[column] for row in rows)]
    table = [(method, *HEADING), ("---",) * len(Row._fields), *rows]
    text = "\n".join(f"| {' | '.join(row[column] for column in used)} |" for row in table)
    for name, script in PLOTS.items():
        draw(name, script)
        text += f"\n\n![{name}](plots/{name}.svg)"
    replace(subject, text)
    replace("hardware", f"Measured on {hardware()}.")
    try:
        write_headlines()
    except LookupError as lack:  # The remaining subjects are still worth measuring.
        print(f"  the README keeps its old figures: {lack}")


if __name__ == "__main__":
    write_headlines()
