"""Data with a scale for each block."""

import operator
from typing import Any

import torch
from torch import Tensor

from finegemm.base.formats import Block, Format, fp8
from finegemm.base.integers import ceil_div
from finegemm.base.layout import Layout
from finegemm.base.tracing import check_memory

# FP32 holds every value of these exactly.
SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)


def check_parts(data: Tensor | Layout, scales: Tensor | Layout, format: Format) -> None:
    if data.dtype != format.dtype:
        raise TypeError(f"data is {data.dtype}; expected {format.dtype}. Use finegemm.quantize on float values")
    if scales.dtype not in SCALE_TYPES:
        raise TypeError(f"scales is {scales.dtype}; expected float32, bfloat16, float16 or float8_e8m0fnu")
    if len(data.shape) < 2:
        raise ValueError(f"data has shape {tuple(data.shape)}; expected at least two axes")
    if scales.device != data.device:
        raise ValueError(f"scales is on {scales.device} and data on {data.device}; move them to one device")
    if tuple(scales.shape) != format.scales_shape(data.shape):
        raise ValueError(
            f"scales has shape {tuple(scales.shape)}; data of shape {tuple(data.shape)} "
            f"in blocks of {format.block} needs {format.scales_shape(data.shape)}"
        )


class Quantized:
    """Matrices whose value at [..., i, j] is data[..., i, j] * scales[..., i // block[0], j // block[1]].

    Args:
        data: float8_e4m3fn, [..., rows, columns], in any strides. It is not copied.
        scales: [..., ceil(rows / block[0]), ceil(columns / block[1])], in any strides. FP32 scales are
            not copied; BF16, FP16 and e8m0 ones are widened to FP32.
        block: (1, 128), (128, 128) or (128, 1).
        power_of_two: float operands multiplied with this one get power-of-two scales.
    """

    # `.mT` only flips `_transposed`, since making two tensor views would cost more than a launch.
    __slots__ = ("_data", "_format", "_scales", "_transposed")
    _length: int | None = None  # as in Operand

    def __init__(self, data: Tensor, scales: Tensor, block: Block = (128, 128), power_of_two: bool = False) -> None:
        self._format = fp8(block, power_of_two)
        for name, value in (("data", data), ("scales", scales)):
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} is a {type(value).__name__}; expected a torch.Tensor")
        check_parts(data, scales, self._format)
        if scales.dtype != torch.float32:
            check_memory(scales=scales)
            scales = scales.float()
        self._data, self._scales, self._transposed = data, scales, False

    # Pickles are stored data, so they keep the form of the first release, and name no class but this one.

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        stored = {"_data": self._data, "_scales": self._scales, "_transposed": self._transposed}
        return None, {**stored, "_block": self._format.block, "_power_of_two": self.power_of_two}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        fields = dict(state[1])
        self._format = fp8(fields.pop("_block"), fields.pop("_power_of_two"))
        for name, value in fields.items():
            setattr(self, name, value)

    @property
    def _parts(self) -> tuple[Tensor, ...]:
        return self._data, self._scales

    @property
    def data(self) -> Tensor:
        return self._data.mT if self._transposed else self._data

    @property
    def scales(self) -> Tensor:
        return self._scales.mT if self._transposed else self._scales

    @property
    def block(self) -> Block:
        rows, columns = self._format.block
        return (columns, rows) if self._transposed else (rows, columns)

    @property
    def power_of_two(self) -> bool:
        return self._format.power_of_two

    @property
    def shape(self) -> torch.Size:
        *batch, rows, columns = shape = self._data.shape
        return torch.Size((*batch, columns, rows)) if self._transposed else shape

    @property
    def ndim(self) -> int:
        return self._data.ndim

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def mT(self) -> "Quantized":  # noqa: N802
        """A view with the last two axes swapped."""
        return unchecked(self._data, self._scales, self._format, not self._transposed)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, multiplied in FP32 (FP64 for float64) and rounded to `dtype`."""
        if dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
            raise TypeError(f"dtype is {dtype}; expected bfloat16, float16, float32 or float64")
        check_memory(data=self._data, scales=self._scales)
        rows, columns = self.shape[-2:]
        scales = self.scales.repeat_interleave(self.block[0], -2)[..., :rows, :]
        scales = scales.repeat_interleave(self.block[1], -1)[..., :columns]
        return (self.data.to(torch.promote_types(dtype, torch.float32)) * scales).to(dtype)

    def to(self, device: torch.device | str | int) -> "Quantized":
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device is {device!r}; expected a device. Use dequantize(dtype) for float values")
        check_memory(data=self._data, scales=self._scales)
        return Quantized(self.data.to(device), self.scales.to(device), self.block, self.power_of_two)

    def __getitem__(self, index: Any) -> "Quantized":
        """Indexes the batch axes by integers or slices, and the last two axes by slices that start with a block."""
        *batch, rows, columns = _one_index_per_axis(index, self.ndim)
        data_rows, scale_rows = _block_slices(rows, self.shape[-2], self.block[0], "rows")
        data_columns, scale_columns = _block_slices(columns, self.shape[-1], self.block[1], "columns")
        data, scales = self.data[(*batch, data_rows, data_columns)], self.scales[(*batch, scale_rows, scale_columns)]
        return Quantized(data, scales, self.block, self.power_of_two)

    def __repr__(self) -> str:
        return (
            f"Quantized(shape={tuple(self.shape)}, block={self.block}, "
            f"power_of_two={self.power_of_two}, device='{self.device}')"
        )


def unchecked(data: Tensor, scales: Tensor, format: Format, transposed: bool = False) -> Quantized:
    """A Quantized from parts that are known to fit. If `transposed`, it is their transpose."""
    result = object.__new__(Quantized)
    result._data, result._scales, result._format, result._transposed = data, scales, format, transposed
    return result


def stored(value: Tensor | Quantized | None) -> tuple[Any, Any]:
    """The tensors that hold the value's data and scales."""
    return (value._data, value._scales) if isinstance(value, Quantized) else (value, None)


def _one_index_per_axis(index: Any, ndim: int) -> list[int | slice]:
    items = list(index) if isinstance(index, tuple) else [index]
    gaps = [i for i, item in enumerate(items) if item is Ellipsis]
    if len(gaps) > 1 or len(items) - len(gaps) > ndim:
        raise IndexError(f"too many indices for a Quantized with {ndim} axes")
    gap = gaps[0] if gaps else len(items)
    items[gap : gap + 1] = [slice(None)] * (ndim - len(items) + len(gaps))
    for item in items:
        if isinstance(item, bool | Tensor) or not (isinstance(item, slice) or hasattr(item, "__index__")):
            raise TypeError(f"a Quantized is indexed by integers, slices and ..., not by {type(item).__name__}")
    return [item if isinstance(item, slice) else operator.index(item) for item in items]


def _block_slices(index: int | slice, size: int, block: int, axis: str) -> tuple[slice, slice]:
    """The slices of the data and of the scales along one of the last two axes."""
    if not isinstance(index, slice):
        raise ValueError(
            f"an integer index would drop the {axis} of a Quantized; use a slice such as {index}:{index + 1}"
        )
    if block == 1:
        return index, index
    start, stop, step = index.indices(size)
    if step != 1:
        raise ValueError(f"the slice of the {axis} has step {step}; they come in blocks of {block}, so it must be 1")
    if stop <= start:
        return slice(0), slice(0)
    if start % block:
        raise ValueError(
            f"the slice of the {axis} starts at {start}, inside a block; "
            f"start at a multiple of {block}, or dequantize, slice and quantize again"
        )
    return slice(start, stop), slice(start // block, ceil_div(stop, block))
