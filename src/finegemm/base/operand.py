"""A Quantized, or any other operand of a product, as checks and planners see it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegemm.base.formats import UNSCALED, Format, fp8
from finegemm.base.integers import ceil_div
from finegemm.base.layout import Buffers, Layout, Sizes
from finegemm.base.quantized import Quantized, from_parts


class Operand(NamedTuple):
    """Back ends get [batch, rows, K], with blocks that run along K."""

    data: Layout
    scales: Layout | None
    format: Format
    sides: Sizes | None = None  # of the values, where blocks restart at each group and so the data is longer
    zero_points: Layout | None = None  # in the shape of the scales
    global_scale: Layout | None = None  # FP32 [batch, 1, 1]

    @property
    def shape(self) -> Sizes:
        """Of the values."""
        return self.sides or self.format.values_shape(self.data.shape)

    @property
    def ndim(self) -> int:
        return len(self.data.shape)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def layouts(self) -> tuple[Layout, Layout | None]:
        return self.data, self.scales

    @property
    def parts(self) -> list[Layout]:
        """As a Quantized has them."""
        return [x for x in (self.data, self.scales, self.zero_points, self.global_scale) if x]

    @property
    def mT(self) -> "Operand":  # noqa: N802
        data, scales, format, sides, zero_points, global_scale = self
        others = sides and sides[::-1], zero_points and zero_points.mT, global_scale
        return Operand(data.mT, scales and scales.mT, format.mT, *others)

    @property
    def matrices(self) -> "Operand":
        return self.viewed(Layout.matrices.fget)  # type: ignore[attr-defined]

    @property
    def in_blocks_of_128(self) -> "Operand":
        """FP8 by row or by matrix as block FP8, in which a stride of 0 repeats the scales. They must be FP32."""
        if not (self.scales and self.format.is_rowwise_fp8):
            return self
        format = fp8((1 if self.format.block[0] == 1 else 128, 128))
        return Operand(self.data, self.scales.as_strided(format.scales_shape(self.shape), self.scales.strides), format)

    def viewed(self, view: Callable[..., Any], *arguments: Any) -> "Operand":
        """With a method of Layout applied to all its parts alike."""
        data, scales, format, _, zero_points, global_scale = self
        others = zero_points and view(zero_points, *arguments), global_scale and view(global_scale, *arguments)
        return Operand(view(data, *arguments), scales and view(scales, *arguments), format, None, *others)

    def rows(self, start: int, stop: int) -> "Operand":
        """From the start of a block, unless that covers them all."""
        blocks = -2, start // self.format.block[0], ceil_div(stop, self.format.block[0])
        scales, zero_points = (x and x.narrow(*blocks) for x in (self.scales, self.zero_points))
        data = self.data.narrow(-2, start // self.format.packing[0], stop // self.format.packing[0])
        return self._replace(data=data, scales=scales, zero_points=zero_points)

    def tensor(self, buffers: Buffers) -> Tensor | Quantized:
        parts = tuple(part.tensor(buffers) for part in self.parts)
        return from_parts(parts, self.format) if self.scales else parts[0]


Described = Layout | Operand  # a tensor or a Quantized


def as_operand(x: Described) -> Operand:
    return x if isinstance(x, Operand) else Operand(x, None, UNSCALED[x.dtype])


def of_parts(parts: list[Any], format: Format, length: int | None = None) -> Operand:
    zero_points, global_scale = parts[2] if format.zero_points else None, parts[2] if format.global_scale else None
    sides = None if length is None else (parts[0].shape[0], length)
    return Operand(parts[0], parts[1], format, sides, zero_points, global_scale)


def described(value: Any, describe: Callable[[Tensor], Any]) -> Any:
    """A tensor's Layout or a Quantized's Operand. Anything else stays as it is, for the checks to name."""
    if not isinstance(value, Quantized):
        return describe(value) if isinstance(value, Tensor) else value
    stored = of_parts([describe(part) for part in value._parts], value._format, value._length)
    return stored.mT if value._transposed else stored


def _outline(x: Tensor) -> Layout | Tensor:
    if not torch.compiler.is_compiling() and (x.layout != torch.strided or x.is_nested):
        return x
    return Layout(tuple(x.shape), (0,) * x.ndim, x.dtype, 0, x.device, 0, 0, x.requires_grad)


def outlines(*values: Any) -> list[Any]:
    """Enough for the checks, of values that may have no memory, as under a tracer."""
    return [described(value, _outline) for value in values]
