"""What file rollback costs: the job's time, the journal's size, and the time to go back."""

from __future__ import annotations

import json
import mmap
import os
import shutil
import signal
from functools import partial
from pathlib import Path
from statistics import median

from contest import by_turns, compare, race
from lab import OPEN_MPI_5, REPOSITORY, Command, Failed, Lab, Unavailable
from survival import await_line, checkpoint, savable, until_resumed

WRITTEN_MIB = 2048
SMALL_FILES = 20_000
REPLACED_FILE_MIB = 32
REPEATS = 20
CHANGES = 100_000

# The ways of replacer.c.
WAYS = {
    "pwrite": "`pwrite` of every tenth page",
    "seek": "`lseek` and `write` of 1,000 B, opened `r+`",
    "header": "A header of 64 KiB, in a file held open as `w`",
    "truncate": "Opening with `O_TRUNC`",
    "unlink": "`unlink`",
    "mapping": "Stores to a tenth of a shared mapping",
}


def clear(lab: Lab) -> None:
    """Gives the next run an empty `out`, and a disk that has finished with the last run."""
    for name in ("out", "snaps"):
        shutil.rmtree(lab.directory / name, ignore_errors=True)
    for name in ("change", "check"):
        (lab.directory / name).unlink(missing_ok=True)
    (lab.directory / "out").mkdir()
    os.sync()


def with_and_without(lab: Lab, what: str, job: Command, expected: bytes, at_most: float) -> None:
    def seconds(is_savable: bool) -> float:
        clear(lab)
        # A virtual machine hands free memory back to its host, and then pays for each page's first use.
        mmap.mmap(-1, (WRITTEN_MIB + 512) << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
        return lab.seconds(savable(lab, *job) if is_savable else [lab.rankrun, *job], expected)

    race(lab.rounds, what, "s", {"with": partial(seconds, True), "without": partial(seconds, False)}, at_most)


def programs(lab: Lab) -> None:
    """2 ranks of an MPI program, with `--checkpoint-dir`"""
    if not all(
        Path(path).exists() for path in ("/usr/bin/lmp", "/usr/bin/pw.x", "/usr/share/espresso/pseudo")
    ):
        raise Unavailable("run `apt-get install lammps quantum-espresso quantum-espresso-data`")
    ranks, inputs = ("-n", "2", "-x", "OMP_NUM_THREADS=1"), REPOSITORY / "tests/workloads"
    settings = ("pml=ob1", "btl=self,tcp", "btl_tcp_if_include=lo")
    over_tcp = [word for setting in settings for word in ("-x", f"OMPI_MCA_{setting}")]
    jobs: dict[str, tuple[Command, bytes]] = {
        "`churn.c` over TCP": ([*over_tcp, lab.build(OPEN_MPI_5, "churn"), "2000"], b"digest"),
        "LAMMPS": (["/usr/bin/lmp", "-log", "none", "-in", inputs / "melt.lmp"], b"Total wall time"),
        "Quantum ESPRESSO": (["/usr/bin/pw.x", "-in", inputs / "silicon.pwi"], b"JOB DONE"),
    }
    for what, (job, expected) in jobs.items():
        with_and_without(lab, what, [*ranks, *job], expected, at_most=1.03)


def writing(lab: Lab) -> None:
    """New files, with `--checkpoint-dir`"""
    writer: Command = ["-n", "1", lab.compile("writer")]
    for access in ("write-only", "read-write"):
        what = f"{WRITTEN_MIB / 1024:g} GiB in writes of 64 KiB, opened {access}"
        with_and_without(lab, what, [*writer, access, str(WRITTEN_MIB)], b"written", at_most=1.1)
    what = f"Creating {SMALL_FILES:,} small files"
    with_and_without(lab, what, [*writer, "small", str(SMALL_FILES)], b"written", at_most=2)


def change_after_a_snapshot(lab: Lab, replacer: Command) -> int:
    """Saves the job, lets it change its files, and ends it. Returns how many old bytes it replaced."""
    clear(lab)
    with lab.running(savable(lab, "-n", "1", *replacer)) as job:
        assert job.stdout is not None
        await_line(job, b"ready\n")
        checkpoint(lab)
        (lab.directory / "change").touch()
        replaced = job.stdout.readline()
        job.send_signal(signal.SIGINT)
        job.wait()
    if not replaced:
        raise Failed("it never finished its changes")
    return int(replaced)


def journal_size(lab: Lab) -> None:
    """The journal's size, after one file of 32 MiB is changed"""
    replacer = lab.compile("replacer")
    for way, what in WAYS.items():
        for repeats, row in ((1, what), (REPEATS, f"The same {REPEATS} times")):
            replaced = change_after_a_snapshot(lab, [replacer, way, str(REPLACED_FILE_MIB), str(repeats)])
            (snapshot,) = json.loads(lab.output([lab.rankrun, "inspect", "snaps", "--json"]))
            # A journal is small only if it also takes the file back.
            go_back(lab)
            kept = snapshot["journal_bytes"]
            compare(row, "KiB", [kept / 1024], {"replaced": [replaced / 1024]}, at_most=1.1)


def go_back(lab: Lab) -> float:
    """The time until the job runs again. The job then checks its files."""
    (lab.directory / "change").rename(lab.directory / "check")
    os.sync()
    return until_resumed(lab, [lab.rankrun, "restart", "snaps"])


def going_back(lab: Lab) -> None:
    """A restart after overwriting, renaming, removing and creating small files, in equal parts"""
    replacer = lab.compile("replacer")

    def milliseconds(changes: int) -> float:
        change_after_a_snapshot(lab, [replacer, "many", str(changes)])
        return go_back(lab) * 1e3

    counts = {"all": CHANGES, "a tenth": CHANGES // 10, "none": 0}
    samples = by_turns(min(lab.rounds, 3), {name: partial(milliseconds, it) for name, it in counts.items()})
    if len(samples) < len(counts):
        raise Unavailable(f"{', '.join(counts.keys() - samples.keys())} failed every time")
    compare(f"{CHANGES:,} changes", "ms", samples["all"], {"a tenth": samples["a tenth"]})
    # What every restart costs would flatter the ratio.
    whole, tenth = ([it - median(samples["none"]) for it in samples[name]] for name in ("all", "a tenth"))
    compare("The same, less a restart with no changes", "ms", whole, {"a tenth": tenth}, at_most=12)
