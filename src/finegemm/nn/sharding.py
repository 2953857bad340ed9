"""Tensor parallelism: a rank holds its shard of a frozen matrix as plain tensors, and its state has DTensors."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegemm.base.formats import WHOLE, Format
from finegemm.nn.state import entries_of, is_per_matrix
from finegemm.nn.weight import Weight, title


def _library() -> Any:
    """It is slow to import, and whoever has a DTensor has imported it."""
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(x: Any) -> bool:
    return isinstance(x, getattr(_library(), "DTensor", ()))


def whole(x: Any) -> Any:
    """Every rank must call it."""
    if not is_dtensor(x):
        return x
    if x.dtype.is_floating_point and x.itemsize == 1:  # gloo refuses FP8
        return whole(x.view(torch.uint8)).view(x.dtype)
    if len(x.placements) == 1 and (parts := getattr(x.placements[0], "split_factor", 1)) > 1:
        axis, mesh = x.placements[0].dim % x.ndim, x.device_mesh  # torch 2.11 cannot gather such strided shards
        by_rank = _library().DTensor.from_local(x.to_local(), mesh, [_library().Shard(axis)]).full_tensor()
        return by_rank.unflatten(axis, (mesh.size(), parts, -1)).transpose(axis, axis + 1).flatten(axis, axis + 2)
    return x.full_tensor()


def local_part(x: Any) -> Any:
    return x.to_local() if is_dtensor(x) else x


class Sharding(NamedTuple):
    """Of a matrix's values."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, x: Any, shape: tuple[int, ...]) -> "Sharding":
        return cls(x.device_mesh, tuple(x.placements), shape)

    def with_axes(self, axes: tuple[int, ...]) -> "Sharding":
        """What cut axis i cuts axes[i], and in plain ranges: gate and up, which shared an axis, are now apart."""
        placements = (_library().Shard(axes[x.dim]) if hasattr(x, "dim") else x for x in self.placements)
        return self._replace(placements=tuple(placements))

    def _axis(self, placement: Any) -> int | None:
        """That it cuts: -1 for K, -2 for N, -3 for experts."""
        return placement.dim % len(self.shape) - len(self.shape) if hasattr(placement, "dim") else None

    def misfit(self, format: Format, has_zero_points: bool = False, is_permuted: bool = False) -> str | None:
        """Why the shards would be no matrices of that format."""
        down, across = (1 if side == WHOLE else side for side in format.block)
        units = {-2: 8 if has_zero_points else down, -1: max(across, 8 if format.bits == 4 else 1)}  # 8 in a word
        for i, placement in enumerate(self.placements):
            axis, count = self._axis(placement), self.mesh.size(i) * getattr(placement, "split_factor", 1)
            if axis == -1 and is_permuted:
                return "its K is sharded, but desc_act spreads each group over all of K"
            if axis in units and count > 1 and units[axis] > 1 and self.shape[axis] % (count * units[axis]):
                side = f"{'NK'[axis]} of {self.shape[axis]}"
                return f"its {side} has {count} shards, but {title(format)} needs a multiple of {units[axis]} in each"
        return None

    def _placements_of(self, suffix: str, format: Format) -> list[Any]:
        """An entry is replicated where the shards share it."""
        shared: set[int] = set()
        if is_per_matrix(suffix, format):
            shared = {-2, -1}
        elif suffix not in ("", "_packed") and format.block[1] == WHOLE:
            shared = {-1}
        return [_library().Replicate() if self._axis(x) in shared else x for x in self.placements]

    def distributed(self, x: Tensor, placements: list[Any] | None = None) -> Any:
        """Every rank has the whole of a plain tensor."""
        wanted = tuple(placements or self.placements)
        if is_dtensor(x) and x.placements == wanted:  # type: ignore[attr-defined]
            return x
        return _library().distribute_tensor(whole(x), self.mesh, wanted, src_data_rank=None)

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(self.distributed(torch.empty(self.shape, device="meta")).to_local().shape)

    def local(self, entries: dict[str, Tensor], format: Format) -> dict[str, Tensor]:
        """This rank's part of a matrix's entries, by their suffixes. Every rank must call it."""
        if "" in entries and len(entries) == 1 and entries[""].dtype != format.dtype:
            entries = entries_of(Weight.of(whole(entries[""]), format))  # whole, since a scale may span the shards
        if fault := self.misfit(format, "_zero_point" in entries, bool({"_permutation", "_g_idx"} & entries.keys())):
            raise ValueError(f"cannot be sharded: {fault}")
        return {
            suffix: self.distributed(x, self._placements_of(suffix, format)).to_local().detach()
            for suffix, x in entries.items()
            if suffix != "_shape"
        }

    def entries_of(self, weight: Weight) -> dict[str, Tensor]:
        """Of the whole matrix, from this rank's shard."""
        assert weight.scales is not None
        room = weight.scales.dtype, weight.zero_points is not None, weight.permutation is not None
        found = entries_of(Weight.blank(torch.empty(self.shape, device="meta"), weight.format).with_room(*room))
        for suffix, x in entries_of(weight).items():
            if suffix != "_shape":
                found[suffix] = self.joined(x, found[suffix].shape, self._placements_of(suffix, weight.format))
        return found

    def joined(self, local: Tensor, shape: tuple[int, ...] | None = None, placements: list[Any] | None = None) -> Any:
        like = torch.empty(shape or self.shape, device="meta")
        options = {"shape": like.shape, "stride": like.stride()}
        return _library().DTensor.from_local(local, self.mesh, placements or self.placements, **options)
