"""Runs a dense product: makes its operands readable by TMA, chooses a config and launches it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from finegemm.backends.hopper.common import device
from finegemm.backends.hopper.common.detours import can_tma_store, declined, readable
from finegemm.backends.hopper.common.sources import divisor, structs
from finegemm.backends.hopper.common.tensor_maps import can_map
from finegemm.backends.hopper.gemm.launch import launcher
from finegemm.backends.hopper.gemm.planning import planner, sweeps
from finegemm.backends.hopper.gemm.planning.config import Problem
from finegemm.backends.interface import GappedProduct, Prepared, Product
from finegemm.base.options import Settings
from finegemm.base.quantized import FP8
from finegemm.jit.driver import Launcher, address


def problem_of(job: Product, operation: str = "matmul") -> Problem:
    (batch, m, n), a, b = job.out.shape, job.a.data, job.b.data
    return Problem(
        batch=batch,
        m=m,
        n=n,
        k=a.shape[2],
        dtype=a.dtype,
        out_dtype=job.out.dtype,
        tma_store=can_tma_store(operation, job),
        accumulate=job.accumulate,
        column_scales=a.dtype == FP8 and job.b.rows_per_scale == 1,
        a_k_major=can_map(a),
        b_k_major=can_map(b),
    )


def on_readable_operands(
    job: Product, prepare: Callable[[Product], tuple[str, Callable[..., None]]], k_major: bool | None = None
) -> Prepared:
    """`prepare` gives a name, and what to call with the addresses of a Product's tensors."""
    (a, repack_a), (b, repack_b) = readable("matmul", "a", job.a, k_major), readable("matmul", "b", job.b, k_major)
    name, launch = prepare(job._replace(a=a, b=b))

    def run(
        a: Tensor, a_scales: Tensor | None, b: Tensor, b_scales: Tensor | None, out: Tensor, bias: Tensor | None
    ) -> None:
        if repack_a:
            a = repack_a(a)
        if repack_b:
            b = repack_b(b)
        launch(a.data_ptr(), address(a_scales), b.data_ptr(), address(b_scales), out.data_ptr(), address(bias))

    return Prepared(f"{name} after a copy", run) if repack_a or repack_b else Prepared(name, run, launch)


def prepare_product(job: Product, settings: Settings, **fields: Any) -> Prepared:
    def prepare(job: Product) -> tuple[str, Launcher]:
        problem = problem_of(job)._replace(n=job.b.data.shape[1], gaps="gaps" in fields)
        config = planner.best_config(problem, gpu := device.describe(job.device.index), settings)
        sweeps.anticipate(config.variant, problem, gpu, settings)
        return config.name, launcher(job, problem, config, settings, **fields)

    return on_readable_operands(job, prepare)


def prepare_gapped(job: GappedProduct, settings: Settings) -> Prepared | None:
    product, (first, middle, last) = job
    usual = product.b.rows_per_scale == 128 and product.out.dtype == torch.bfloat16 and can_map(product.out)
    if not usual or first % 64 or last % 64 or middle % 8:  # a box must lie on one side of a gap
        return declined("a product with gaps", "128x128 scale blocks, an aligned BF16 result and parts of 64 columns")
    return prepare_product(product, settings, gaps=structs().Gaps(divisor(first + last), last, middle))
