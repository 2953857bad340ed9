"""Multiplies by torch.bmm, piece by piece."""

from typing import NamedTuple

import torch
from torch import Tensor

from finegemm.backends.interface import Operand, Prepared, Product
from finegemm.backends.plain.pieces import blocks, pieces
from finegemm.base.layout import Layout
from finegemm.base.options import Settings
from finegemm.base.precision import full_precision
from finegemm.base.shielding import shielded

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


def values_of(operand: Operand, data: Tensor, scales: Tensor | None) -> Values:
    viewed = operand.scales.view(scales) if operand.scales and scales is not None else None
    return Values(operand.data.view(data), viewed, operand.rows_per_scale)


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
    has_one_type = all(layout.dtype == a.dtype for layout in (job.out, job.bias) if layout)
    if job.device.type != "cpu" or not has_one_type or job.accumulate or settings.batch_invariant or batch > 1:
        return False
    kind = "bf16" if a.dtype == torch.bfloat16 else "fp16"
    is_tuned = torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{kind}_supported")()
    return job.out.is_row_major and (is_tuned or (rows <= FEW_ROWS and a.is_row_major and b.is_row_major))


def _as_matrix(layout: Layout) -> tuple[tuple[int, int], tuple[int, int]]:
    """Its shape and strides. Where an axis of size 1 has stride 0, torch would copy the matrix."""
    (_, rows, columns), (_, down, across) = layout.shape, layout.strides
    return (rows, columns), (down if rows > 1 else columns * across or 1, across if columns > 1 else 1)


def _by_torchs_own(job: Product) -> Prepared:
    left, right, result = map(_as_matrix, (job.a.data, job.b.data.mT, job.out))

    @shielded
    def run(a: Tensor, _: None, b: Tensor, __: None, out: Tensor, bias: Tensor | None) -> None:
        a, b, out = a.detach().as_strided(*left), b.detach().as_strided(*right), out.detach().as_strided(*result)
        if bias is None:
            torch.mm(a, b, out=out)
        else:
            torch.addmm(bias.detach(), a, b, out=out)

    return Prepared("torch.mm", run)


def prepare_product(job: Product, settings: Settings) -> Prepared:
    if _suits_torchs_own(job, settings):
        return _by_torchs_own(job)

    @torch.no_grad()
    def run(
        a: Tensor, a_scales: Tensor | None, b: Tensor, b_scales: Tensor | None, out: Tensor, bias: Tensor | None
    ) -> None:
        left, right = values_of(job.a, a, a_scales), values_of(job.b, b, b_scales)
        multiply(left, right, job.out.view(out), bias, job.accumulate, settings)

    return Prepared(kernel_name(settings), run)
