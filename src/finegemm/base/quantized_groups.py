"""The Quantized whose blocks restart at each group."""

from typing import Any

import torch
from torch import Tensor

from finegemm.base.formats import Format
from finegemm.base.groups import spans
from finegemm.base.quantized import Quantized, from_parts
from finegemm.base.torch_private import storage_id, version_of


class Offsets:
    """The offsets that a matrix was quantised with. Its transposed views share one of these."""

    def __init__(self, offs: Tensor, length: int, is_stale: bool = False) -> None:
        self.length = length
        self.remember(offs, is_stale)

    def remember(self, offs: Tensor, is_stale: bool = False) -> None:
        self.offs, self._was_stale = offs, is_stale
        # A graph that quantises follows whatever the offsets hold when it is replayed.
        in_graph = torch.compiler.is_compiling() or (offs.is_cuda and _is_capturing())
        self._seen_version = None if in_graph or offs.is_inference() else version_of(offs)

    @property
    def is_stale(self) -> bool:
        has_version = not torch.compiler.is_compiling() and self._seen_version is not None
        return self._was_stale or (has_version and self._seen_version != version_of(self.offs))

    def check(self, name: str, offs: Tensor) -> None:
        """The host cannot compare the values, so they must be the very same."""
        own = self.offs
        if offs is not own and (torch.compiler.is_compiling() or _place(offs) != _place(own)):
            raise ValueError(f"offs is not the tensor that {name} was quantised with; pass that one, {name}.offs")
        if self.is_stale:
            raise ValueError(f"offs was changed after {name} was quantised with it; quantize {name} again")

    def to(self, device: torch.device) -> "Offsets":
        return Offsets(self.offs.to(device), self.length, self.is_stale)

    # A copy of a tensor starts a version count of its own.

    def __getstate__(self) -> dict[str, Any]:
        return {"offs": self.offs, "length": self.length, "is_stale": self.is_stale}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.length = state["length"]
        self.remember(state["offs"], state.get("is_stale", False))


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # a fake tensor needs no GPU


def _place(offs: Tensor) -> tuple[Any, ...]:
    return storage_id(offs), offs.storage_offset(), offs.shape, offs.stride(), offs.dtype


class QuantizedGroups(Quantized):
    """The result of quantize with offs. It has x's shape; its data and scales lie as groups.py says."""

    __slots__ = ("_offsets",)
    _offsets: Offsets

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {**super().__getstate__()[1], "_offsets": self._offsets}

    @property
    def _length(self) -> int:  # type: ignore[override]
        return self._offsets.length

    @property
    def offs(self) -> Tensor:
        return self._offsets.offs

    @property
    def shape(self) -> torch.Size:
        sizes = self._parts[0].shape[0], self._offsets.length
        return torch.Size(sizes[::-1] if self._transposed else sizes)

    @property
    def mT(self) -> "QuantizedGroups":  # noqa: N802
        return in_groups(self._parts, self._format, self._offsets, not self._transposed)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Rows in no group are zero."""
        self._offsets.check("this", self.offs)
        blocks = from_parts(self._parts, self._format).dequantize(dtype)
        groups = spans(self.offs, self._offsets.length)
        owners, rows = groups.group_of_rows(), torch.arange(groups.length, device=self.device)
        shifts = torch.cat((groups.shifts, rows.new_zeros(1)))
        values = torch.where(owners < len(self.offs), blocks[:, rows + shifts[owners]], 0)
        return values.mT if self._transposed else values

    def to(self, device: torch.device | str | int) -> "QuantizedGroups":
        moved = from_parts(self._parts, self._format).to(device)
        offsets = self._offsets if moved.device == self.device else self._offsets.to(moved.device)
        return in_groups(moved._parts, self._format, offsets, self._transposed)

    def __getitem__(self, index: Any) -> Quantized:
        raise ValueError("a Quantized made with offs cannot be sliced; slice x, and quantize that")


def in_groups(parts: tuple[Tensor, ...], format: Format, offsets: Offsets, transposed: bool) -> QuantizedGroups:
    """From data and scales whose last axis is the one that the groups cut."""
    result = object.__new__(QuantizedGroups)
    result._parts, result._format = parts, format
    result._offsets, result._transposed = offsets, transposed
    return result


def with_offsets(blocks: Quantized, offsets: Offsets) -> QuantizedGroups:
    """From an ordinary Quantized of a QuantizedGroups' data and scales, whose last axis the groups cut."""
    return in_groups((blocks.data, blocks.scales), blocks._seen_format, offsets, transposed=False)
