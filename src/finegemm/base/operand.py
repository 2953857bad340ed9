"""A Quantized, or any other operand of a product, as checks and planners see it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegemm.base.formats import UNSCALED, Format
from finegemm.base.integers import ceil_div
from finegemm.base.layout import Buffers, Layout, Sizes
from finegemm.base.quantized import Quantized, unchecked


class Operand(NamedTuple):
    """Back ends get [batch, rows, K], with blocks that run along K."""

    data: Layout
    scales: Layout | None
    format: Format
    length: int | None = None  # where blocks restart at each group: of the axis that the groups cut

    @property
    def shape(self) -> Sizes:
        if self.length is None:
            return self.data.shape
        rows, columns = self.data.shape[-2:]
        return (rows, self.length) if self.format.block[0] == 1 else (self.length, columns)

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
    def mT(self) -> "Operand":  # noqa: N802
        return Operand(self.data.mT, self.scales and self.scales.mT, self.format.mT, self.length)

    @property
    def matrices(self) -> "Operand":
        return Operand(self.data.matrices, self.scales and self.scales.matrices, self.format)

    def viewed(self, view: Callable[..., Any], *arguments: Any) -> "Operand":
        """With a method of Layout applied to its data and its scales alike."""
        return Operand(view(self.data, *arguments), self.scales and view(self.scales, *arguments), self.format)

    def rows(self, start: int, stop: int) -> "Operand":
        """From the start of a block."""
        height = self.format.block[0]
        scales = self.scales and self.scales.narrow(-2, start // height, ceil_div(stop, height))
        return Operand(self.data.narrow(-2, start, stop), scales, self.format)

    def tensor(self, buffers: Buffers) -> Tensor | Quantized:
        data = self.data.tensor(buffers)
        return unchecked(data, self.scales.tensor(buffers), self.format) if self.scales else data


Described = Layout | Operand  # a tensor or a Quantized


def as_operand(x: Described) -> Operand:
    return x if isinstance(x, Operand) else Operand(x, None, UNSCALED[x.dtype])


def described(value: Any, describe: Callable[[Tensor], Any]) -> Any:
    """A tensor's Layout or a Quantized's Operand. Anything else stays as it is, for the checks to name."""
    if not isinstance(value, Quantized):
        return describe(value) if isinstance(value, Tensor) else value
    stored = Operand(describe(value._data), describe(value._scales), value._format, value._length)
    return stored.mT if value._transposed else stored


def _outline(x: Tensor) -> Layout | Tensor:
    if not torch.compiler.is_compiling() and (x.layout != torch.strided or x.is_nested):
        return x
    return Layout(tuple(x.shape), (0,) * x.ndim, x.dtype, 0, x.device, 0, 0, x.requires_grad)


def outlines(*values: Any) -> list[Any]:
    """Enough for the checks, of values that may have no memory, as under a tracer."""
    return [described(value, _outline) for value in values]
