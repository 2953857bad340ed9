"""Where the groups lie, as Groups in interface.py says. Each program finds that for itself.

A slot is a tile's number down the result. `groups` is the entries' address and stride, the number of groups, and the
axis' length. ROOM is a power of two that holds all entries.
"""

import triton
import triton.language as tl


@triton.jit
def entry(groups: tl.tuple, index: tl.tensor) -> tl.tensor:
    return tl.load(groups[0] + index * groups[1])


@triton.jit
def ends_of(groups: tl.tuple, FORM: tl.constexpr, ALIGNMENT: tl.constexpr, ROOM: tl.constexpr) -> tl.tensor:
    """Within the axis, but perhaps out of order. Past the last group they are the axis' length."""
    entries, stride, number, length = groups
    index = tl.arange(0, ROOM)
    given = tl.load(entries + index * stride, index < number, other=0)
    ends = tl.cdiv(tl.minimum(tl.maximum(given, 0), length), ALIGNMENT) * ALIGNMENT
    if FORM == "sizes":
        ends = tl.cumsum(ends.to(tl.int64), 0)
    return tl.where(index < number, tl.minimum(ends, length), length).to(tl.int32)


@triton.jit
def span_of(ends: tl.tensor, group: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    index = tl.arange(0, ends.shape[0])
    return tl.max(tl.where(index < group, ends, 0)), tl.max(tl.where(index <= group, ends, 0))


@triton.jit
def rows_in_slot(ends: tl.tensor, slot: tl.tensor, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The group, the first row and the group's end, if group g's first tile has the slot start // BLOCK_M + g.

    The rows after the last group are one more group. A slot that is not needed has its first row at or past the end.
    """
    group = tl.min(tl.maximum(tl.arange(0, ends.shape[0]), slot - ends // BLOCK_M))
    start, end = span_of(ends, group)
    return group, start + (slot - group - start // BLOCK_M).to(tl.int64) * BLOCK_M, end


@triton.jit
def rows_with_label(
    groups: tl.tuple, slot: tl.tensor, BLOCK_M: tl.constexpr, RUN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `rows_in_slot`, if each run of rows has slots of its own."""
    _, _, number, length = groups
    SLOTS: tl.constexpr = (RUN + BLOCK_M - 1) // BLOCK_M
    start = slot // SLOTS * RUN
    label = entry(groups, tl.minimum(start, length - 1))
    group = tl.where((label >= 0) & (label < number), label, number).to(tl.int32)
    return group, (start + slot % SLOTS * BLOCK_M).to(tl.int64), tl.minimum(start + RUN, length)
