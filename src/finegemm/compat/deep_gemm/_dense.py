"""Dense products."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from finegemm.base.quantized import FP8, Quantized
from finegemm.compat.deep_gemm._arguments import Pair, check_axes, entry, named, operands, refuse, start_from
from finegemm.compat.deep_gemm._knobs import settings
from finegemm.ops.checks import check_matmul
from finegemm.ops.matmul import matmul

LAYOUTS = "nt", "nn", "tn", "tt"


def multiply(a: Tensor | Quantized, b: Tensor | Quantized, d: Tensor, c: Tensor | None, **changes: Any) -> None:
    """d = c + a @ b."""
    accumulate = start_from(c, d, lambda: check_matmul(a, b, d, None, None, True, False))
    matmul(a, b, out=d, accumulate=accumulate, **settings | changes)


def _fp8_gemm(layout: str) -> Callable[..., None]:
    def gemm(
        a: Pair,
        b: Pair,
        d: Tensor,
        c: Tensor | None = None,
        recipe: Any = None,
        recipe_a: Any = None,
        recipe_b: Any = None,
        compiled_dims: str = "nk",
        disable_ue8m0_cast: bool = False,
        alpha: Any = None,
        epilogue: Any = None,
    ) -> None:
        refuse(alpha=alpha, epilogue=epilogue)
        left, right = operands(a, b, recipe, recipe_a, recipe_b, layout=layout)
        check_axes(2, a=left, b=right, d=d)
        multiply(left, right, d, c)

    return named(f"fp8_gemm_{layout}", gemm)


def _with_unit_scales(x: Tensor) -> Tensor | Quantized:
    if x.dtype != FP8:
        return x
    return Quantized(x, torch.ones((), device=x.device).expand([(size + 127) // 128 for size in x.shape]))


def _unscaled_gemm(family: str, layout: str) -> Callable[..., None]:
    # SGLang's batch-invariant mode relies on this one.
    changes = {"batch_invariant": True} if (family, layout) == ("bf16", "nn") else {}

    def gemm(
        a: Tensor,
        b: Tensor,
        d: Tensor,
        c: Tensor | None = None,
        compiled_dims: str = "nk",
        alpha: Any = None,
        epilogue: Any = None,
    ) -> None:
        refuse(alpha=alpha, epilogue=epilogue)
        check_axes(2, a=a, b=b, d=d)
        left, right = a.mT if layout[0] == "t" else a, b.mT if layout[1] == "t" else b
        if family == "cublaslt" and a.dtype == b.dtype:
            return multiply(_with_unit_scales(left), _with_unit_scales(right), d, c)
        multiply(left, right, d, c, **changes)

    return named(f"{family}_gemm_{layout}", gemm)


fp8_gemm_nt, fp8_gemm_nn, fp8_gemm_tn, fp8_gemm_tt = map(_fp8_gemm, LAYOUTS)
bf16_gemm_nt, bf16_gemm_nn, bf16_gemm_tn, bf16_gemm_tt = (_unscaled_gemm("bf16", layout) for layout in LAYOUTS)
cublaslt_gemm_nt, cublaslt_gemm_nn, cublaslt_gemm_tn, cublaslt_gemm_tt = (
    _unscaled_gemm("cublaslt", layout) for layout in LAYOUTS
)


@entry
def fp8_gemm_nt_skip_head_mid(
    a: Pair,
    b: Pair,
    d: Tensor,
    head_splits: tuple[int, int, int],
    recipe: Any = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Each head's columns go to the two ends of its slot in `d`, and those between are untouched."""
    left, right = operands(a, b, recipe, None, None)
    check_axes(2, a=left, b=right, d=d)
    first, middle, last = head_splits
    (rows, _), columns = left.shape, right.shape[1]
    if min(head_splits) < 0 or first + last == 0 or columns % (first + last):
        raise ValueError(f"head_splits is {head_splits}; its first and last must add up to a divisor of N = {columns}")
    heads = columns // (first + last)
    if d.shape != (rows, heads * sum(head_splits)) or d.device != left.device:
        raise ValueError(
            f"d has shape {tuple(d.shape)} on {d.device}; expected {(rows, heads * sum(head_splits))} on {left.device}"
        )
    product = matmul(left, right, out_dtype=d.dtype, **settings).view(rows, heads, first + last)
    slots = d.unflatten(1, (heads, sum(head_splits)))
    slots[..., :first], slots[..., first + middle :] = product.split((first, last), -1)
