"""Prepares a dense product: makes its operands readable by TMA, and chooses a config."""

from typing import Any

import torch

from finegemm.backends.hopper.common import device
from finegemm.backends.hopper.common.detours import Copies, can_tma_store
from finegemm.backends.hopper.common.sources import divisor, structs
from finegemm.backends.hopper.common.tensor_maps import can_map
from finegemm.backends.hopper.gemm import ends
from finegemm.backends.hopper.gemm.launch import has_powers_of_two, launch_of
from finegemm.backends.hopper.gemm.planning import planner, sweeps
from finegemm.backends.hopper.gemm.planning.config import Problem
from finegemm.backends.hopper.gemm.planning.families import FP8_BY_ROW
from finegemm.backends.hopper.gemm.variants import decoder_of
from finegemm.backends.interface import Product, meeting
from finegemm.backends.launches import Declined, Prepared, Workspace
from finegemm.base.formats import SQUARE_BLOCK
from finegemm.base.layout import ALIGNMENT
from finegemm.base.operand import Operand
from finegemm.base.options import Settings


def _longest_step(weights: Operand) -> int:
    """A slot has two vectors, of which one may go to misalignment."""
    assert weights.scales
    vectors = 2 if weights.scales.has_aligned_rows() else 1
    return min(vectors * ALIGNMENT // weights.scales.dtype.itemsize * weights.format.block[1], 512)


def problem_of(job: Product, operation: str = "matmul") -> Problem:
    (batch, m, n), a, b, epilogue = job.out.shape, job.a.data, job.b.data, job.epilogue
    left = job.prologue.quantize or job.a.format
    widens = meeting(left, job.b.format).startswith("widening")
    weights = [job.b, epilogue.activation.up] if epilogue.activation else [job.b]
    return Problem(
        batch=batch,
        m=m,
        n=b.shape[1] if epilogue.gaps else n,
        k=a.shape[2],
        format=job.b.format.as_read if not widens else FP8_BY_ROW if left.is_scaled else left,
        out_dtype=job.out.dtype,
        tma_store=not (widens and operation != "matmul") and can_tma_store(operation, job),
        accumulate=epilogue.accumulate,
        a_k_major=can_map(a),
        b_k_major=can_map(b),
        prologue="gather" if job.prologue.gather else "",
        epilogue="gaps" if epilogue.gaps else "gated" if epilogue.activation else "",
        decoder=decoder_of(job.b.format) if widens else "",
        longest_step=min(map(_longest_step, weights)) if widens else 0,
        powers_of_two=widens and has_powers_of_two(job.b),
    )


def prepare(job: Product, settings: Settings, workspace: Workspace, **fields: Any) -> Prepared | Declined:
    copies = Copies("matmul", workspace)
    job = Product(copies.readable("a", job.a), copies.readable("b", job.b), *job[2:])
    problem, gpu = problem_of(job), device.describe(job.out.device.index)
    config = planner.best_config(problem, gpu, settings)
    if any(job.prologue):
        if not (fused := ends.with_prologue(job, problem, config)):
            return ends.APART
        config, fields["tokens"] = fused
    sweeps.anticipate(config.variant, problem, gpu, settings)
    return copies.before(config.name, launch_of(job, problem, config, settings, workspace, **fields))


def prepare_with_gaps(job: Product, settings: Settings, workspace: Workspace) -> Prepared | Declined:
    assert job.epilogue.gaps
    first, middle, last = job.epilogue.gaps
    usual = job.b.format.block == SQUARE_BLOCK and job.out.dtype == torch.bfloat16 and can_map(job.out)
    if not usual or first % 64 or last % 64 or middle % 8:  # a box must lie on one side of a gap
        return Declined("128x128 scale blocks, an aligned BF16 result and parts of 64 columns")
    return prepare(job, settings, workspace, gaps=structs().Gaps(divisor(first + last), last, middle))
