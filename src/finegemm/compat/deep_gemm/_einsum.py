"""The einsums, and the hyper-connection product."""

from typing import Any

import torch
from torch import Tensor

from finegemm.compat.deep_gemm._arguments import Pair, check_axes, entry, operand, refuse, rows_per_scale
from finegemm.compat.deep_gemm._dense import multiply
from finegemm.ops.checks import HALVES, check_device, check_tensor
from finegemm.ops.matmul import matmul

_EXPRESSIONS = "bhr,hdr->bhd", "bhd,hdr->bhr", "bmk,bnk->mn"


def _for_each_head(a: Any, b: Any, d: Tensor, c: Tensor | None) -> None:
    """`a` and `b` have their heads first already."""
    check_axes(3, a=a, b=b, d=d, **{} if c is None else {"c": c})
    if a.shape[0] != b.shape[0]:
        raise ValueError(f"a has {a.shape[0]} heads and b {b.shape[0]}; expected as many in both")
    multiply(a, b, d.transpose(0, 1), None if c is None else c.transpose(0, 1))


@entry
def einsum(expr: str, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, use_cublaslt: bool = False) -> None:
    if expr not in _EXPRESSIONS:
        raise ValueError(f"expr is {expr!r}; expected one of {', '.join(_EXPRESSIONS)}")
    check_axes(3, a=a, b=b)
    if expr != "bmk,bnk->mn":
        return _for_each_head(a.transpose(0, 1), b.mT if expr == "bhr,hdr->bhd" else b, d, c)
    if a.shape[::2] != b.shape[::2]:
        raise ValueError(f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}; their first and last axes must match")
    check_axes(2, d=d)
    multiply(a.transpose(0, 1).flatten(1), b.transpose(0, 1).flatten(1).mT, d, c)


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
    if expr != _EXPRESSIONS[0]:
        raise ValueError(f"expr is {expr!r}; expected {_EXPRESSIONS[0]}")
    a_rows, b_rows = rows_per_scale(recipe, None, None)
    check_axes(3, **{"a's data": a[0], "a's scales": a[1]})
    left = operand("a", [part.transpose(0, 1) for part in a], a_rows, 1)
    _for_each_head(left, operand("b", b, b_rows, 128).mT, d, c)


@entry
def tf32_hc_prenorm_gemm(a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None = None) -> None:
    """d = a @ b.mT, and sqr_sum = each row's sum of squares. With num_splits, both for that many ranges of K."""
    check_axes(2, a=a, b=b)
    check_tensor("a", a, HALVES)
    if a.shape[1] != b.shape[1]:
        raise ValueError(f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}; their rows must be equally long")
    if num_splits is not None and num_splits < 1:
        raise ValueError(f"num_splits is {num_splits}; expected at least 1, or None")
    splits = () if num_splits is None else (num_splits,)
    for name, value, shape in (
        ("b", b, None),
        ("d", d, (*splits, len(a), len(b))),
        ("sqr_sum", sqr_sum, (*splits, len(a))),
    ):
        check_tensor(name, value, (torch.float32,))
        check_device(name, value, "a", a)
        if shape and value.shape != shape:
            raise ValueError(f"{name} has shape {tuple(value.shape)}; expected {shape}")

    ranges = (x.tensor_split(num_splits or 1, 1) for x in (a.float(), b))
    results = (x if splits else x[None] for x in (d, sqr_sum))
    for left, right, product, squares in zip(*ranges, *results, strict=True):
        matmul(left, right.mT, out=product)
        squares.copy_(left.square().sum(1))
