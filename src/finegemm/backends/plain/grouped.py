"""Grouped products as a fixed number of dense ones, so that the host never needs the groups' sizes."""

import torch
from torch import Tensor

from finegemm.backends.interface import GroupedProduct, Groups
from finegemm.backends.launches import Prepared, Workspace, on_tensors
from finegemm.backends.plain.product import Values, kernel_name, multiply, values_of
from finegemm.base.groups import Spans, counted_rows, spans
from finegemm.base.integers import ceil_div
from finegemm.base.options import Settings


def _spans(groups: Groups, entries: Tensor) -> Spans:
    rounded = (entries.long().clamp(0, groups.length) + groups.alignment - 1) // groups.alignment * groups.alignment
    return spans(rounded.cumsum(0) if groups.form == "sizes" else rounded, groups.length)


def _of_group(x: Values, group: Tensor) -> Values:
    return Values(x.data[group], None if x.scales is None else x.scales[group], x.rows_per_scale)


def _rows(x: Values, rows: Tensor) -> Values:
    return Values(x.data[:, rows], None if x.scales is None else x.scales[:, rows // x.rows_per_scale], 1)


def _ragged_rows(
    job: GroupedProduct, a: Values, b: Values, out: Tensor, bias: Tensor | None, offs: Tensor, settings: Settings
) -> None:
    """Cuts each group into tiles of one height, and multiplies as many tiles as there can be."""
    groups, count, length = _spans(job.groups, offs), job.groups.number, job.groups.length
    height = ceil_div(length, 2 * count)
    tile_counts = (groups.ends - groups.starts + height - 1) // height
    first_tiles = tile_counts.cumsum(0) - tile_counts
    shifts = torch.cat((first_tiles * height - groups.starts, first_tiles.new_zeros(1)))
    places = torch.arange(min(length // height + count, length) * height, device=out.device).view(-1, height)
    tile_groups = torch.searchsorted(first_tiles, places[:, 0] // height, right=True)[:, None] - 1
    tile_rows = (places - shifts[tile_groups]).clamp(max=length - 1)

    results = out[0, tile_rows]
    for group, rows, result in zip(tile_groups, tile_rows, results, strict=True):
        biases = None if bias is None else bias[group]
        multiply(_rows(a, rows), _of_group(b, group), result[None], biases, job.product.epilogue.accumulate, settings)

    owners = groups.group_of_rows()
    owned = results.flatten(0, 1)[torch.arange(length, device=out.device) + shifts[owners]]
    out.copy_(torch.where(owners[:, None] < count, owned, 0 if job.clears_tail else out))


def _labelled(
    job: GroupedProduct, a: Values, b: Values, out: Tensor, bias: Tensor | None, labels: Tensor, settings: Settings
) -> None:
    run = job.groups.alignment
    all_rows = torch.arange(job.groups.length, device=out.device)
    for label, rows, old in zip(labels[::run, None].long(), all_rows.split(run), out.split(run, 1), strict=True):
        group, result = label.clamp(0, job.groups.number - 1), old.clone()
        biases = None if bias is None else bias[group]
        multiply(_rows(a, rows), _of_group(b, group), result, biases, job.product.epilogue.accumulate, settings)
        old.copy_(torch.where(group == label, result, 0))


def _masked(
    job: GroupedProduct, a: Values, b: Values, out: Tensor, bias: Tensor | None, counts: Tensor, settings: Settings
) -> None:
    results = out.clone()
    multiply(a, b, results, bias, job.product.epilogue.accumulate, settings)
    out.copy_(torch.where(counted_rows(counts, job.groups.length), results, out))


def _ragged_sum(
    job: GroupedProduct, a: Values, b: Values, out: Tensor, bias: Tensor | None, offs: Tensor, settings: Settings
) -> None:
    """Adds each block of 128 to its group's total. Blocks of no group go to one more total."""
    groups = _spans(job.groups, offs)
    block_groups, block_rows = groups.rows_in_blocks()
    totals = out.new_zeros((job.groups.number + 1, *out.shape[1:]), dtype=torch.float32)
    block_sum = torch.empty_like(totals[:1])

    def block_of(x: Values, block: int) -> Values:
        if x.scales is None:
            return Values(torch.where(block_rows[block] < 0, 0, x.data[..., block_rows[block]]), None, 1)
        if job.groups.form == "ends":
            data = x.data[..., 128 * block : 128 * block + 128]
            return Values(data, x.scales[..., block : block + 1], x.rows_per_scale)
        k = block_rows[block].clamp(min=0)
        if not job.flat:
            return Values(x.data[..., k], x.scales[..., k[:1] // 128], 1)
        group, rows = block_groups[block : block + 1].clamp(max=job.groups.number - 1), x.data.shape[1]
        start, size = groups.starts[group], groups.ends[group] - groups.starts[group]
        places = (rows - 1) * start + torch.arange(rows, device=k.device)[:, None] * size + k
        return Values(x.data.flatten()[places.clamp(max=x.data.numel() - 1)][None], x.scales[..., k[:1] // 128], 1)

    for block, group in enumerate(block_groups[:, None]):
        multiply(block_of(a, block), block_of(b, block), block_sum, None, False, settings)
        totals.index_add_(0, group, block_sum)
    results = totals[:-1] if bias is None else totals[:-1].add_(bias)
    out.copy_(results.add_(out) if job.product.epilogue.accumulate else results)


def prepare_grouped_product(job: GroupedProduct, settings: Settings, workspace: Workspace) -> Prepared:
    form = _ragged_sum if job.cuts_k else {"counts": _masked, "labels": _labelled}.get(job.groups.form, _ragged_rows)

    def run(*tensors: Tensor) -> None:
        form(job, *values_of(job.product, *tensors), tensors[4], tensors[5], tensors[6][0, 0], settings)

    return Prepared(kernel_name(settings), [on_tensors(run, *job.layouts)])
