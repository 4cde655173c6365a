"""Two MPI ranks that use the files of their working directory as real programs do, mostly the same files.

  prepare       makes the inputs
  run GATES     is the job; at every third step it prints "gate N", and waits until GATES/go-N exists
  meddle        does what another program might do meanwhile
  list          prints the name, mode and digest of each file

The ranks may be on two hosts of NFS: each closes a file before the other reads it, or keeps to its own bytes.
"""

import contextlib
import hashlib
import mmap
import os
import sqlite3
import sys
import time
from collections.abc import Iterator
from pathlib import Path

STEPS, PAGE = 21, 4096

# A habit does one step of one rank each time that it is resumed. The ranks take turns, rank 0 first.
Habit = Iterator[None]


def append(name: str, line: str) -> None:
    with open(name, "a") as file:
        file.write(line + "\n")


def trajectory_of_its_own(rank: int) -> Habit:
    with open(f"trajectory-{rank}", "wb", 0) as file:
        for step in range(STEPS):
            file.write(b"frame %d\n" % step)
            yield


def records_of_both_in_one_open_file(rank: int) -> Habit:
    file = os.open("records", os.O_WRONLY | os.O_CREAT, 0o644)
    for step in range(STEPS):
        os.pwrite(file, bytes([65 + step + rank]) * PAGE, (2 * step + rank) * PAGE)
        yield
    os.close(file)


def counter_that_is_rewritten(rank: int) -> Habit:
    while True:
        Path("counter").write_text(str(int(Path("counter").read_text()) * 3 + rank))
        yield


def table_that_is_closed_between_rows(rank: int) -> Habit:
    for step in range(STEPS):
        append("table", f"{step},{rank}")
        yield


def cells_changed_in_place(rank: int) -> Habit:
    file, place = os.open("cells", os.O_RDWR), rank * PAGE + 7
    while True:
        os.pwrite(file, bytes([os.pread(file, 1, place)[0] + 1]), place)
        yield


def cells_changed_through_a_mapping(rank: int) -> Habit:
    with open("mapped", "r+b") as file, mmap.mmap(file.fileno(), 0) as cells:
        for _ in range(STEPS):
            cells[rank * PAGE + 7] += 1
            yield


def models_that_the_other_rank_prunes(rank: int) -> Habit:
    for step in range(STEPS):
        if rank == 0:
            Path(f"model-{step}").write_text(f"weights {step}")
        elif step >= 2:
            os.remove(f"model-{step - 2}")
        yield


def drafts_that_the_other_rank_publishes(rank: int) -> Habit:
    """A draft is open during each snapshot."""
    for step in range(0, STEPS, 2):
        if rank == 0:
            with open("draft", "wb", 0) as draft:
                draft.write(b"begun in %d\n" % step)
                yield
                draft.write(b"complete\n")
        else:
            yield
            append("publications", Path("draft").read_text())
            os.replace("draft", "published")
        yield


def directory_for_each_step(rank: int) -> Habit:
    for step in range(STEPS):
        if rank == 0:
            os.mkdir(f"step-{step}")
        with open(f"step-{step}/field-{rank}", "x") as field:
            field.write(str(step))
        yield


def log_that_is_rotated(rank: int) -> Habit:
    for step in range(STEPS):
        append("rotated.0", f"{step} {rank}")
        if step % 4 == 2 * rank:
            for age in reversed(range(3)):
                with contextlib.suppress(FileNotFoundError):
                    os.replace(f"rotated.{age}", f"rotated.{age + 1}")
        yield


def inputs_that_are_removed_when_done(rank: int) -> Habit:
    total = 0
    for _ in range(STEPS):
        first = min(Path("inputs").iterdir())
        total += int(first.read_text())
        first.unlink()
        yield
    Path(f"total-{rank}").write_text(str(total))


def database_that_both_have_open(rank: int) -> Habit:
    with contextlib.closing(sqlite3.connect("results.db")) as database:
        for step in range(STEPS):
            with database:
                database.execute("insert into rows values (?)", [f"{step} {rank}" * 300])
            yield


def database_that_only_others_change(rank: int) -> Habit:
    database = sqlite3.connect("catalog.db")
    database.execute("select count(*) from rows").fetchall()
    while True:
        yield


def log_that_others_append_to(rank: int) -> Habit:
    """The job's lines come where no rollback changes their order with the others'."""
    with open("common.log", "ab", 0) as log:
        for step in range(STEPS):
            if rank == 0 and step % 6 == 1:
                os.close(os.open("common.log", os.O_RDONLY))  # NFS appends at the size that it last saw.
                log.write(b"the job at %d\n" % step)
                os.fsync(log.fileno())
            yield


HABITS = [
    trajectory_of_its_own,
    records_of_both_in_one_open_file,
    counter_that_is_rewritten,
    table_that_is_closed_between_rows,
    cells_changed_in_place,
    cells_changed_through_a_mapping,
    models_that_the_other_rank_prunes,
    drafts_that_the_other_rank_publishes,
    directory_for_each_step,
    log_that_is_rotated,
    inputs_that_are_removed_when_done,
    database_that_both_have_open,
    database_that_only_others_change,
    log_that_others_append_to,
]


def run(gates: str) -> None:
    from mpi4py import MPI

    def meet() -> None:
        """Without spinning, since a guest has one CPU."""
        barrier = MPI.COMM_WORLD.Ibarrier()
        while not barrier.Test():
            time.sleep(0.02)

    rank = MPI.COMM_WORLD.rank
    habits = [habit(rank) for habit in HABITS]
    for step in range(STEPS + 1):
        if rank == 0 and step % 3 == 0 and 0 < step < STEPS:
            print(f"gate {step // 3}", flush=True)
            while not Path(gates, f"go-{step // 3}").exists():
                time.sleep(0.2)
        for turn in range(2):
            if turn == rank:
                os.listdir()  # NFS forgets the names that the other host has changed.
                for habit in habits:
                    next(habit, None)
            meet()


def prepare() -> None:
    Path("counter").write_text("1")
    for name in "cells", "mapped":
        Path(name).write_bytes(bytes(2 * PAGE))
    os.mkdir("inputs")
    for number in range(2 * STEPS):
        Path(f"inputs/{number:02}").write_text(str(number**2))
    for name in "results.db", "catalog.db":
        with contextlib.closing(sqlite3.connect(name)) as database:
            database.execute("create table rows (text)")


def meddle() -> None:
    append("common.log", "another program")
    append("notes", "the user")
    with contextlib.closing(sqlite3.connect("catalog.db")) as database, database:
        database.executemany("insert into rows values (?)", [["entry" * 40]] * 100)


def list_files() -> None:
    for path in Path().rglob("*"):
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:12] if path.is_file() else "directory"
        print(path, f"{path.stat().st_mode:o}", digest)


if sys.argv[1] == "run":
    run(sys.argv[2])
else:
    {"prepare": prepare, "meddle": meddle, "list": list_files}[sys.argv[1]]()
