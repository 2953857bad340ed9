"""Launches dense and grouped products."""

from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from finegemm.backends.interface import Epilogue, GroupedProduct, Product
from finegemm.backends.launches import Declined, Launch, Prepared, Workspace, on_addresses
from finegemm.backends.triton.config import MOST_SPLITS, Config, Problem, config_for, widens_first
from finegemm.backends.triton.encoding import encoded_arguments
from finegemm.backends.triton.kernels import gemm
from finegemm.backends.triton.launch import Launcher, Size, TmaOperand, divisor, group_arguments, matrices, tiling
from finegemm.backends.triton.targets import Target, target_of
from finegemm.base.formats import WHOLE
from finegemm.base.integers import ceil_div
from finegemm.base.layout import Layout
from finegemm.base.operand import Operand
from finegemm.base.options import Settings

THIRD, A, B, OUT, BIAS, ENTRIES = 0, 1, 3, 5, 6, 7  # among `_layouts`; scales follow their data
SUMMED_COLUMNS = 512
SWIZZLE = 8  # the tiles down a swizzle group


def _layouts(job: Product | GroupedProduct) -> tuple[Layout | None, ...]:
    return job.product.b.zero_points or job.product.b.global_scale, *job.layouts


def _allows_tma(operand: Operand) -> bool:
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
    allows_tma = _allows_tma(job.a) and _allows_tma(job.b) and not (grouped and grouped.cuts_k)
    is_fp8 = job.a.format.name == "fp8"
    decoding = target_of(job.out.device).decoding(settings) if is_fp8 else "none"
    widened_bits = job.b.format.bits if job.b.scales and not is_fp8 else 0
    return Problem(batch, m, n, k, is_fp8, decoding, grouped is None, allows_tma, widened_bits)


def _slots(m: int, grouped: GroupedProduct | None, block_m: int) -> int:
    """Tiles down the result, as kernels/groups.py numbers them."""
    if grouped is None or grouped.cuts_k or grouped.groups.form == "counts":
        return ceil_div(m, block_m)
    if grouped.groups.form == "labels":
        return ceil_div(m, grouped.groups.alignment) * ceil_div(grouped.groups.alignment, block_m)
    return m // block_m + grouped.groups.number + grouped.clears_tail


def _operand(name: str, index: int, operand: Operand, problem: Problem, box: tuple[int, int] | None) -> dict[str, Any]:
    data = matrices(index, operand.data, None if problem.decoding == "none" else torch.uint8)
    return {
        name: data,
        f"{name}_scales": matrices(index + 1, operand.scales, vectors=False),
        f"{name}_tma": box and TmaOperand(data[0], operand.data, box),
        f"{name.upper()}_ROWS_PER_SCALE": operand.format.block[0],
    }


def _adjacent_values(b: Operand, config: Config, target: Target) -> int:
    """That Triton gives a lane of the tensor cores along K. A wrong guess only costs time."""
    if config.ways == 1 and target.capability == 90:
        return 2
    has_byte_scales = b.scales and b.scales.dtype.itemsize == 1 and b.format.block[1] != WHOLE
    return 8 if has_byte_scales or b.zero_points or not b.data.has_aligned_quads else 4  # by the narrowest load


def _right_operand(b: Operand, problem: Problem, config: Config) -> dict[str, Any]:
    if not problem.widened_bits:
        unused = dict.fromkeys(("zero_points", "global_scale", "widths", "ENCODING", "ADJACENT"))
        return unused | _operand("b", B, b, problem, (config.block_n, problem.block_k) if config.tma else None)
    target = target_of(b.device)
    others = {"b_tma": None, "B_ROWS_PER_SCALE": None, "ADJACENT": _adjacent_values(b, config, target)}
    return encoded_arguments("b", B, THIRD, b, target) | others


def _pdl(config: Config) -> dict[str, bool]:
    option = {"launch_pdl": True} if config.pdl else {}  # Triton for AMD does not know it
    return {"PDL": config.pdl, "PDL_TRIGGER": config.pdl_trigger, **option}


def _multiplier(job: Product, grouped: GroupedProduct | None, problem: Problem, config: Config) -> Launcher:
    (layers, m, n), k = job.out.shape, job.a.data.shape[2]
    programs, tiles = tiling(layers, _slots(m, grouped, config.block_m), ceil_div(n, config.block_n), SWIZZLE)
    block_k, cuts_k = problem.block_k * config.depth, bool(grouped and grouped.cuts_k)
    return Launcher(
        gemm.product,
        programs,
        job.out.device,
        **_operand("a", A, job.a, problem, (config.block_m // config.parts, block_k) if config.tma else None),
        **_right_operand(job.b, problem, config),
        **group_arguments(ENTRIES, grouped.groups if grouped else None),
        out=matrices(OUT, job.out),
        bias=matrices(BIAS, job.epilogue.bias, vectors=False),
        shape=(m if job.a.data.is_row_major else Size(m), Size(n), Size(k)),
        tiles=tiles,
        splits=divisor(config.splits),
        steps=ceil_div(k, block_k * config.ways * config.splits) * config.ways,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        PARTS=config.parts,
        BLOCK_K=block_k,
        WAYS=config.ways,
        SWAPPED=config.swapped,
        STAGES=config.stages,
        UNROLL=config.unroll,
        DECODING=problem.decoding,
        WHOLE_STEPS=k % block_k == 0 and (problem.is_fp8 or not cuts_k),
        ACCUMULATE=job.epilogue.accumulate,
        CUTS_K=cuts_k,
        FLAT=bool(grouped and grouped.flat),
        CLEARS_TAIL=bool(grouped and grouped.clears_tail),
        **_pdl(config),
        num_warps=config.warps,
        num_stages=config.stages,
    )


def _split(job: Product, problem: Problem, config: Config, workspace: Workspace) -> list[Launch]:
    """Each split's sums go to a matrix of their own, and a second kernel adds those in order."""
    batch, m, n = job.out.shape
    sums = workspace.take((batch * config.splits, m, n), (m * n, n, 1), torch.float32)
    first = job._replace(out=sums, epilogue=Epilogue())
    multiply = _multiplier(first, None, problem, config)
    programs, tiles = tiling(batch, m, ceil_div(n, SUMMED_COLUMNS))
    add = Launcher(
        gemm.add_splits,
        programs,
        job.out.device,
        sums=matrices(0, sums),
        out=matrices(1, job.out),
        bias=matrices(2, job.epilogue.bias, vectors=False),
        shape=(m, Size(n)),
        tiles=tiles,
        splits=config.splits,
        SPLITS=4 if config.splits <= 4 else MOST_SPLITS,
        BLOCK_N=SUMMED_COLUMNS,
        ACCUMULATE=job.epilogue.accumulate,
        **_pdl(config),
    )
    return [on_addresses(multiply, *_layouts(first)), on_addresses(add, sums, job.out, job.epilogue.bias)]


def prepare_product(job: Product | GroupedProduct, settings: Settings, workspace: Workspace) -> Prepared | Declined:
    product, grouped = job.product, None if isinstance(job, Product) else job
    problem = _problem(product, grouped, settings)
    is_room = grouped and grouped.groups.form == "counts"  # of which the groups may fill little
    if problem.widened_bits and not is_room and widens_first(problem, settings):
        return Declined("fewer rows", is_slow=False)
    config = config_for(problem, target_of(product.out.device), settings)
    kind = "16bit" if not problem.is_fp8 else "fp8" if problem.decoding in ("none", "fnuz") else "fp8_decoded"
    kind = f"{product.b.format.name}_widened" if problem.widened_bits else kind

    def launches(config: Config) -> list[Launch]:
        """Operands that must be transposed or decoded take more shared memory than counted. Stages change no bit."""
        try:
            if config.splits > 1:
                return _split(product, problem, config, workspace)
            return [on_addresses(_multiplier(product, grouped, problem, config), *_layouts(job))]
        except OutOfResources:
            if config.stages == 1:
                raise
            return launches(config._replace(stages=config.stages - 1))

    return Prepared(f"gemm_{kind}_{config.name}", launches(config))
