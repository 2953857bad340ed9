"""Hands a dense or grouped product to a back end. What its kernels cannot fuse runs as a step of its own."""

from functools import partial

import torch
from torch import Tensor

from finegemm.backends.interface import GroupedProduct, Product, Prologue
from finegemm.base.formats import dtype_name
from finegemm.base.layout import Layout
from finegemm.base.monitoring import Work
from finegemm.ops import quantize
from finegemm.ops.dispatch.plan import Plan


def work_of(job: Product | GroupedProduct) -> Work:
    """As if any groups filled all their room: the host does not know better."""
    product = job if isinstance(job, Product) else job.product
    (batch, m, k), n, dtype = product.a.data.shape, product.b.data.shape[1], dtype_name(product.a.data.dtype)
    if isinstance(job, GroupedProduct):
        k = job.groups.length if job.cuts_k else k
        return Work("grouped_mm", (job.groups.number, m, n, k), dtype, "", "", 2 * batch * m * n * k, product.bytes)
    operation, shape = "batch_sum" if batch > job.out.shape[0] else "matmul", (batch, m, n, k)[batch == 1 :]
    return Work(operation, shape, dtype, "", "", 2 * batch * m * n * k, job.bytes)


def submit(plan: Plan, job: Product | GroupedProduct) -> None:
    product = job if isinstance(job, Product) else job.product
    compose = _quantize_first if product.prologue.quantize else _spread_after if product.epilogue.gaps else None
    plan.submit(job, work_of, compose and partial(compose, plan, job))  # type: ignore[arg-type]


def _quantize_first(plan: Plan, job: Product | GroupedProduct) -> None:
    product, groups = (job, None) if isinstance(job, Product) else (job.product, job.groups)
    x, format = product.a.data, product.prologue.quantize
    assert format
    if isinstance(job, GroupedProduct) and job.cuts_k:
        a = quantize.into_workspace(plan, x.select(0).mT, format.mT, groups).mT
    else:
        own = x if x.strides[0] or groups else x.narrow(0, 0, 1)  # one matrix may serve the whole batch
        a = quantize.into_workspace(plan, own, format, groups if groups and groups.form == "counts" else None)
    product = product._replace(a=a.viewed(Layout.expand, x.shape[:1]).matrices, prologue=Prologue())
    submit(plan, product if isinstance(job, Product) else job._replace(product=product))


def _spread_after(plan: Plan, job: Product) -> None:
    assert job.epilogue.gaps
    (first, middle, last), shape = job.epilogue.gaps, (1, job.out.shape[1], job.b.data.shape[1])
    packed = plan.workspace.rows(shape, job.out.dtype).matrices

    def spread(out: Tensor, heads: Tensor) -> None:
        slots, parts = out.unflatten(2, (-1, first + middle + last)), heads.unflatten(2, (-1, first + last))
        slots[..., :first], slots[..., first + middle :] = torch.split(parts, [first, last], -1)

    submit(plan, job._replace(out=packed, epilogue=job.epilogue._replace(gaps=None)))
    plan.call(spread, job.out, packed)
