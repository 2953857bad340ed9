"""Where a tensor's elements lie, apart from its address."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegemm.base.integers import round_up

ALIGNMENT = 16  # bytes; the widest access that any back end makes

_new = tuple.__new__  # in half the time of a NamedTuple's constructor, which shows in a first call
Sizes = tuple[int, ...]
Buffers = Sequence[Tensor]  # of one call: its arguments' tensors, its new results, and last its workspace


class Layout(NamedTuple):
    """All that checks and planners know of a tensor. Strides count elements.

    Back ends get batches of matrices: three axes, of which any of size 1 has stride 0.
    """

    shape: Sizes
    strides: Sizes
    dtype: torch.dtype
    misalignment: int = 0  # the address modulo ALIGNMENT
    device: Any = None
    buffer: int = 0  # it lies in this one of a call's Buffers,
    offset: int = 0  # this many bytes after that one's first element
    requires_grad: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def byte_strides(self) -> Sizes:
        size = self.dtype.itemsize
        return self.strides if size == 1 else tuple([stride * size for stride in self.strides])

    @property
    def bytes(self) -> int:
        """Of the distinct elements."""
        return self.dtype.itemsize * math.prod(self.distinct.shape)

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        return reach_of(self.shape, self.strides) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return self.is_empty or all(size == 1 or stride == dense for size, stride, dense in axes)

    @property
    def is_row_major(self) -> bool:
        return self.strides[-1] == 1 or self.shape[-1] == 1

    @property
    def is_column_major(self) -> bool:
        return self.strides[-2] == 1 and self.strides[-1] != 1

    def has_aligned_rows(self, alignment: int = ALIGNMENT) -> bool:
        """Whether every row is contiguous and starts at a multiple of `alignment` bytes."""
        pitch = math.gcd(*self.strides[:-1]) * self.dtype.itemsize
        return self.is_row_major and not (self.misalignment % alignment or pitch % alignment)

    @property
    def has_aligned_quads(self) -> bool:
        """Whether any four neighbours in a row, from a multiple of 4 on, are one aligned vector."""
        return self.shape[-1] % 4 == 0 and self.has_aligned_rows(4 * self.dtype.itemsize)

    # Views, as torch has them.

    def as_strided(self, shape: Sizes, strides: Sizes, skipped: int = 0) -> "Layout":
        """It starts `skipped` elements later."""
        _, _, dtype, misalignment, device, buffer, offset, requires_grad = self
        if skipped:
            shift = skipped * dtype.itemsize
            misalignment, offset = (misalignment + shift) % ALIGNMENT, offset + shift
        return _new(Layout, (shape, strides, dtype, misalignment, device, buffer, offset, requires_grad))

    @property
    def mT(self) -> "Layout":  # noqa: N802
        shape, strides = self.shape, self.strides
        return self.as_strided((*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], strides[-2]))

    @property
    def distinct(self) -> "Layout":
        """Without what expanding repeats."""
        sizes = [size if stride else min(size, 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.as_strided(tuple(sizes), self.strides)

    def permute(self, *axes: int) -> "Layout":
        return self.as_strided(tuple(self.shape[i] for i in axes), tuple(self.strides[i] for i in axes))

    def unsqueeze(self, axis: int) -> "Layout":
        i = axis % (self.ndim + 1)
        return self.as_strided((*self.shape[:i], 1, *self.shape[i:]), (*self.strides[:i], 0, *self.strides[i:]))

    def narrow(self, axis: int, start: int, stop: int) -> "Layout":
        shape = list(self.shape)
        shape[axis] = max(min(stop, shape[axis]) - start, 0)
        return self.as_strided(tuple(shape), self.strides, start * self.strides[axis])

    def select(self, index: int) -> "Layout":
        """In the first axis."""
        return self.as_strided(self.shape[1:], self.strides[1:], index * self.strides[0])

    def expand(self, batch: Sizes) -> "Layout":
        """Its matrices, broadcast to these batch axes."""
        if batch == self.shape[:-2]:
            return self
        own = [stride * (size != 1) for size, stride in zip(self.shape[:-2], self.strides, strict=False)]
        return self.as_strided((*batch, *self.shape[-2:]), (*[0] * (len(batch) - len(own)), *own, *self.strides[-2:]))

    @property
    def matrices(self) -> "Layout":
        """As a back end takes it. It has at most three axes."""
        (batch, rows, columns), (across_batch, down, across) = (1, 1, *self.shape)[-3:], (0, 0, *self.strides)[-3:]
        strides = across_batch * (batch != 1), down * (rows != 1), across * (columns != 1)
        return self.as_strided((batch, rows, columns), strides)

    def folded(self, row_axes: int = 1) -> "Layout | None":
        """As `matrices`, with rows made of `row_axes` axes and a batch of the rest, if its strides allow that."""
        if row_axes == 1 and len(self.shape) <= 3:
            return self.matrices
        parts = slice(-1 - row_axes), slice(-1 - row_axes, -1), slice(-1, None)
        strides: list[Any] = [_folded_stride(self.shape[part], self.strides[part]) for part in parts]
        sizes = tuple(math.prod(self.shape[part]) for part in parts)
        return None if None in strides else self.as_strided(sizes, tuple(strides))

    def tensor(self, buffers: Buffers) -> Tensor:
        """The view that it describes, without a gradient."""
        base = buffers[self.buffer].detach() if self.requires_grad else buffers[self.buffer]
        if base.dtype != self.dtype:  # the workspace's bytes
            base = base.view(self.dtype)
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset // self.dtype.itemsize)


def layout_of(tensor: Tensor, buffer: int = 0) -> Layout:
    misalignment, requires_grad = tensor.data_ptr() % ALIGNMENT, tensor.requires_grad and torch.is_grad_enabled()
    shape = tuple(tensor.shape)
    return _new(Layout, (shape, tensor.stride(), tensor.dtype, misalignment, tensor.device, buffer, 0, requires_grad))


def plain_layout(tensor: Tensor) -> Layout:
    return layout_of(tensor).matrices


def reach_of(shape: Sizes, strides: Sizes) -> int:
    """The elements from a tensor's first to the end of its last."""
    return 0 if 0 in shape else 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


def _folded_stride(shape: Sizes, strides: Sizes) -> int | None:
    """The stride with which these axes read as one, if there is any."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    if any(outer[1] != inner[0] * inner[1] for outer, inner in itertools.pairwise(axes)):
        return None
    return axes[-1][1] if axes else 0


def contiguous_strides(shape: Sequence[int]) -> Sizes:
    strides = [1] if shape else []
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * max(size, 1))
    return tuple(strides)


def padded_strides(shape: Sequence[int], dtype: torch.dtype) -> Sizes:
    """Row-major strides under which every row is aligned."""
    return contiguous_strides((*shape[:-1], round_up(shape[-1], ALIGNMENT // dtype.itemsize)))
