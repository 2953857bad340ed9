"""Groups whose sizes stay on the device. Nothing here reads them on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from finegemm.base.integers import ceil_div

MOST_GROUPS = 1024


class Spans(NamedTuple):
    """Where each group lies along an axis of `length`."""

    starts: Tensor
    ends: Tensor
    length: int

    def group_of_rows(self) -> Tensor:
        """G for a row after the last end."""
        return torch.searchsorted(self.ends, torch.arange(self.length, device=self.ends.device), right=True)

    # When blocks of 128 restart at each group, group g's first block is start // 128 + g. That follows from its own
    # start alone, and leaves every group room. Zeros fill its last block, and blocks between groups hold anything.

    @property
    def shifts(self) -> Tensor:
        """From a group's rows to their places among the blocks."""
        return 128 * (self.starts // 128 + torch.arange(len(self.starts), device=self.starts.device)) - self.starts

    def rows_in_blocks(self) -> tuple[Tensor, Tensor]:
        """Each block's group, or G; and the row at each of its 128 places, or -1."""
        count, shifts = len(self.starts), self.shifts
        places = torch.arange(128 * room_for_blocks(self.length, count), device=shifts.device).view(-1, 128)
        groups = torch.searchsorted(self.starts + shifts, places[:, 0].contiguous(), right=True) - 1
        rows = places - shifts[groups, None]
        rows = torch.where(rows < self.ends[groups, None], rows, -1)
        return torch.where(rows[:, 0] < 0, count, groups), rows


def spans(offs: Tensor, length: int) -> Spans:
    """An end is brought within the axis, and one before an earlier end makes its group empty."""
    ends = offs.long().clamp(0, length).cummax(0).values
    return Spans(torch.cat((ends.new_zeros(1), ends))[:-1], ends, length)


def sorted_by_group(groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The stable order that sorts rows by their groups, and the groups' ends. Rows of no group come last."""
    keys, order = torch.where(groups < 0, count, groups.clamp(max=count)).sort(stable=True)
    return order, torch.searchsorted(keys, torch.arange(count, device=keys.device, dtype=keys.dtype), right=True)


def room_for_blocks(length: int, count: int) -> int:
    return ceil_div(length, 128) + count


def counted_rows(counts: Tensor, rows: int) -> Tensor:
    """[G, rows, 1]: whether a row is among its group's first counts[g]."""
    return torch.arange(rows, device=counts.device)[:, None] < counts[:, None, None]
