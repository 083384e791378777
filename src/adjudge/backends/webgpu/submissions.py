"""Cutting a batch's dispatches into submissions that are too short for a driver's watchdog."""

from collections.abc import Iterable
from typing import NamedTuple

# The first workgroup across, and steps with their grids. These are plain tuples, which the worker can unpickle.
Submission = tuple[int, list[tuple[int, int, int]]]


class Dispatch(NamedTuple):
    step: int
    across: int
    down: int
    flops: int = 0  # at most, for each workgroup across. Only a kernel that reads `first_group` has any


def cut(dispatches: Iterable[Dispatch], most_flops: int) -> list[Submission]:
    """Fill each submission in turn. A dispatch that is too long for any is cut too, and its later parts go alone."""
    submissions: list[Submission] = []
    room = -1
    for step, across, down, flops in dispatches:
        part = max(1, most_flops // flops) if flops else across
        for first in range(0, across, part):
            count = min(part, across - first)
            if first or count * flops > room:
                submissions.append((first, []))
                room = most_flops
            submissions[-1][1].append((step, count, down))
            room = -1 if first else room - count * flops
    return submissions
