"""Products whose groups cut K, as weight gradients do."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from finegemm.backends.interface import Epilogue
from finegemm.base.formats import ROW_BLOCK
from finegemm.base.layout import Layout
from finegemm.compat.deep_gemm._arguments import (
    Pair,
    blocks_of,
    check_axes,
    either,
    entry,
    group_sizes,
    named,
    parts,
    refuse,
)
from finegemm.compat.deep_gemm._knobs import knobs
from finegemm.compat.deep_gemm._operands import operand
from finegemm.compat.deep_gemm._operations import check_product, into_d, operation, product_of, submit_grouped
from finegemm.ops.dispatch.plan import Plan
from finegemm.ops.indexer import FP4_TYPES


def _as_matrix(name: str, flat: Layout, rows: int, total: int) -> Layout:
    if math.prod(flat.shape) != rows * total or not flat.is_contiguous:
        raise ValueError(f"{name} has shape {flat.shape}; expected {rows} x {total} contiguous values")
    return flat.as_strided((rows, total), (total, 1))


@operation(tensors=7)
def _sums(
    plan: Plan,
    d: Layout,
    c: Layout | None,
    a: Layout,
    a_scales: Layout | None,
    b: Layout,
    b_scales: Layout | None,
    grouped_layout: Layout,
    flat: bool,
    count: int,
    total: int,
    in_place: bool = False,
) -> None:
    """The host's sizes only have to fit the operands. The kernel reads those on the device."""
    check_axes(3, "d", d)
    for name, data in ("a", a), ("b", b):
        if a_scales and getattr(data, "dtype", None) in FP4_TYPES:
            raise NotImplementedError(f"{name} is {data.dtype}, so FP4, which no K-grouped product takes; use FP8")
    c = d if in_place else c
    left, right = (
        operand(plan, name, _as_matrix(name, data, rows, total) if flat else data, scales, ROW_BLOCK, 2, not flat)
        for name, data, scales, rows in (("a", a, a_scales, d.shape[1]), ("b", b, b_scales, d.shape[2]))
    )
    if (count, total) != (d.shape[0], left.shape[1]):
        raise ValueError(f"ks_cpu has {count} sizes that add up to {total}; expected {d.shape[0]} and {left.shape[1]}")
    check_product(left, right.mT, d, (count, left.shape[0], right.shape[0]))
    into_d(plan, d, c, left, right, grouped_layout)
    job = product_of(left, right.mT, d, Epilogue(None, c is not None))
    submit_grouped(plan, job, grouped_layout, "sizes", 128 if a_scales else 1, flat)


def _fp8_k_grouped(layout: str) -> Callable[..., None]:
    def gemm(
        a: Pair,
        b: Pair,
        d: Tensor,
        ks_cpu: Sequence[int] | None = None,
        grouped_layout: Tensor | None = None,
        c: Tensor | None = None,
        recipe: Any = (1, 1, 128),
        compiled_dims: str = "mn",
        use_psum_layout: bool = False,
        use_padded_sf_layout: bool = False,
        epilogue: Any = None,
        *,
        ks: Sequence[int] | None = None,
        ks_tensor: Tensor | None = None,
    ) -> None:
        if use_psum_layout is not False or use_padded_sf_layout is not False or epilogue is not None:
            refuse(use_psum_layout=use_psum_layout, use_padded_sf_layout=use_padded_sf_layout, epilogue=epilogue)
        if blocks_of(recipe) not in ((ROW_BLOCK, ROW_BLOCK), (None, None)):
            raise ValueError(f"recipe is {recipe}; expected (1, 1, 128)")
        on_device = either("grouped_layout", grouped_layout, "ks_tensor", ks_tensor)
        tensors = d, None if c is d else c, *parts("a", a), *parts("b", b), on_device
        sizes = group_sizes(either("ks_cpu", ks_cpu, "ks", ks), 128)
        _sums(tensors, (layout == "nt", len(sizes), sum(sizes), c is d), knobs)

    return named(f"k_grouped_fp8_gemm_{layout}_contiguous", gemm)


k_grouped_fp8_gemm_nt_contiguous, k_grouped_fp8_gemm_tn_contiguous = map(_fp8_k_grouped, ("nt", "tn"))


@entry
def k_grouped_bf16_gemm_tn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    ks_cpu: Sequence[int] | None = None,
    grouped_layout: Tensor | None = None,
    c: Tensor | None = None,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    epilogue: Any = None,
    *,
    ks: Sequence[int] | None = None,
    ks_tensor: Tensor | None = None,
) -> None:
    refuse(use_psum_layout=use_psum_layout, epilogue=epilogue)
    on_device = either("grouped_layout", grouped_layout, "ks_tensor", ks_tensor)
    sizes = group_sizes(either("ks_cpu", ks_cpu, "ks", ks), 1)
    _sums((d, None if c is d else c, a, None, b, None, on_device), (False, len(sizes), sum(sizes), c is d), knobs)
