"""Data with a scale for each block."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from finegemm.base.formats import (
    E8M0,
    SCALE_TYPES,
    USUAL_ZERO_POINT,
    WHOLE,
    Block,
    Format,
    dtype_name,
    format_of,
    from_text,
)
from finegemm.base.integers import ceil_div
from finegemm.base.layout import Layout
from finegemm.base.tracing import check_memory, is_traced, is_wrapper


def check_parts(data: Tensor | Layout, scales: Tensor | Layout, format: Format) -> None:
    if data.dtype != format.dtype:
        advice = "Use finegemm.quantize on float values"
        if format.bits == 4 and not data.dtype.is_floating_point:
            advice = "View codes that are packed along the blocks as torch.uint8"
        raise TypeError(f"data is {data.dtype}; expected {format.dtype} for {format.name}. {advice}")
    if scales.dtype not in (allowed := SCALE_TYPES if format.name == "fp8" else format.scale_types):
        *others, last = map(dtype_name, allowed)
        raise TypeError(f"scales is {scales.dtype}; expected {', '.join(others)}{' or ' * bool(others)}{last}")
    if len(data.shape) < 2:
        raise ValueError(f"data has shape {tuple(data.shape)}; expected at least two axes")
    if scales.device != data.device:
        raise ValueError(f"scales is on {scales.device} and data on {data.device}; move them to one device")
    shape, two = format.values_shape(data.shape), ", with two values in a byte," * (format.bits == 4)
    if misfit := format.misfit(shape):
        raise ValueError(f"data has shape {tuple(data.shape)}{two or ','} but {misfit}")
    if tuple(scales.shape) != format.scales_shape(shape):
        raise ValueError(
            f"scales has shape {tuple(scales.shape)}; data of shape {tuple(data.shape)}{two} "
            f"in blocks of {format.public_block} needs {format.scales_shape(shape)}"
        )


def _zero_points(given: Any, scales: Tensor) -> Tensor:
    if type(given) is int and 0 <= given <= 15:
        return scales.new_full(scales.shape, given, dtype=torch.uint8)
    if type(given) is int:
        raise ValueError(f"zero_points is {given}; expected a code from 0 to 15")
    if not isinstance(given, Tensor) or given.dtype != torch.uint8:
        raise TypeError(f"zero_points is {getattr(given, 'dtype', type(given).__name__)}; expected torch.uint8")
    if given.shape != scales.shape or given.device != scales.device:
        raise ValueError(
            f"zero_points has shape {tuple(given.shape)} on {given.device}; "
            f"expected one for each scale, unpacked: {tuple(scales.shape)} on {scales.device}"
        )
    is_opaque = is_traced() or given.is_meta or is_wrapper(given) or given.is_neg()  # an eager product refuses those
    if not (is_opaque or (given.is_cuda and torch.cuda.is_current_stream_capturing())):
        check_memory(zero_points=given)
        if given.numel() and (most := int(given.max())) > 15:
            raise ValueError(f"zero_points holds {most}; expected codes from 0 to 15")
    return given


def _global_scale(given: Any, data: Tensor) -> Tensor:
    """As [..., 1, 1], so that it is sliced and transposed like the other parts."""
    batch = tuple(data.shape[:-2])
    if type(given) in (int, float):
        given = data.new_full((), given, dtype=torch.float32)
    if not isinstance(given, Tensor) or given.dtype not in SCALE_TYPES[:3]:
        raise TypeError(f"global_scale is {getattr(given, 'dtype', type(given).__name__)}; expected torch.float32")
    if given.device != data.device:
        raise ValueError(f"global_scale is on {given.device} and data on {data.device}; move them to one device")
    if given.numel() != 1 and tuple(given.shape) not in (batch, (*batch, 1), (*batch, 1, 1)):
        raise ValueError(f"global_scale has shape {tuple(given.shape)}; expected {batch}, one for each matrix")
    check_memory(global_scale=given)
    return given.float().reshape((*batch, 1, 1) if given.numel() != 1 else ()).expand(*batch, 1, 1)


class Quantized:
    """Matrices whose value at [..., i, j] is the element there times scales[..., i // block[0], j // block[1]].

    No tensor is copied, and each may have any strides.

    Args:
        data: [..., rows, columns] in float8_e4m3fn or int8; or 4-bit codes, uint8 [..., rows, columns / 2], with the
            even column in the low half.
        scales: one for each block: e8m0 or its bytes for the MX formats, float8_e4m3fn for NVFP4, else floats. For FP8
            in blocks of 128 they are widened to FP32.
        block: as for `quantize`, but FP8's default is (128, 128).
        power_of_two: float operands that are quantised to meet this one get power-of-two scales.
        format: "fp8", "mxfp8", "mxfp4", "nvfp4", "int4" or "int8".
        zero_points: INT4's, uint8 in the shape of `scales`. They are subtracted from the codes; the default is 8.
        global_scale: NVFP4's, one for each matrix. It multiplies.
    """

    # `.mT` only flips `_transposed`, since making tensor views would cost more than a launch.
    __slots__ = ("_format", "_parts", "_transposed")
    _parts: tuple[Tensor, ...]  # the data, the scales, and the zero points or the global scale if it has them
    _length: int | None = None  # where blocks restart at each group: of the axis that the groups cut

    def __init__(
        self,
        data: Tensor,
        scales: Tensor,
        block: tuple[int | None, int | None] | None = None,
        power_of_two: bool = False,
        *,
        format: str = "fp8",
        zero_points: Tensor | int | None = None,
        global_scale: Tensor | float | None = None,
    ) -> None:
        found = format_of(format, block, power_of_two)
        for name, value in (("data", data), ("scales", scales)):
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} is a {type(value).__name__}; expected a torch.Tensor")
        for name, given, owner in ("zero_points", zero_points, "int4"), ("global_scale", global_scale, "nvfp4"):
            if given is not None and format != owner:
                raise ValueError(f"{name} is given, but only {owner} has that, and format is {format!r}")
        data = getattr(data, "codes", data)  # a frozen layer's weight shows values, over its data
        if found.element == "e2m1" and data.dtype == torch.float4_e2m1fn_x2:
            data = data.view(torch.uint8)
        check_parts(data, scales, found)
        if scales.dtype not in found.scale_types:
            check_memory(scales=scales)
            scales = scales.float()
        self._parts, self._format, self._transposed = (data, scales), found, False
        if global_scale is not None:
            self._parts = data, scales, _global_scale(global_scale, data)
            self._format = found._replace(global_scale=True)
        if zero_points is not None and not (type(zero_points) is int and zero_points == USUAL_ZERO_POINT):
            self._parts = data, scales, _zero_points(zero_points, scales)
            self._format = found._replace(zero_points=True)

    # Pickles are stored data, so they name no class but this one. Block FP8 keeps the form of the first release.

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        format, state = self._format, {"_transposed": self._transposed}
        if not format.is_block_fp8:
            return None, {**state, "_parts": self._parts, "_format": format.text}
        parts = dict(zip(("_data", "_scales"), self._parts, strict=True))
        return None, {**parts, **state, "_block": format.block, "_power_of_two": format.power_of_two}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        fields = dict(state[1])
        if "_format" in fields:
            self._format = from_text(fields.pop("_format"))
        else:
            self._format = format_of("fp8", fields.pop("_block"), fields.pop("_power_of_two"))
            self._parts = fields.pop("_data"), fields.pop("_scales")
        for name, value in fields.items():
            setattr(self, name, value)

    def _part(self, index: int) -> Tensor:
        return self._parts[index].mT if self._transposed else self._parts[index]

    @property
    def _seen_format(self) -> Format:
        return self._format.mT if self._transposed else self._format

    @property
    def data(self) -> Tensor:
        return self._part(0)

    @property
    def scales(self) -> Tensor:
        return self._part(1)

    @property
    def zero_points(self) -> Tensor | None:
        return self._part(2) if self._format.zero_points else None

    @property
    def global_scale(self) -> Tensor | None:
        return self._parts[2][..., 0, 0] if self._format.global_scale else None

    @property
    def format(self) -> str:
        return self._format.name

    @property
    def block(self) -> Any:
        """The rows and columns under one scale; None for the whole axis."""
        return self._seen_format.public_block

    @property
    def power_of_two(self) -> bool:
        return self._format.power_of_two

    @property
    def shape(self) -> torch.Size:
        """Of the values."""
        *batch, rows, columns = self._format.values_shape(self._parts[0].shape)
        return torch.Size((*batch, columns, rows) if self._transposed else (*batch, rows, columns))

    @property
    def ndim(self) -> int:
        return self._parts[0].ndim

    @property
    def device(self) -> torch.device:
        return self._parts[0].device

    @property
    def mT(self) -> "Quantized":  # noqa: N802
        """A view with the last two axes swapped."""
        return from_parts(self._parts, self._format, not self._transposed)

    def _check_memory(self) -> None:
        third = "zero_points" if self._format.zero_points else "global_scale"
        check_memory(**dict(zip(("data", "scales", third), self._parts, strict=False)))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, multiplied in FP32 (FP64 for float64) and rounded to `dtype`."""
        if dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
            raise TypeError(f"dtype is {dtype}; expected bfloat16, float16, float32 or float64")
        self._check_memory()
        (data, scales, *third), format = self._parts, self._format
        values = _elements(data, format, torch.promote_types(dtype, torch.float32))
        if format.element == "uint4":
            values = values - (_spread(third[0], format.block, values.shape) if third else USUAL_ZERO_POINT)
        scales = (scales.view(E8M0) if scales.dtype == torch.uint8 else scales).float()
        values = values * _spread(scales, format.block, values.shape)
        values = (values * third[0] if format.global_scale else values).to(dtype)
        return values.mT if self._transposed else values

    def to(self, device: torch.device | str | int) -> "Quantized":
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device is {device!r}; expected a device. Use dequantize(dtype) for float values")
        self._check_memory()
        return mapped(self, lambda part, _: part.to(device))

    def __getitem__(self, index: Any) -> "Quantized":
        """Indexes the batch axes by integers or slices, and the last two axes by slices that start with a block."""
        (*batch, rows, columns), format = _one_index_per_axis(index, self.ndim), self._seen_format
        slices = _slices(rows, self.shape[-2], format, 0), _slices(columns, self.shape[-1], format, 1)
        return mapped(self, lambda part, kind: part[(*batch, slices[0][kind], slices[1][kind])])

    def __repr__(self) -> str:
        return (
            f"Quantized(shape={tuple(self.shape)}, format={self.format!r}, block={self.block}, "
            f"power_of_two={self.power_of_two}, device='{self.device}')"
        )


def _elements(data: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    """Before any zero point or scale."""
    if format.bits == 8:
        return data.to(dtype)
    if format.packing[0] == 2:
        return _elements(data.mT, format.mT, dtype).mT
    codes = torch.stack((data & 15, data >> 4), -1).flatten(-2)
    if format.element == "uint4":
        return codes.to(dtype)
    # Moved into an FP16's sign and around its binary point, a code means its value times 2^-14.
    codes = codes.to(torch.int16)
    return ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).to(dtype) * 2**14


def _spread(x: Tensor, block: Block, shape: Sequence[int]) -> Tensor:
    """From an entry for each block to what broadcasts to the values."""
    for axis, side in zip((-2, -1), block, strict=True):
        if side not in (1, WHOLE):
            x = x.repeat_interleave(side, axis).narrow(axis, 0, shape[axis])
    return x


def from_parts(parts: tuple[Tensor, ...], format: Format, transposed: bool = False) -> Quantized:
    """A Quantized from parts that are known to fit. If `transposed`, it is their transpose."""
    result = object.__new__(Quantized)
    result._parts, result._format, result._transposed = parts, format, transposed
    return result


def unchecked(data: Tensor, scales: Tensor, format: Format, transposed: bool = False) -> Quantized:
    return from_parts((data, scales), format, transposed)


DATA, PER_BLOCK, PER_MATRIX = range(3)  # the kinds of part


def mapped(x: Quantized, function: Callable[[Tensor, int], Tensor], format: Format | None = None) -> Quantized:
    """From the function's result for each part, as the user sees it, and its kind."""
    kinds = DATA, PER_BLOCK, PER_MATRIX if x._format.global_scale else PER_BLOCK
    parts = [function(x._part(i), kinds[i]) for i in range(len(x._parts))]
    return from_parts(tuple(parts), x._seen_format if format is None else format)


def stored(value: Tensor | Quantized | None) -> tuple[Any, ...]:
    """The tensors that hold the value: at least two, of which any may be None."""
    return value._parts if isinstance(value, Quantized) else (value, None)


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


def _slices(index: int | slice, size: int, format: Format, side: int) -> tuple[slice, slice, slice]:
    """For each kind of part, along the rows (side 0) or the columns."""
    axis, block, packed, everything = ("rows", "columns")[side], format.block[side], format.packing[side], slice(None)
    if not isinstance(index, slice):
        raise ValueError(
            f"an integer index would drop the {axis} of a Quantized; use a slice such as {index}:{index + 1}"
        )
    unit = packed if block == WHOLE else block
    if unit == 1:
        return index, everything if block == WHOLE else index, everything
    if index.start is None and index.stop is None and index.step is None:  # under torch.compile, of any size
        return everything, everything, everything
    taken = range(size)[index]  # torch 2.11 cannot compile slice.indices
    start, stop, step = taken.start, taken.stop, taken.step
    if step != 1:
        raise ValueError(f"the slice of the {axis} has step {step}; they come in blocks of {unit}, so it must be 1")
    if stop <= start:
        start = stop = 0
    for verb, edge in ("start", start), ("end", 0 if format.name == "fp8" else stop):
        if edge % unit:
            raise ValueError(
                f"the slice of the {axis} {verb}s at {edge}, inside a {'byte' if edge % packed else 'block'}; "
                f"{verb} at a multiple of {unit}, or dequantize, slice and quantize again"
            )
    blocks = everything if block == WHOLE else slice(start // block, ceil_div(stop, block))
    return slice(start // packed, stop // packed), blocks, everything
