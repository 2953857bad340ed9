"""Where a tensor's elements lie, apart from its address."""

import functools
import math
import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from finegemm.base.integers import round_up

ALIGNMENT = 16  # bytes; the widest access that any back end makes


class Layout(NamedTuple):
    """A batch of matrices. Strides count elements, and an axis of size 1 has stride 0."""

    shape: tuple[int, int, int]
    strides: tuple[int, int, int]
    dtype: torch.dtype
    misalignment: int = 0  # the address modulo ALIGNMENT

    @property
    def mT(self) -> "Layout":  # noqa: N802
        (batch, rows, columns), (batch_stride, row_stride, column_stride) = self.shape, self.strides
        return self._replace(shape=(batch, columns, rows), strides=(batch_stride, column_stride, row_stride))

    @property
    def byte_strides(self) -> tuple[int, int, int]:
        size = self.dtype.itemsize
        return self.strides[0] * size, self.strides[1] * size, self.strides[2] * size

    @property
    def bytes(self) -> int:
        """Of the distinct elements."""
        count = self.dtype.itemsize
        for size, stride in zip(self.shape, self.strides, strict=True):
            count *= size if stride else 1
        return count

    @property
    def is_row_major(self) -> bool:
        return self.strides[2] == 1 or self.shape[2] == 1

    def has_aligned_rows(self, alignment: int = ALIGNMENT) -> bool:
        """Whether every row is contiguous and starts at a multiple of `alignment` bytes."""
        return self.is_row_major and math.gcd(self.misalignment, *self.byte_strides[:2]) % alignment == 0

    @property
    def has_aligned_quads(self) -> bool:
        """Whether any four neighbours in a row, from a multiple of 4 on, are one aligned vector."""
        return self.shape[2] % 4 == 0 and self.has_aligned_rows(4 * self.dtype.itemsize)

    def view(self, tensor: Tensor) -> Tensor:
        """The matrices that start at `tensor`'s first element."""
        return tensor.as_strided(self.shape, self.strides)


@functools.lru_cache(4096)
def reach_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The elements from a tensor's first to the end of its last."""
    return 0 if 0 in shape else 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


def folded_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The stride with which these axes read as one, if there is any."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    if any(outer[1] != inner[0] * inner[1] for outer, inner in pairwise(axes)):
        return None
    return axes[-1][1] if axes else 0


def layout_of(tensor: Tensor, row_axes: int = 1) -> Layout | None:
    """`tensor` as [batch, rows, columns], the rows made of `row_axes` axes. None if its strides do not allow it."""
    shape, strides = tensor.shape, tensor.stride()
    groups = slice(-1 - row_axes), slice(-1 - row_axes, -1), slice(-1, None)
    batch, row, column = (folded_stride(shape[group], strides[group]) for group in groups)
    if batch is None or row is None or column is None:
        return None
    sizes = shape[groups[0]].numel(), shape[groups[1]].numel(), shape[-1]
    return Layout(sizes, (batch, row, column), tensor.dtype, tensor.data_ptr() % ALIGNMENT)


def plain_layout(tensor: Tensor) -> Layout:
    """As layout_of, for two or three axes, which any strides allow."""
    batch, rows, columns = (1, *tensor.shape)[-3:]
    batch_stride, row_stride, column_stride = (0, *tensor.stride())[-3:]
    strides = batch_stride * (batch != 1), row_stride * (rows != 1), column_stride * (columns != 1)
    return Layout((batch, rows, columns), strides, tensor.dtype, tensor.data_ptr() % ALIGNMENT)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] if shape else []
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * max(size, 1))
    return tuple(strides)


def padded_strides(shape: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
    """Row-major strides under which every row is aligned."""
    return contiguous_strides((*shape[:-1], round_up(shape[-1], ALIGNMENT // dtype.itemsize)))
