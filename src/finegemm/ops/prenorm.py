"""The hyper-connection product of DeepSeek-V4."""

from functools import partial

import torch
from torch import Tensor

from finegemm.backends.interface import Prenorm
from finegemm.base.layout import Layout
from finegemm.base.monitoring import Work
from finegemm.ops.checks import HALVES, check_shape, check_tensor
from finegemm.ops.dispatch.aliasing import overwriting
from finegemm.ops.dispatch.plan import Plan


def _composed(in_order: bool, a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor) -> None:
    """The first split gets all of K. In FP64 the products are exact, so only their order could differ."""
    left, right = a.double(), b.double()
    totals = left.new_zeros(len(a), len(b) + 1)
    for k in range(0, a.shape[1], step := 1 if in_order else max(a.shape[1], 1)):
        columns = left[:, k : k + step]
        totals += torch.cat((columns @ right[:, k : k + step].mT, columns.square().sum(1, keepdim=True)), 1)
    products, squares = (d, sqr_sum) if d.ndim == 3 else (d[None], sqr_sum[None])
    products[0], squares[0], products[1:], squares[1:] = totals[:, :-1], totals[:, -1], 0, 0


def _work(job: Prenorm) -> Work:
    (_, m, k), n = job.a.shape, job.b.shape[1]
    return Work("prenorm", (m, n, k), "tf32", "torch", "fp64", 2 * m * n * k, sum(x.bytes for x in job))


def prenorm(plan: Plan, a: Layout, b: Layout, d: Layout, sqr_sum: Layout, splits: int | None) -> None:
    """As Prenorm says. With `splits`, the results have one more axis of that size."""
    check_tensor("a", a, HALVES)
    check_shape("a", a, (None, None), "a", a)
    if splits is not None and splits < 1:
        raise ValueError(f"num_splits is {splits}; expected at least 1, or None")
    (m, k), leading = a.shape, () if splits is None else (splits,)
    for name, value in ("b", b), ("d", d), ("sqr_sum", sqr_sum):
        check_tensor(name, value, (torch.float32,))
    check_shape("b", b, (None, k), "a", a)
    check_shape("d", d, (*leading, m, b.shape[0]), "a", a)
    check_shape("sqr_sum", sqr_sum, (*leading, m), "a", a)
    plan.add(overwriting("d", d, {"a": a, "b": b, "sqr_sum": sqr_sum}))
    plan.add(overwriting("sqr_sum", sqr_sum, {"a": a, "b": b}))
    job = Prenorm(a.matrices, b.matrices, d.matrices, sqr_sum.unsqueeze(-1).matrices)

    def compose() -> None:
        plan.call(partial(_composed, plan.settings.batch_invariant), a, b, d, sqr_sum, report=partial(_work, job))

    if a.is_empty or b.is_empty:
        return compose()
    plan.submit(job, _work, compose)
