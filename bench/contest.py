"""Measuring contenders by turns, and printing how they compare."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import TypeVar

from lab import Failed, Unavailable

Sample = TypeVar("Sample")


def by_turns(rounds: int, contenders: Mapping[str, Callable[[], Sample]]) -> dict[str, list[Sample]]:
    """Each contender's samples. A first round warms the caches, and another contender starts each round.

    A run that fails is reported and left out.
    """
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    order = list(contenders)
    for round_number in range(rounds + 1):
        for name in order:
            try:
                sample = contenders[name]()
            except Failed as failure:
                print(f"  {name} failed with {failure}")
                continue
            if round_number > 0:
                samples[name].append(sample)
        order.append(order.pop(0))
    for name in contenders:
        if not samples[name]:
            raise Unavailable(f"{name} failed every time")
    return samples


def show(label: str, figure: str, remark: str = "") -> None:
    print(f"  {label:<46}{figure:>12}  {remark}".rstrip(), flush=True)


def show_median(label: str, samples: Sequence[float], unit: str) -> None:
    show(label, f"{median(samples):.1f} {unit}", f"({min(samples):.1f} to {max(samples):.1f})")


def show_ratio(
    label: str,
    ours: Sequence[float],
    theirs: Sequence[float],
    at_most: float | None = None,
    at_least: float | None = None,
) -> None:
    ratio = median(ours) / median(theirs)
    remark = ""
    if at_most is not None:
        remark = target(f"at most {at_most:.2f}", ratio <= at_most)
    if at_least is not None:
        remark = target(f"at least {at_least:.2f}", ratio >= at_least)
    show(label, f"{ratio:.2f}", remark)


def target(wanted: str, is_met: bool) -> str:
    return f"target {wanted}: {'met' if is_met else 'MISSED'}"
