"""Launches dense and grouped products."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from finegemm.backends.interface import GroupedProduct, Operand, Prepared, Product
from finegemm.backends.triton import plan as planner
from finegemm.backends.triton.kernels import gemm
from finegemm.backends.triton.launch import Boxes, Launcher, Pointer, Size, divisor, group_arguments, matrices, tiling
from finegemm.backends.triton.plan import MOST_SPLITS, Plan, Problem
from finegemm.backends.triton.targets import target_of
from finegemm.base.integers import ceil_div
from finegemm.base.layout import Layout
from finegemm.base.options import Settings
from finegemm.jit.driver import address

A, B, OUT, BIAS, ENTRIES = 0, 2, 4, 5, 6  # among a run's tensors; scales follow their data
SUMMED_COLUMNS = 512
BAND = 8  # tiles down the result


def _has_boxes(operand: Operand) -> bool:
    data = operand.data
    return data.has_aligned_rows() and all(
        stride or size == 1 for size, stride in zip(data.shape, data.strides, strict=True)
    )


def _problem(job: Product, grouped: GroupedProduct | None, settings: Settings) -> Problem:
    (batch, m, n), k = job.out.shape, job.a.data.shape[2]
    if grouped and grouped.cuts_k:
        k = ceil_div(k, batch)
    elif grouped and grouped.groups.form != "counts":
        batch, m = grouped.groups.number, ceil_div(m, grouped.groups.number)
    has_boxes = _has_boxes(job.a) and _has_boxes(job.b) and not (grouped and grouped.cuts_k)
    decoding = target_of(job.device).decoding(settings) if job.a.scales else "none"
    return Problem(batch, m, n, k, job.a.scales is not None, decoding, grouped is None, has_boxes)


def _slots(m: int, grouped: GroupedProduct | None, rows: int) -> int:
    """Tiles down the result, as kernels/groups.py numbers them."""
    if grouped is None or grouped.cuts_k or grouped.groups.form == "counts":
        return ceil_div(m, rows)
    if grouped.groups.form == "labels":
        return ceil_div(m, grouped.groups.alignment) * ceil_div(grouped.groups.alignment, rows)
    return m // rows + grouped.groups.number + grouped.clears_tail


def _operand(name: str, index: int, operand: Operand, problem: Problem, box: tuple[int, int] | None) -> dict[str, Any]:
    dtype = operand.data.dtype if problem.decoding == "none" else torch.uint8
    return {
        name: matrices(index, operand.data, dtype),
        f"{name}_scales": matrices(index + 1, operand.scales, vectors=False),
        f"{name}_boxes": box and Boxes(Pointer(index, dtype), operand.data, box),
        f"{name.upper()}_ROWS_PER_SCALE": operand.rows_per_scale,
    }


def _overlap(plan: Plan) -> dict[str, bool]:
    option = {"launch_pdl": True} if plan.early else {}  # Triton for AMD does not know it
    return {"EARLY": plan.early, "NEXT_MAY_START": plan.next_may_start, **option}


def _multiplier(job: Product, grouped: GroupedProduct | None, problem: Problem, plan: Plan) -> Launcher:
    (layers, m, n), k = job.out.shape, job.a.data.shape[2]
    depth = problem.depth
    programs, tiles = tiling(layers, _slots(m, grouped, plan.rows), ceil_div(n, plan.columns), BAND)
    cuts_k = bool(grouped and grouped.cuts_k)
    return Launcher(
        gemm.product,
        programs,
        job.device,
        **_operand("a", A, job.a, problem, (plan.rows // plan.parts, depth) if plan.boxes else None),
        **_operand("b", B, job.b, problem, (plan.columns, depth) if plan.boxes else None),
        **group_arguments(ENTRIES, grouped.groups if grouped else None),
        out=matrices(OUT, job.out),
        bias=matrices(BIAS, job.bias, vectors=False),
        shape=(m if job.a.data.is_row_major else Size(m), Size(n), Size(k)),
        tiles=tiles,
        splits=divisor(plan.splits),
        steps=ceil_div(k, depth * plan.ways * plan.splits) * plan.ways,
        ROWS=plan.rows,
        COLUMNS=plan.columns,
        PARTS=plan.parts,
        DEPTH=depth,
        WAYS=plan.ways,
        SWAPPED=plan.swapped,
        STAGES=plan.stages,
        UNROLL=plan.unroll,
        DECODING=problem.decoding,
        WHOLE_STEPS=k % depth == 0 and (problem.is_fp8 or not cuts_k),
        ACCUMULATE=job.accumulate,
        CUTS_K=cuts_k,
        FLAT=bool(grouped and grouped.flat),
        CLEARS_TAIL=bool(grouped and grouped.clears_tail),
        **_overlap(plan),
        num_warps=plan.warps,
        num_stages=plan.stages,
    )


def _split(job: Product, problem: Problem, plan: Plan) -> Callable[..., None]:
    """Each split's sums go to a matrix of their own, and a second kernel adds those in order."""
    batch, m, n = job.out.shape
    sums = Layout((batch * plan.splits, m, n), (m * n, n, 1), torch.float32)
    multiply = _multiplier(job._replace(out=sums, bias=None, accumulate=False), None, problem, plan)
    programs, tiles = tiling(batch, m, ceil_div(n, SUMMED_COLUMNS))
    add = Launcher(
        gemm.add_splits,
        programs,
        job.device,
        sums=matrices(0, sums),
        out=matrices(1, job.out),
        bias=matrices(2, job.bias, vectors=False),
        shape=(m, Size(n)),
        tiles=tiles,
        splits=plan.splits,
        SPLITS=4 if plan.splits <= 4 else MOST_SPLITS,
        COLUMNS=SUMMED_COLUMNS,
        ACCUMULATE=job.accumulate,
        **_overlap(plan),
    )

    def launch(*addresses: int) -> None:
        room = torch.empty(sums.shape, dtype=sums.dtype, device=job.device)
        multiply(*addresses[:OUT], room.data_ptr())
        add(room.data_ptr(), addresses[OUT], addresses[BIAS])

    return launch


def _launcher(job: Product, grouped: GroupedProduct | None, problem: Problem, plan: Plan) -> Callable[..., None]:
    """Operands that must be transposed or decoded take more shared memory than planned. Stages change no bit."""
    try:
        return _split(job, problem, plan) if plan.splits > 1 else _multiplier(job, grouped, problem, plan)
    except OutOfResources:
        if plan.stages == 1:
            raise
        return _launcher(job, grouped, problem, plan._replace(stages=plan.stages - 1))


def _prepare(job: Product, grouped: GroupedProduct | None, settings: Settings) -> Prepared:
    problem = _problem(job, grouped, settings)
    plan = planner.plan_for(problem, target_of(job.device), settings)
    launch = _launcher(job, grouped, problem, plan)

    def run(*tensors: Tensor | None) -> None:
        launch(*map(address, tensors))

    kind = "16bit" if not problem.is_fp8 else "fp8" if problem.decoding in ("none", "fnuz") else "fp8_decoded"
    return Prepared(f"gemm_{kind}_{plan.name}", run, launch)


def prepare_product(job: Product, settings: Settings) -> Prepared:
    return _prepare(job, None, settings)


def prepare_grouped_product(job: GroupedProduct, settings: Settings) -> Prepared:
    return _prepare(job.product, job, settings)
