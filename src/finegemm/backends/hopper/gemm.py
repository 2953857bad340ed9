"""Runs a dense product: makes its operands readable by the copy engine, plans it and launches it."""

from torch import Tensor

from finegemm.backends.hopper import device, planner
from finegemm.backends.hopper.detours import can_store_boxes, readable
from finegemm.backends.hopper.launch import launcher
from finegemm.backends.hopper.plan import Problem
from finegemm.backends.hopper.tensor_maps import can_map
from finegemm.backends.interface import Prepared, Product
from finegemm.base.options import Settings
from finegemm.base.quantized import FP8
from finegemm.jit.driver import address


def problem_of(job: Product, operation: str = "matmul") -> Problem:
    (batch, m, n), a, b = job.out.shape, job.a.data, job.b.data
    return Problem(
        batch=batch,
        m=m,
        n=n,
        k=a.shape[2],
        dtype=a.dtype,
        out_dtype=job.out.dtype,
        boxes=can_store_boxes(operation, job),
        accumulate=job.accumulate,
        column_scales=a.dtype == FP8 and job.b.rows_per_scale == 1,
        a_k_major=can_map(a),
        b_k_major=can_map(b),
    )


def prepare_product(job: Product, settings: Settings) -> Prepared:
    (a, repack_a), (b, repack_b) = readable("matmul", "a", job.a), readable("matmul", "b", job.b)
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
        launch(a.data_ptr(), address(a_scales), b.data_ptr(), address(b_scales), out.data_ptr(), address(bias))

    return Prepared(plan.name + " after a copy" * bool(repack_a or repack_b), run)
