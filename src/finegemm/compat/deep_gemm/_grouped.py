"""Grouped products, in DeepGEMM's padded layouts."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from finegemm.base.groups import sorted_by_group
from finegemm.base.notices import warn_once
from finegemm.base.quantized import Quantized
from finegemm.compat.deep_gemm._arguments import (
    Pair,
    check_axes,
    either,
    entry,
    named,
    operands,
    refuse,
    rows_per_scale,
    start_from,
)
from finegemm.compat.deep_gemm._knobs import settings
from finegemm.compat.deep_gemm.utils.layout import get_mk_alignment_for_contiguous_layout
from finegemm.ops.checks import INDEX_TYPES, check_device, check_matmul, check_tensor
from finegemm.ops.grouped_checks import check_grouped_mm
from finegemm.ops.grouped_mm import grouped_mm
from finegemm.ops.matmul import matmul
from finegemm.ops.moe import rows_of

Operand = Tensor | Quantized


def _check_layout(layout: Tensor, length: int, what: str, d: Tensor) -> None:
    check_tensor("grouped_layout", layout, INDEX_TYPES)
    check_device("grouped_layout", layout, "d", d)
    if layout.shape != (length,):
        raise ValueError(f"grouped_layout has shape {tuple(layout.shape)}; expected ({length},), one for each {what}")


def _contiguous(a: Operand, b: Operand, d: Tensor, layout: Tensor, prefix_sums: bool, expected_m: int | None) -> None:
    check_axes(2, a=a, d=d)
    check_axes(3, b=b)
    rows, count, alignment = a.shape[0], b.shape[0], get_mk_alignment_for_contiguous_layout()
    if prefix_sums:
        _check_layout(layout, count, "group", d)
        grouped_mm(a, b, offs=(layout + (alignment - 1)) // alignment * alignment, out=d, **settings)
        return
    if expected_m is not None:
        raise ValueError("expected_m_for_psum_layout is given, but use_psum_layout is False")
    _check_layout(layout, rows, "row", d)
    if d.is_cuda:
        warn_once("the contiguous layout is copied to sort its groups; use_psum_layout=True is not")
    # A run's first entry decides for all of it, and the runs may come in any order.
    order, ends = sorted_by_group(layout[::alignment].repeat_interleave(alignment)[:rows], count)
    check_grouped_mm(a, b, ends, None, d, None, None, False, False)
    d.index_copy_(0, order, grouped_mm(rows_of(a, order), b, offs=ends, out_dtype=d.dtype, **settings))


def _fp8_contiguous(layout: str) -> Callable[..., None]:
    def gemm(
        a: Pair,
        b: Pair,
        d: Tensor,
        grouped_layout: Tensor | None = None,
        recipe: Any = None,
        recipe_a: Any = None,
        recipe_b: Any = None,
        compiled_dims: str = "nk",
        disable_ue8m0_cast: bool = False,
        use_psum_layout: bool = False,
        ensure_zero_padding: bool = True,
        expected_m_for_psum_layout: int | None = None,
        epilogue: Any = None,
        *,
        m_indices: Tensor | None = None,
    ) -> None:
        refuse(epilogue=epilogue)
        groups = either("grouped_layout", grouped_layout, "m_indices", m_indices)
        left, right = operands(a, b, recipe, recipe_a, recipe_b, layout=layout)
        _contiguous(left, right, d, groups, use_psum_layout, expected_m_for_psum_layout)

    return named(f"m_grouped_fp8_gemm_{layout}_contiguous", gemm)


def _bf16_contiguous(layout: str) -> Callable[..., None]:
    def gemm(
        a: Tensor,
        b: Tensor,
        d: Tensor,
        grouped_layout: Tensor | None = None,
        compiled_dims: str = "nk",
        use_psum_layout: bool = False,
        ensure_zero_padding: bool = True,
        expected_m_for_psum_layout: int | None = None,
        epilogue: Any = None,
        *,
        m_indices: Tensor | None = None,
    ) -> None:
        refuse(epilogue=epilogue)
        groups = either("grouped_layout", grouped_layout, "m_indices", m_indices)
        check_axes(3, b=b)
        _contiguous(a, b.mT if layout == "nt" else b, d, groups, use_psum_layout, expected_m_for_psum_layout)

    return named(f"m_grouped_bf16_gemm_{layout}_contiguous", gemm)


m_grouped_fp8_gemm_nt_contiguous, m_grouped_fp8_gemm_nn_contiguous = map(_fp8_contiguous, ("nt", "nn"))
m_grouped_bf16_gemm_nt_contiguous, m_grouped_bf16_gemm_nn_contiguous = map(_bf16_contiguous, ("nt", "nn"))


@entry
def m_grouped_fp8_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Any = None,
    recipe_a: Any = None,
    recipe_b: Any = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    epilogue: Any = None,
    *,
    enable_overlap: bool = False,
    max_block_n: int | None = None,
    signal: Tensor | None = None,
) -> None:
    """The last three are SGLang's. Its overlap mode waits for signals that our kernels do not send."""
    refuse(epilogue=epilogue, enable_overlap=enable_overlap, signal=signal)
    check_axes(3, d=d)
    grouped_mm(*operands(a, b, recipe, recipe_a, recipe_b), counts=masked_m, out=d, **settings)


@entry
def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = "nk", epilogue: Any = None
) -> None:
    refuse(epilogue=epilogue)
    check_axes(3, b=b, d=d)
    grouped_mm(a, b.mT, counts=masked_m, out=d, **settings)


def _k_sizes(sizes: Sequence[int], layout: Tensor, d: Tensor, use_psum_layout: bool) -> list[int]:
    refuse(use_psum_layout=use_psum_layout)
    check_axes(3, d=d)
    _check_layout(layout, len(d), "matrix of d", d)
    if len(sizes) != len(d) or any(size < 0 for size in sizes):
        raise ValueError(f"ks_cpu is {list(sizes)}; expected a size for each of d's {len(d)} matrices")
    return list(sizes)


def _k_groups(name: str, pair: Pair, rows: int, sizes: list[int], flat: bool) -> list[Quantized]:
    """Each group's [rows, K]. Flat data holds those matrices one after another, and other data is [all K, rows]."""
    (data, scales), total = pair, sum(sizes)
    shapes = ((data.numel(),) if flat else tuple(data.shape)), tuple(scales.shape)
    expected = ((rows * total,), (rows, total // 128)) if flat else ((total, rows), (total // 128, rows))
    if shapes != expected:
        raise ValueError(f"{name}'s data and scales have shapes {shapes}; expected {expected}")
    groups = []
    for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
        values = data.reshape(-1)[rows * start : rows * end].view(rows, end - start) if flat else data[start:end].mT
        groups.append(Quantized(values, (scales if flat else scales.mT)[:, start // 128 : end // 128], (1, 128)))
    return groups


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
        *,
        ks: Sequence[int] | None = None,
        ks_tensor: Tensor | None = None,
    ) -> None:
        on_device = either("grouped_layout", grouped_layout, "ks_tensor", ks_tensor)
        sizes = _k_sizes(either("ks_cpu", ks_cpu, "ks", ks), on_device, d, use_psum_layout)
        if rows_per_scale(recipe, None, None) not in ((1, 1), (None, None)) or any(size % 128 for size in sizes):
            raise ValueError(f"recipe is {recipe} and ks_cpu {sizes}; expected (1, 1, 128) and multiples of 128")
        lefts = _k_groups("a", a, d.shape[1], sizes, flat=layout == "nt")
        rights = _k_groups("b", b, d.shape[2], sizes, flat=layout == "nt")
        products = [(left, right.mT, out) for left, right, out in zip(lefts, rights, d, strict=True)]
        accumulate = start_from(c, d, lambda: [check_matmul(*each, None, None, True, False) for each in products])
        for left, right, out in products:
            matmul(left, right, out=out, accumulate=accumulate, **settings)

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
    *,
    ks: Sequence[int] | None = None,
    ks_tensor: Tensor | None = None,
) -> None:
    on_device = either("grouped_layout", grouped_layout, "ks_tensor", ks_tensor)
    sizes = _k_sizes(either("ks_cpu", ks_cpu, "ks", ks), on_device, d, use_psum_layout)
    check_axes(2, a=a, b=b)
    if sum(sizes) != len(a):
        raise ValueError(f"ks_cpu adds up to {sum(sizes)}; expected a's {len(a)} rows")
    ends = on_device.cumsum(0)
    accumulate = start_from(c, d, lambda: check_grouped_mm(a.mT, b, ends, None, d, None, None, True, False))
    grouped_mm(a.mT, b, offs=ends, out=d, accumulate=accumulate, **settings)
