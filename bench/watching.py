"""What looking after a job costs, and how soon it notices a hang or a lost node."""

from __future__ import annotations

import shutil
import time
from contextlib import ExitStack
from functools import partial
from statistics import median

from contest import by_turns, compare, race, show
from lab import OPEN_MPI_5, PEERS, REPOSITORY, TESTBED, Command, Failed, Lab, installed
from survival import await_line

TIMEOUT_SECONDS = 2
# Rank 7 waits in another program than the rest.
STANDSTILL = '[ "$RANK" = 7 ] && { echo started; mkfifo never; exec cat never; }; exec sleep 999'


def watched(lab: Lab) -> None:
    """2 ranks of `churn.c`"""
    job: Command = ["-n", "2", lab.build(OPEN_MPI_5, "churn"), "3000"]
    contenders = {
        "watched": partial(lab.seconds, [lab.rankrun, "--hang-timeout", "10", *job], b"digest"),
        "unwatched": partial(lab.seconds, [lab.rankrun, "--hang-timeout", "none", *job], b"digest"),
    }
    race(lab.rounds, "With `--hang-timeout 10`", "s", contenders, at_most=1.005)


def until_report(lab: Lab, job: Command) -> tuple[float, int]:
    """The seconds beyond the timeout, and the lines of the report."""
    options = ("--grace", "0", "--hang-timeout", str(TIMEOUT_SECONDS), "--events", "/dev/stdout")
    with lab.running([lab.rankrun, *options, *job], 180) as process:
        await_line(process, b"started\n")
        began = time.perf_counter()
        assert process.stdout is not None
        if not any(b'"event":"hung"' in line for line in iter(process.stdout.readline, b"")):
            raise Failed("it found no hang")
        took = time.perf_counter() - began
        process.wait()
    return took - TIMEOUT_SECONDS, len((lab.directory / "stderr").read_text().splitlines())


def hang(lab: Lab) -> None:
    """From a hang to its report"""
    program = lab.compile("../programs/hang", compiler=installed(OPEN_MPI_5.compiler))
    delays = [until_report(lab, ["-n", "3", program, "lock", "1"])[0] for _ in range(lab.rounds)]
    show("3 MPI ranks: beyond the timeout", median(delays), "s", at_most=3)
    _, lines = until_report(lab, ["-n", "4000", "sh", "-c", STANDSTILL])
    show("4,000 ranks: the report", lines, "lines", at_most=24)


def until_training_again(lab: Lab, launcher: Command) -> float:
    flags = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-endpoint=node1", "elastic.py"]
    where: Command = ["env", f"TESTBED_ROOT={lab.directory}", "TESTBED=bed", TESTBED, "on"]
    with ExitStack() as stack:
        first, _ = (
            stack.enter_context(lab.running([*where, node, "env", *launcher, *flags], 180))
            for node in ("node1", "node2")
        )
        await_line(first, b"world 2\n")
        lab.testbed("crash", "node2")
        began = time.perf_counter()
        await_line(first, b"world 1\n")
        took = time.perf_counter() - began
        (lab.directory / "enough").touch()
        first.wait()
    (lab.directory / "enough").unlink()
    lab.testbed("boot", "node2")
    return took


def lost_node(lab: Lab) -> None:
    """`elastic.py` on 2 nodes, of which one loses power"""
    python = installed(PEERS / "torch/bin/python")
    shutil.copy(REPOSITORY / "tests/workloads/elastic.py", lab.directory)
    launchers: dict[str, Command] = {
        "rankrun": [f"PYTHON_EXEC={python}", lab.rankrun, "torchrun"],
        "torchrun": ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", python.with_name("torchrun")],
    }
    with lab.cluster(2):
        contenders = {name: partial(until_training_again, lab, words) for name, words in launchers.items()}
        times = by_turns(min(lab.rounds, 3), contenders)
    compare("Until it trains again", "s", times.pop("rankrun"), times, at_most=0.5)
