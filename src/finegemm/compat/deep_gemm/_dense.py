"""Dense products."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from finegemm.base.integers import ceil_div
from finegemm.base.options import Settings
from finegemm.base.quantized import FP8
from finegemm.compat.deep_gemm._arguments import (
    Pair,
    Rows,
    check_axes,
    entry,
    integers,
    named,
    operand,
    parts,
    refuse,
    rows_per_scale,
)
from finegemm.compat.deep_gemm._routes import Route, into_d, routed
from finegemm.ops import prepared

LAYOUTS = "nt", "nn", "tn", "tt"


@routed
def _dense(
    d: Tensor,
    c: Tensor | None,
    a: Tensor,
    a_scales: Tensor | None,
    b: Tensor,
    b_scales: Tensor | None,
    rows: Rows,
    layout: str,
    batch_invariant: bool,
    settings: Settings,
) -> Route:
    check_axes(2, d=d)
    left = operand("a", a, a_scales, rows[0], 2, layout[0] == "t")
    right = operand("b", b, b_scales, rows[1], 2, layout[1] == "n").mT
    settings = settings._replace(batch_invariant=batch_invariant or settings.batch_invariant)
    return into_d(prepared.dense(left, right, d, c is not None, settings), d, c, a, a_scales, b, b_scales)


def _fp8_gemm(layout: str) -> Callable[..., None]:
    a_k_axis, b_k_axis = -2 if layout[0] == "t" else -1, -2 if layout[1] == "n" else -1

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
        tensors = d, c, *parts("a", a, a_k_axis), *parts("b", b, b_k_axis)
        _dense(tensors, rows_per_scale(recipe, recipe_a, recipe_b), layout, False)

    return named(f"fp8_gemm_{layout}", gemm)


def _unit_scales(x: Tensor) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=x.device).expand([ceil_div(size, 128) for size in x.shape])


def _unscaled_gemm(family: str, layout: str) -> Callable[..., None]:
    batch_invariant = (family, layout) == ("bf16", "nn")  # SGLang's batch-invariant mode relies on this one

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
        if family == "cublaslt" and all(isinstance(x, Tensor) and x.dtype == FP8 for x in (a, b)):
            _dense((d, c, a, _unit_scales(a), b, _unit_scales(b)), (128, 128), layout, False)
        else:
            _dense((d, c, a, None, b, None), (None, None), layout, batch_invariant)

    return named(f"{family}_gemm_{layout}", gemm)


fp8_gemm_nt, fp8_gemm_nn, fp8_gemm_tn, fp8_gemm_tt = map(_fp8_gemm, LAYOUTS)
bf16_gemm_nt, bf16_gemm_nn, bf16_gemm_tn, bf16_gemm_tt = (_unscaled_gemm("bf16", layout) for layout in LAYOUTS)
cublaslt_gemm_nt, cublaslt_gemm_nn, cublaslt_gemm_tn, cublaslt_gemm_tt = (
    _unscaled_gemm("cublaslt", layout) for layout in LAYOUTS
)


@routed
def _gapped(
    d: Tensor,
    c: None,
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    rows: Rows,
    head_splits: tuple[int, int, int],
    settings: Settings,
) -> Route:
    check_axes(2, d=d)
    if len(head_splits) != 3:
        raise TypeError(f"head_splits is {head_splits}; expected three ints")
    left, right = operand("a", a, a_scales, rows[0], 2), operand("b", b, b_scales, rows[1], 2).mT
    return into_d(prepared.gapped(left, right, d, head_splits, settings), d, c, a, a_scales, b, b_scales)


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
    _gapped((d, None, *parts("a", a), *parts("b", b)), rows_per_scale(recipe), integers("head_splits", head_splits))
