"""Runs a product: makes its operands readable by the copy engine, plans it and launches it."""

from collections.abc import Callable

import torch
from torch import Tensor

from finegemm.backends.hopper import device, planner
from finegemm.backends.hopper.launch import launcher
from finegemm.backends.hopper.plan import Problem
from finegemm.backends.hopper.tensor_maps import can_map
from finegemm.backends.interface import Operand, Prepared, Product
from finegemm.base.layout import ALIGNMENT, Layout, padded_strides
from finegemm.base.notices import warn_once
from finegemm.base.options import Settings
from finegemm.base.quantized import FP8

# Below this many elements a detour costs about a launch, which is not worth a warning.
NOTICEABLE_ELEMENTS = 1 << 18


def _readable(name: str, operand: Operand) -> tuple[Operand, Callable[[Tensor], Tensor] | None]:
    """The operand as the kernel can read it and, if that is a copy, the function that makes it."""
    source = operand.data
    if can_map(source) or (source.dtype != FP8 and can_map(source.mT)):
        return operand, None
    batch, rows, k = source.shape
    if source.bytes // source.dtype.itemsize >= NOTICEABLE_ELEMENTS:
        need = "its summed axis" if source.dtype == FP8 else "one of its last two axes"
        warn_once(
            f"matmul copies {name} on every call; give {need} stride 1, "
            "and align its other strides and its start to 16 bytes"
        )
    distinct = source._replace(shape=(batch if source.strides[0] else 1, rows, k))
    strides = padded_strides(distinct.shape, source.dtype)
    packed = Layout(source.shape, (strides[0] if source.strides[0] else 0, strides[1], 1), source.dtype)

    def repack(tensor: Tensor) -> Tensor:
        return torch.empty_strided(distinct.shape, strides, dtype=source.dtype, device=tensor.device).copy_(
            distinct.view(tensor)
        )

    return operand._replace(data=packed), repack


def _can_store_boxes(job: Product) -> bool:
    out = job.out
    if not can_map(out) or out.shape[2] * out.dtype.itemsize % ALIGNMENT:
        reason = "its rows are not contiguous runs of a multiple of 16 bytes that start at such a multiple"
    elif job.accumulate and out.dtype != torch.float32:
        reason = "it accumulates into 16 bits"  # the copy engine would round twice
    else:
        return True
    if out.shape[1] > 128 and out.bytes // out.dtype.itemsize >= NOTICEABLE_ELEMENTS:
        warn_once(f"matmul stores a result by a slower path, because {reason}")
    return False


def problem_of(job: Product) -> Problem:
    (batch, m, n), a, b = job.out.shape, job.a.data, job.b.data
    return Problem(
        batch=batch,
        m=m,
        n=n,
        k=a.shape[2],
        dtype=a.dtype,
        out_dtype=job.out.dtype,
        boxes=_can_store_boxes(job),
        accumulate=job.accumulate,
        column_scales=a.dtype == FP8 and job.b.rows_per_scale == 1,
        a_k_major=can_map(a),
        b_k_major=can_map(b),
    )


def prepare_product(job: Product, settings: Settings) -> Prepared:
    (a, repack_a), (b, repack_b) = _readable("a", job.a), _readable("b", job.b)
    job = job._replace(a=a, b=b)
    problem = problem_of(job)
    plan = planner.plan(problem, device.describe(job.device.index), settings)
    launch = launcher(job, problem, plan, settings)

    def run(
        a: Tensor, a_scales: Tensor | None, b: Tensor, b_scales: Tensor | None, out: Tensor, bias: Tensor | None
    ) -> None:
        if repack_a:
            a = repack_a(a)
        if repack_b:
            b = repack_b(b)
        launch(
            a.data_ptr(),
            0 if a_scales is None else a_scales.data_ptr(),
            b.data_ptr(),
            0 if b_scales is None else b_scales.data_ptr(),
            out.data_ptr(),
            0 if bias is None else bias.data_ptr(),
        )

    return Prepared(plan.name + " after a copy" * bool(repack_a or repack_b), run)
