"""Launches dense and grouped products."""

from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from finegemm.backends.interface import Epilogue, GroupedProduct, Product
from finegemm.backends.launches import Launch, Prepared, Workspace, on_addresses
from finegemm.backends.triton.config import MOST_SPLITS, Config, Problem, config_for
from finegemm.backends.triton.kernels import gemm
from finegemm.backends.triton.launch import Launcher, Size, TmaOperand, divisor, group_arguments, matrices, tiling
from finegemm.backends.triton.targets import target_of
from finegemm.base.integers import ceil_div
from finegemm.base.operand import Operand
from finegemm.base.options import Settings

A, B, OUT, BIAS, ENTRIES = 0, 2, 4, 5, 6  # among a job's layouts; scales follow their data
SUMMED_COLUMNS = 512
SWIZZLE = 8  # the tiles down a swizzle group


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
    return Problem(batch, m, n, k, is_fp8, decoding, grouped is None, allows_tma)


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


def _pdl(config: Config) -> dict[str, bool]:
    option = {"launch_pdl": True} if config.pdl else {}  # Triton for AMD does not know it
    return {"PDL": config.pdl, "PDL_TRIGGER": config.pdl_trigger, **option}


def _multiplier(job: Product, grouped: GroupedProduct | None, problem: Problem, config: Config) -> Launcher:
    (layers, m, n), k = job.out.shape, job.a.data.shape[2]
    programs, tiles = tiling(layers, _slots(m, grouped, config.block_m), ceil_div(n, config.block_n), SWIZZLE)
    block_k, cuts_k = problem.block_k, bool(grouped and grouped.cuts_k)
    return Launcher(
        gemm.product,
        programs,
        job.out.device,
        **_operand("a", A, job.a, problem, (config.block_m // config.parts, block_k) if config.tma else None),
        **_operand("b", B, job.b, problem, (config.block_n, block_k) if config.tma else None),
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
    return [on_addresses(multiply, *first.layouts), on_addresses(add, sums, job.out, job.epilogue.bias)]


def prepare_product(job: Product | GroupedProduct, settings: Settings, workspace: Workspace) -> Prepared:
    product, grouped = (job, None) if isinstance(job, Product) else (job.product, job)
    problem = _problem(product, grouped, settings)
    config = config_for(problem, target_of(product.out.device), settings)
    kind = "16bit" if not problem.is_fp8 else "fp8" if problem.decoding in ("none", "fnuz") else "fp8_decoded"

    def launches(config: Config) -> list[Launch]:
        """Operands that must be transposed or decoded take more shared memory than counted. Stages change no bit."""
        try:
            if config.splits > 1:
                return _split(product, problem, config, workspace)
            return [on_addresses(_multiplier(product, grouped, problem, config), *job.layouts)]
        except OutOfResources:
            if config.stages == 1:
                raise
            return launches(config._replace(stages=config.stages - 1))

    return Prepared(f"gemm_{kind}_{config.name}", launches(config))
