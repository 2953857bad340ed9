"""Stand-ins for torch's products."""

from typing import Any

import torch
from torch import Tensor

from finegemm.base import options
from finegemm.ops import high_precision
from finegemm.ops.checks import HIGH_PRECISION, are_ordinary, product_shape
from finegemm.ops.emulation import choice as emulation
from finegemm.ops.matmul import matmul

SMALLEST_PRODUCT = 1 << 21  # M * N * K


def _is_wanted(a: Any, b: Any, *others: Any) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.ndim >= 2 and b.ndim >= 2):
        return False
    if a.dtype == torch.float32 and torch.is_autocast_enabled("cuda" if a.is_cuda else "cpu"):
        return False
    if a.dtype not in HIGH_PRECISION or b.is_nested or a.numel() * b.shape[-1] < SMALLEST_PRODUCT:
        return False
    if not are_ordinary(a, b, *others):
        return False
    try:
        product_shape(a.shape, b.shape)
    except ValueError:
        return False
    (m, n, k), settings = high_precision.sides(a, b), options.current()
    return (
        m * n * k >= SMALLEST_PRODUCT
        and emulation.may_emulate(m, n, k, a.device, settings)
        and not isinstance(emulation.choice_for(m, n, k, a.dtype, a.device, settings), str)
    )


def _product(a: Any, b: Any, out: Any, bias: Tensor | None = None) -> Tensor | None:
    if not _is_wanted(a, b, *(x for x in (out, bias) if x is not None)):
        return None
    try:
        return matmul(a, b, out=out, bias=bias)
    except ValueError:  # nothing was written, and torch may have a use for that `out`
        return None


def _has_axes(count: int, *values: Any) -> bool:
    return all(isinstance(x, Tensor) and x.ndim == count for x in values)


def _matmul(input: Any, other: Any, *, out: Any = None) -> Tensor | None:
    return _product(input, other, out)


def _mm(input: Any, mat2: Any, *, out: Any = None) -> Tensor | None:
    return _product(input, mat2, out) if _has_axes(2, input, mat2) else None


def _bmm(input: Any, mat2: Any, *, out: Any = None) -> Tensor | None:
    return _product(input, mat2, out) if _has_axes(3, input, mat2) and len(input) == len(mat2) else None


def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    return _product(input, weight.mT, None, bias) if _has_axes(2, weight) else None


def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1, out: Any = None) -> Tensor | None:
    if not (_has_axes(2, mat1, mat2) and _is_wanted(mat1, mat2, input) and {type(beta), type(alpha)} <= {int, float}):
        return None
    shape = len(mat1), mat2.shape[1]
    if beta == alpha == 1 and input.shape == shape[1:]:
        return _product(mat1, mat2, out, input)
    sides = zip(input.shape[::-1], shape[::-1], strict=False)
    broadcasts = input.ndim <= 2 and all(own in (1, size) for own, size in sides)
    if not broadcasts or alpha == 0:  # torch then ignores NaN in the matrices
        return None
    result = matmul(mat1, mat2)
    if alpha != 1:
        result = result * alpha
    return torch.add(result, input if beta else 0, alpha=beta, out=out)


REPLACED: dict[Any, tuple[Any, ...]] = {
    _matmul: (torch.matmul, torch.linalg.matmul, Tensor.matmul, Tensor.__matmul__),
    _mm: (torch.mm, Tensor.mm),
    _bmm: (torch.bmm, Tensor.bmm),
    _addmm: (torch.addmm, Tensor.addmm),
    _linear: (torch.nn.functional.linear,),
}
