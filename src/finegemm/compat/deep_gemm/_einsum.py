"""The einsums, and the hyper-connection product."""

from typing import Any

import torch
from torch import Tensor

from finegemm.base.options import Settings
from finegemm.compat.deep_gemm._arguments import Pair, Rows, check_axes, entry, operand, parts, refuse, rows_per_scale
from finegemm.compat.deep_gemm._routes import Action, Route, into_d, routed
from finegemm.ops import prenorm, prepared
from finegemm.ops.aliasing import check_distinct_elements, overlap_check
from finegemm.ops.calls import pinned
from finegemm.ops.checks import check_shape

_EXPRESSIONS = "bhr,hdr->bhd", "bhd,hdr->bhr", "bmk,bnk->mn"


@routed
def _einsum(
    d: Tensor,
    c: Tensor | None,
    a: Tensor,
    a_scales: Tensor | None,
    b: Tensor,
    b_scales: Tensor | None,
    rows: Rows,
    expr: str,
    settings: Settings,
) -> Route:
    known = _EXPRESSIONS if a_scales is None else _EXPRESSIONS[:1]
    if expr not in known:
        raise ValueError(f"expr is {expr!r}; expected {' or '.join(known)}")
    check_axes(3, a=a, b=b, **{} if a_scales is None else {"a's scales": a_scales})
    check_axes(2 if expr == "bmk,bnk->mn" else 3, d=d)
    if expr == "bmk,bnk->mn":
        run = prepared.batch_sum(a, b, d, c is not None, settings)
    else:
        check_shape("b", b, (a.shape[1], None, None), "a", a)
        left = operand("a", a.transpose(0, 1), None if a_scales is None else a_scales.transpose(0, 1), rows[0], 3)
        right = operand("b", b, b_scales, rows[1], 3, expr == "bhd,hdr->bhr").mT
        if a_scales is None and d.is_cuda:  # callers expect the bits of torch.einsum, which sums K in order
            settings = settings._replace(batch_invariant=True)
        run = prepared.dense(left, right, d.transpose(0, 1), c is not None, settings)
    return into_d(run, d, c, a, a_scales, b, b_scales)


@entry
def einsum(
    expr: str,
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    use_cublaslt: bool = False,
    epilogue: Any = None,
) -> None:
    refuse(epilogue=epilogue)
    _einsum((d, c, a, None, b, None), (None, None), expr)


@entry
def fp8_einsum(
    expr: str,
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Any = (1, 128, 128),
    epilogue: Any = None,
    use_128x4_sfd_layout: bool = False,
) -> None:
    refuse(epilogue=epilogue, use_128x4_sfd_layout=use_128x4_sfd_layout)
    _einsum((d, c, *parts("a", a), *parts("b", b)), rows_per_scale(recipe), expr)


@routed
def _prenorm(a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None, settings: Settings) -> Route:
    run = prenorm.prepare(a, b, d, sqr_sum, num_splits, settings)
    check_distinct_elements("d", d)
    check_distinct_elements("sqr_sum", sqr_sum)
    check_d = overlap_check("d", d, {"a": a, "b": b, "sqr_sum": sqr_sum})
    check_sums = overlap_check("sqr_sum", sqr_sum, {"a": a, "b": b})

    def route(a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor) -> Action:
        check_d(d, a, b, sqr_sum)
        check_sums(sqr_sum, a, b)
        multiply = pinned(run, a, b, d, sqr_sum)

        def action(*tensors: Tensor) -> None:
            multiply(*tensors)
            torch.autograd.graph.increment_version(tensors[2:])

        return action

    return route


@entry
def tf32_hc_prenorm_gemm(a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None = None) -> None:
    """d = a @ b.mT, and sqr_sum = each row's sum of squares. With num_splits, both for that many ranges of K."""
    _prenorm((a, b, d, sqr_sum), num_splits)
