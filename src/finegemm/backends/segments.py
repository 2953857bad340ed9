"""Where the groups lie, for back ends whose tensors are in the host's memory."""

import itertools
from typing import NamedTuple

from torch import Tensor

from finegemm.backends.interface import Groups
from finegemm.base.integers import round_up


class Segment(NamedTuple):
    """A group's part of the axis that the groups cut. It may be empty."""

    group: int
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size

    @property
    def place(self) -> int:
        """Its start among blocks of 128 that restart at each group, as base/groups.py lays them out."""
        return 128 * (self.start // 128 + self.group)


def _labelled(groups: Groups, labels: list[int]) -> list[Segment]:
    found, start = [], 0
    for label, runs in itertools.groupby(labels):
        size = min(len(list(runs)) * groups.alignment, groups.length - start)
        if 0 <= label < groups.number:
            found.append(Segment(label, start, size))
        start += size
    return found


def segments(groups: Groups, entries: Tensor) -> list[Segment]:
    """One for each group, in order; with labels, one for each stretch of a group's rows. Bad entries are clamped."""
    entries = entries.flatten()
    if groups.form == "labels":
        return _labelled(groups, entries[:: groups.alignment].tolist())
    clamped = [min(max(entry, 0), groups.length) for entry in entries.tolist()]
    if groups.form == "counts":
        return [Segment(group, 0, count) for group, count in enumerate(clamped)]
    rounded = [round_up(entry, groups.alignment) for entry in clamped]
    running = itertools.accumulate(rounded) if groups.form == "sizes" else itertools.accumulate(rounded, max)
    edges = itertools.pairwise([0, *(min(end, groups.length) for end in running)])
    return [Segment(group, start, end - start) for group, (start, end) in enumerate(edges)]


def ungrouped(groups: Groups, found: list[Segment]) -> list[tuple[int, int]]:
    """The start and end of each stretch of the axis that is in no segment."""
    edges = [0, *(edge for segment in found for edge in (segment.start, segment.end)), groups.length]
    return [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]
