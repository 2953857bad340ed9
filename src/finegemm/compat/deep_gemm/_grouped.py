"""Products whose groups cut the rows, in DeepGEMM's padded layouts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from finegemm.backends.interface import Epilogue, Form
from finegemm.base.layout import Layout
from finegemm.compat.deep_gemm._arguments import (
    Blocks,
    Pair,
    blocks_of,
    check_axes,
    either,
    entry,
    named,
    parts,
    refuse,
)
from finegemm.compat.deep_gemm._knobs import knobs
from finegemm.compat.deep_gemm._operands import operand
from finegemm.compat.deep_gemm._operations import check_product, into_d, operation, product_of, submit_grouped
from finegemm.compat.deep_gemm.utils.layout import get_mk_alignment_for_contiguous_layout
from finegemm.ops.checks import check_shape
from finegemm.ops.dispatch.plan import Plan


@operation(tensors=6)
def _rows(
    plan: Plan,
    d: Layout,
    a: Layout,
    a_scales: Layout | None,
    b: Layout,
    b_scales: Layout | None,
    grouped_layout: Layout,
    blocks: Blocks,
    layout: str,
    form: Form,
    alignment: int,
) -> None:
    axes = 3 if form == "counts" else 2
    check_axes(axes, "d", d)
    left = operand(plan, "a", a, a_scales, blocks[0], axes)
    right = operand(plan, "b", b, b_scales, blocks[1], 3, layout == "nn").mT
    check_product(left, right, d, (*left.shape[:-1], right.shape[-1]))
    if form == "counts":
        check_shape("a", left, (right.shape[0], None, None), "b", right)
    into_d(plan, d, None, left, right, grouped_layout)
    submit_grouped(plan, product_of(left, right, d, Epilogue()), grouped_layout, form, alignment)


def _contiguous_form(use_psum_layout: bool, expected_m: int | None, epilogue: Any) -> tuple[Form, int]:
    if epilogue is not None:
        refuse(epilogue=epilogue)
    if expected_m is not None and not hasattr(expected_m, "__index__"):  # SGLang's nn forms have `epilogue` there
        refuse(epilogue=expected_m)
    if expected_m is not None and not use_psum_layout:
        raise ValueError("expected_m_for_psum_layout is given, but use_psum_layout is False")
    return "ends" if use_psum_layout else "labels", get_mk_alignment_for_contiguous_layout()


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
        groups = either("grouped_layout", grouped_layout, "m_indices", m_indices)
        tensors = d, *parts("a", a), *parts("b", b), groups
        form = _contiguous_form(use_psum_layout, expected_m_for_psum_layout, epilogue)
        _rows(tensors, (blocks_of(recipe, recipe_a, recipe_b), layout, *form), knobs)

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
        groups = either("grouped_layout", grouped_layout, "m_indices", m_indices)
        form = _contiguous_form(use_psum_layout, expected_m_for_psum_layout, epilogue)
        _rows((d, a, None, b, None, groups), ((None, None), layout, *form), knobs)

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
    if epilogue is not None or enable_overlap is not False or signal is not None:
        refuse(epilogue=epilogue, enable_overlap=enable_overlap, signal=signal)
    tensors = d, *parts("a", a), *parts("b", b), masked_m
    _rows(tensors, (blocks_of(recipe, recipe_a, recipe_b), "nt", "counts", 1), knobs)


@entry
def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = "nk", epilogue: Any = None
) -> None:
    refuse(epilogue=epilogue)
    _rows((d, a, None, b, None, masked_m), ((None, None), "nt", "counts", 1), knobs)
