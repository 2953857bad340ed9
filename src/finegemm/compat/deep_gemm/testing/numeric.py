"""Comparisons and sizes."""

from typing import Any

import torch
from torch import Tensor


def calc_diff(x: Tensor, y: Tensor) -> Tensor | float:
    """0 for equal tensors, and about half the squared relative error for close ones."""
    x, y = x.double(), y.double()
    norms = (x.square() + y.square()).sum()
    return 0.0 if norms == 0 else 1 - 2 * (x * y).sum() / norms


def count_bytes(*tensors: Any) -> int:
    return sum(count_bytes(*x) if isinstance(x, tuple | list) else x.nbytes for x in tensors if x is not None)


def assert_bitwise_equal(x: Tensor, y: Tensor, label: str = "") -> None:
    if (x.shape, x.dtype) != (y.shape, y.dtype):
        raise AssertionError(f"{label}: {x.dtype} {tuple(x.shape)} against {y.dtype} {tuple(y.shape)}")
    left, right = (tensor.flatten().contiguous().view(torch.uint8).view(-1, x.itemsize) for tensor in (x, y))
    if differences := int((left != right).any(1).sum()):
        raise AssertionError(f"{label}: {differences} of {x.numel()} elements differ in their bits")
