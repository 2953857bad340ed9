"""Number formats: what an operand's elements are, and how they are scaled."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from finegemm.base.integers import ceil_div

Block = tuple[int, int]  # the rows and columns that one scale covers
ROW_BLOCK, SQUARE_BLOCK, COLUMN_BLOCK = BLOCKS = (1, 128), (128, 128), (128, 1)
SMALLEST_AMAX = 2.0**-60  # keeps 1 / scale finite, far below any gradient that matters


class Format(NamedTuple):
    name: str
    dtype: torch.dtype  # of the stored elements
    bits: int  # of one value
    block: Block = (1, 1)
    scale_dtype: torch.dtype | None = None  # None if it has no scales
    power_of_two: bool = False  # floats that are multiplied with it get scales that are

    @property
    def is_scaled(self) -> bool:
        return self.scale_dtype is not None

    @property
    def mT(self) -> "Format":  # noqa: N802
        return self.in_blocks((self.block[1], self.block[0]))

    @property
    def as_read(self) -> "Format":
        """Without what matters only to whoever makes the scales."""
        return self._replace(power_of_two=False) if self.power_of_two else self

    @property
    def text(self) -> str:
        """Its key in SCALED, for operator schemas, which have no place for our own types."""
        return f"{self.name} {self.block[0]}x{self.block[1]}" + " pow2" * self.power_of_two

    def in_blocks(self, block: Block) -> "Format":
        return Format(self.name, self.dtype, self.bits, block, self.scale_dtype, self.power_of_two)

    def scales_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-2], ceil_div(shape[-2], self.block[0]), ceil_div(shape[-1], self.block[1]))


BF16, FP16, BYTES = Format("bf16", torch.bfloat16, 16), Format("fp16", torch.float16, 16), Format("u8", torch.uint8, 8)
_SOURCES = Format("fp32", torch.float32, 32), Format("fp64", torch.float64, 64)  # only ever quantised or emulated
UNSCALED = {format.dtype: format for format in (BF16, FP16, BYTES, *_SOURCES)}

E4M3 = torch.float8_e4m3fn
_FP8 = {
    (block, power_of_two): Format("fp8", E4M3, 8, block, torch.float32, power_of_two)
    for block, power_of_two in itertools.product(BLOCKS, (False, True))
}
SCALED = {format.text: format for format in _FP8.values()}


def fp8(block: Any = SQUARE_BLOCK, power_of_two: bool = False) -> Format:
    """e4m3 with FP32 scales. `block` may be a user's argument."""
    if not isinstance(block, (tuple, list)) or tuple(block) not in BLOCKS:
        raise ValueError(f"block is {block!r}; expected (1, 128), (128, 128) or (128, 1)")
    return _FP8[(int(block[0]), int(block[1])), bool(power_of_two)]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
