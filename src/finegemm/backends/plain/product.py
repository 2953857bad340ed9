"""Multiplies by torch.bmm, piece by piece."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegemm.backends.interface import Product
from finegemm.backends.launches import Prepared, Workspace, on_tensors
from finegemm.backends.plain.pieces import blocks, pieces
from finegemm.base.layout import Layout
from finegemm.base.options import Settings
from finegemm.base.precision import full_precision
from finegemm.base.torch_private import has_tuned_cpu_product

HALF_K_STEP = 512
FEW_ROWS = 8  # up to which the loops that torch has for any processor beat widening


class Values(NamedTuple):
    """An Operand's tensors."""

    data: Tensor
    scales: Tensor | None
    rows_per_scale: int

    def piece(self, batch: slice, rows: slice) -> "Values":
        scales = None if self.scales is None else self.scales[batch, blocks(rows, self.rows_per_scale)]
        return Values(self.data[batch, rows], scales, self.rows_per_scale)

    def row_scales(self, block: int) -> Tensor:
        assert self.scales is not None
        return self.scales[..., block].repeat_interleave(self.rows_per_scale, -1)[:, : self.data.shape[1]]


def values_of(job: Product, *tensors: Any) -> tuple[Values, Values]:
    """From the tensors of the job's layouts."""
    return Values(tensors[0], tensors[1], job.a.format.block[0]), Values(tensors[2], tensors[3], job.b.format.block[0])


def _add_scaled(total: Tensor, a: Values, b: Values, exact: bool) -> None:
    """Sums each K block on its own, as the kernels do. In FP64 such a sum is exact, so it has no order."""
    dtype = torch.float64 if exact else torch.float32
    block_sum = torch.empty_like(total, dtype=dtype)
    for block, (left, right) in enumerate(zip(a.data.split(128, -1), b.data.split(128, -1), strict=True)):
        torch.bmm(left.to(dtype), right.to(dtype).mT, out=block_sum)
        total += block_sum.mul_(a.row_scales(block)[:, :, None] * b.row_scales(block)[:, None, :])


def _add_unscaled(total: Tensor, a: Values, b: Values, in_order: bool) -> None:
    for start in range(0, a.data.shape[-1], HALF_K_STEP):
        k = slice(start, start + HALF_K_STEP)
        left, right = a.data[..., k].float(), b.data[..., k].float().mT
        if not in_order:
            total.baddbmm_(left, right)
            continue
        # A library's order of summation changes with M. These products are exact in FP32, so only the order counts.
        for column, row in zip(left.split(1, -1), right.contiguous().split(1, -2), strict=True):
            total.addcmul_(column, row)


@full_precision()
def multiply(a: Values, b: Values, out: Tensor, bias: Tensor | None, accumulate: bool, settings: Settings) -> None:
    """As a Product says, but the bias may differ between the matrices."""
    add = _add_unscaled if a.scales is None else _add_scaled
    for batch, rows, columns in pieces((out.shape[0], out.shape[1], out.shape[2]), least_side=HALF_K_STEP):
        piece = out[batch, rows, columns]
        total = torch.zeros(piece.shape, dtype=torch.float32, device=out.device)
        add(total, a.piece(batch, rows), b.piece(batch, columns), settings.batch_invariant)
        if bias is not None:
            total += bias.expand(out.shape)[batch, rows, columns]
        piece.copy_(total.add_(piece) if accumulate else total)


def kernel_name(settings: Settings) -> str:
    return "bmm_in_order" if settings.batch_invariant else "bmm"


def _suits_torchs_own(job: Product, settings: Settings) -> bool:
    """On a CPU, torch's 16-bit product sums in FP32 and rounds once. On a GPU it may round partial sums."""
    (batch, rows, _), a, b = job.out.shape, job.a.data, job.b.data
    has_one_type = all(layout.dtype == a.dtype for layout in (job.out, job.epilogue.bias) if layout)
    if a.device.type != "cpu" or not has_one_type or job.epilogue.accumulate or settings.batch_invariant or batch > 1:
        return False
    is_tuned = a.dtype.itemsize == 2 and has_tuned_cpu_product(job.a.format.name)
    return job.out.is_row_major and (is_tuned or (rows <= FEW_ROWS and a.is_row_major and b.is_row_major))


def _as_matrix(layout: Layout) -> Layout:
    """Where an axis of size 1 has stride 0, torch would copy the matrix."""
    (_, rows, columns), (_, down, across) = layout.shape, layout.strides
    return layout.as_strided(
        (rows, columns), (down if rows > 1 else columns * across or 1, across if columns > 1 else 1)
    )


def _torchs_own(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)


def prepare_product(job: Product, settings: Settings, workspace: Workspace) -> Prepared:
    if _suits_torchs_own(job, settings):
        matrices, bias = map(_as_matrix, (job.a.data, job.b.data.mT, job.out)), job.epilogue.bias
        return Prepared("torch.mm", [on_tensors(_torchs_own, *matrices, bias and bias.select(0).select(0))])

    def run(*tensors: Tensor) -> None:
        multiply(*values_of(job, *tensors), tensors[4], tensors[5], job.epilogue.accumulate, settings)

    return Prepared(kernel_name(settings), [on_tensors(run, *job.layouts)])
