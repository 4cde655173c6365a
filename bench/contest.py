"""Measuring contenders by turns, and noting how they compare."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import NamedTuple, TypeVar

from lab import Failed, Unavailable

Sample = TypeVar("Sample")


class Row(NamedTuple):
    what: str
    ours: str
    theirs: str = ""
    ratio: str = ""
    target: str = ""


# What the present subject has found, and in how many turns.
ROWS: list[Row] = []
TURNS: list[int] = []


def by_turns(rounds: int, contenders: Mapping[str, Callable[[], Sample]]) -> dict[str, list[Sample]]:
    """Each contender's samples. A first round warms the caches, and another contender starts each round.

    A run that fails is reported and left out. So is a peer that always fails, but not the first contender.
    """
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    order = list(contenders)
    TURNS.append(rounds)
    for round_number in range(rounds + 1):
        for name in list(order):
            try:
                sample = contenders[name]()
            except Failed as failure:
                print(f"  {name} failed with {failure}", flush=True)
                if round_number > 0 and not samples[name]:
                    order.remove(name)
                continue
            if round_number > 0:
                samples[name].append(sample)
        order = order[1:] + order[:1]
    working = {name: runs for name, runs in samples.items() if runs}
    if next(iter(contenders)) not in working or len(working) < min(2, len(contenders)):
        raise Unavailable(f"{', '.join(samples.keys() - working.keys())} failed every time")
    return working


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def verdict(value: float, at_most: float | None, at_least: float | None = None) -> str:
    if at_most is not None:
        return f"≤ {at_most:,.4g}" + ("" if value <= at_most else ", **missed**")
    if at_least is not None:
        return f"≥ {number(at_least)}" + ("" if value >= at_least else ", **missed**")
    return ""


def note(row: Row) -> None:
    ROWS.append(row)
    print(
        f"  {row.what:<44}{row.ours:>12}  {row.theirs:<28}{row.ratio:>7}  {row.target}".rstrip(), flush=True
    )


def show(what: str, value: float, unit: str, at_most: float | None = None) -> None:
    """A figure that has no peer."""
    note(Row(what, f"{number(value)} {unit}".strip(), target=verdict(value, at_most)))


def compare(
    what: str,
    unit: str,
    ours: Sequence[float],
    peers: Mapping[str, Sequence[float]],
    at_most: float | None = None,
    at_least: float | None = None,
) -> None:
    """Our median over that of the peer with the lowest."""
    peer = min(peers, key=lambda name: median(peers[name]))
    mine, theirs = median(ours), median(peers[peer])
    figures = f"{number(mine)} {unit}", f"{peer}, {number(theirs)} {unit}", f"{mine / theirs:.3g}"
    note(Row(what, *figures, verdict(mine / theirs, at_most, at_least)))


def race(
    rounds: int,
    what: str,
    unit: str,
    contenders: Mapping[str, Callable[[], float]],
    at_most: float | None = None,
) -> None:
    """Compares the first contender with the best of the others."""
    samples = by_turns(rounds, contenders)
    compare(what, unit, samples.pop(next(iter(contenders))), samples, at_most)
