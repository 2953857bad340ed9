"""Prepares a dense product: makes its operands readable by TMA, and chooses a config."""

from typing import Any

import torch

from finegemm.backends.hopper.common import device
from finegemm.backends.hopper.common.detours import Copies, can_tma_store
from finegemm.backends.hopper.common.sources import divisor, structs
from finegemm.backends.hopper.common.tensor_maps import can_map
from finegemm.backends.hopper.gemm.launch import launcher
from finegemm.backends.hopper.gemm.planning import planner, sweeps
from finegemm.backends.hopper.gemm.planning.config import Problem
from finegemm.backends.interface import Product
from finegemm.backends.launches import Declined, Launch, Prepared, Workspace
from finegemm.base.formats import SQUARE_BLOCK
from finegemm.base.options import Settings


def problem_of(job: Product, operation: str = "matmul") -> Problem:
    (batch, m, n), a, b, epilogue = job.out.shape, job.a.data, job.b.data, job.epilogue
    return Problem(
        batch=batch,
        m=m,
        n=b.shape[1] if epilogue.gaps else n,
        k=a.shape[2],
        format=job.b.format.as_read,
        out_dtype=job.out.dtype,
        tma_store=can_tma_store(operation, job),
        accumulate=epilogue.accumulate,
        a_k_major=can_map(a),
        b_k_major=can_map(b),
        prologue="gather" if job.prologue.gather else "",
        epilogue="gaps" if epilogue.gaps else "swiglu" if epilogue.activation else "",
    )


def prepare(job: Product, settings: Settings, workspace: Workspace, **fields: Any) -> Prepared:
    copies = Copies("matmul", workspace)
    job = Product(copies.readable("a", job.a), copies.readable("b", job.b), *job[2:])
    problem, gpu = problem_of(job), device.describe(job.out.device.index)
    config = planner.best_config(problem, gpu, settings)
    sweeps.anticipate(config.variant, problem, gpu, settings)
    return copies.before(config.name, Launch(launcher(job, problem, config, settings, **fields).bind, job.layouts))


def prepare_with_gaps(job: Product, settings: Settings, workspace: Workspace) -> Prepared | Declined:
    assert job.epilogue.gaps
    first, middle, last = job.epilogue.gaps
    usual = job.b.format.block == SQUARE_BLOCK and job.out.dtype == torch.bfloat16 and can_map(job.out)
    if not usual or first % 64 or last % 64 or middle % 8:  # a box must lie on one side of a gap
        return Declined("128x128 scale blocks, an aligned BF16 result and parts of 64 columns")
    return prepare(job, settings, workspace, gaps=structs().Gaps(divisor(first + last), last, middle))
