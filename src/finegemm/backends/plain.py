"""The "torch" back end: any device, by plain torch operations on pieces of bounded size."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from finegemm import reference
from finegemm.backends.interface import Operand, Prepared, Product, Quantization
from finegemm.base.integers import ceil_div
from finegemm.base.options import Settings

NAME = "torch"
PIECE_ELEMENTS = 1 << 20  # of one temporary; a few are alive at a time
HALF_K_STEP = 512


def obstacle(device: torch.device) -> str | None:
    return None


def _pieces(shape: tuple[int, int, int], least_side: int) -> Iterator[tuple[slice, slice, slice]]:
    """Cuts [batch, rows, columns] at multiples of 128, so that no piece splits a block.

    A piece is small enough even if its rows, or its columns, are widened to `least_side`.
    """
    batch, rows, columns = shape
    row_step = min(ceil_div(rows, 128) * 128, 1024)
    height = max(min(rows, row_step), least_side)
    column_step = PIECE_ELEMENTS // height // 128 * 128
    batch_step = max(PIECE_ELEMENTS // (height * max(min(columns, column_step), least_side)), 1)
    for i, row, column in itertools.product(
        range(0, batch, batch_step), range(0, rows, row_step), range(0, columns, column_step)
    ):
        yield (
            slice(i, i + batch_step),
            slice(row, min(row + row_step, rows)),
            slice(column, min(column + column_step, columns)),
        )


def _blocks(elements: slice, block: int) -> slice:
    return slice(elements.start // block, ceil_div(elements.stop, block))


def prepare_quantization(job: Quantization, settings: Settings) -> Prepared:
    @torch.no_grad()
    def run(x: Tensor, data: Tensor, scales: Tensor) -> None:
        x, data, scales = job.x.view(x), job.data.view(data), job.scales.view(scales)
        for batch, rows, columns in _pieces(job.x.shape, least_side=128):
            piece = reference.quantize(x[batch, rows, columns], job.block, job.power_of_two)
            data[batch, rows, columns] = piece.data
            scales[batch, _blocks(rows, job.block[0]), _blocks(columns, job.block[1])] = piece.scales

    return Prepared("reference", run)


def _scales_of(operand: Operand, scales: Tensor, batch: slice, rows: slice) -> Tensor:
    assert operand.scales is not None
    return operand.scales.view(scales)[batch, _blocks(rows, operand.rows_per_scale)]


def _add_scaled(
    total: Tensor, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, job: Product, exact: bool
) -> None:
    """Sums each K block on its own, as the kernels do. In FP64 such a sum is exact, so it has no order."""
    dtype = torch.float64 if exact else torch.float32
    block_sum = torch.empty_like(total, dtype=dtype)
    for block in range(a_scales.shape[-1]):
        k = slice(128 * block, 128 * block + 128)
        torch.bmm(a[..., k].to(dtype), b[..., k].to(dtype).mT, out=block_sum)
        rows = a_scales[..., block].repeat_interleave(job.a.rows_per_scale, -1)[:, : total.shape[1], None]
        columns = b_scales[..., block].repeat_interleave(job.b.rows_per_scale, -1)[:, None, : total.shape[2]]
        total += block_sum.mul_(rows * columns)


def _add_unscaled(total: Tensor, a: Tensor, b: Tensor, in_order: bool) -> None:
    for start in range(0, a.shape[-1], HALF_K_STEP):
        k = slice(start, start + HALF_K_STEP)
        left, right = a[..., k].float(), b[..., k].float().mT
        if not in_order:
            total.baddbmm_(left, right)
            continue
        # A library's order of summation changes with M. These products are exact in FP32, so only the order counts.
        for column, row in zip(left.split(1, -1), right.contiguous().split(1, -2), strict=True):
            total.addcmul_(column, row)


def prepare_product(job: Product, settings: Settings) -> Prepared:
    @torch.no_grad()
    def run(
        a: Tensor, a_scales: Tensor | None, b: Tensor, b_scales: Tensor | None, out: Tensor, bias: Tensor | None
    ) -> None:
        a, b, out = job.a.data.view(a), job.b.data.view(b), job.out.view(out)
        for batch, rows, columns in _pieces(job.out.shape, least_side=HALF_K_STEP):
            piece = out[batch, rows, columns]
            total = torch.zeros(piece.shape, dtype=torch.float32, device=job.device)
            if a_scales is None or b_scales is None:
                _add_unscaled(total, a[batch, rows], b[batch, columns], settings.batch_invariant)
            else:
                left, right = _scales_of(job.a, a_scales, batch, rows), _scales_of(job.b, b_scales, batch, columns)
                _add_scaled(total, a[batch, rows], left, b[batch, columns], right, job, settings.batch_invariant)
            if bias is not None:
                total += bias[columns]
            piece.copy_(total.add_(piece) if job.accumulate else total)

    return Prepared("bmm_in_order" if settings.batch_invariant else "bmm", run)
