"""A Mixture-of-Experts layer in a few kernels: sort, quantise, gather with gate, up and activation, down, combine.

A row is a slot, sorted by expert. Kernels that widen their weights have no time to gather, so one more does that.
"""

import math
from functools import partial
from typing import NamedTuple

import torch

from finegemm.backends.hopper.common.detours import Copies
from finegemm.backends.hopper.gemm import formats, gated, grouped
from finegemm.backends.hopper.moe import routing
from finegemm.backends.hopper.quantize import quantizer, row_passes
from finegemm.backends.interface import Epilogue, Gating, GroupedProduct, Groups, Moe, Product, Prologue, Quantization
from finegemm.backends.launches import Declined, Launch, Prepared, Workspace
from finegemm.base.formats import BF16, ROW_BLOCK, Format, fp8
from finegemm.base.layout import Layout
from finegemm.base.operand import Operand
from finegemm.base.options import Settings


def _matrix(workspace: Workspace, rows: int, columns: int, dtype: torch.dtype) -> Layout:
    """Its columns include those that pad a row to whole vectors, so TMA can store it."""
    pitch = workspace.rows((rows, columns), dtype)
    return pitch.as_strided((1, rows, pitch.strides[0]), (0, *pitch.strides))


def _operand(workspace: Workspace, rows: int, columns: int, format: Format) -> Operand:
    data, blocks = _matrix(workspace, rows, columns, format.dtype), format.scales_shape((rows, columns))[1]
    scales = _matrix(workspace, blocks, rows, torch.float32).mT.matrices if format.is_scaled else None
    return Operand(data, scales, format)


def _unpadded(x: Operand, columns: int) -> Operand:
    return x._replace(data=x.data.narrow(2, 0, columns))


def _widens(job: Moe) -> bool:
    return "widening" in job.kind


def _obstacle(job: Moe) -> Declined | None:
    kinds = {(w.format.as_read, w.scales and w.scales.dtype) for w in (job.gate, job.up)}
    if job.format and not _widens(job):
        return None if formats.has_usual_scales(job.x, job.gate, job.up, job.down) else formats.OTHER_SCALES
    if not formats.has_usual_scales(job.x):
        return formats.OTHER_SCALES
    if len(kinds) > 1:
        return Declined("gate and up weights with the same kind of scales and zero points")
    return None if formats.has_even_groups(job.gate) and formats.has_even_groups(job.down) else formats.UNEVEN_GROUPS


class _Routed(NamedTuple):
    """The first product's left operand, and how its rows relate to the experts and to the slots."""

    launches: list[Launch]
    x: Operand
    groups: Groups
    token_of_row: Layout | None = None  # if the product gathers
    row_of_slot: Layout | None = None


def _sorted(
    job: Moe, x: Operand, quantization: Quantization | None, settings: Settings, workspace: Workspace
) -> _Routed:
    (experts, hidden, _), rows = job.down.shape, math.prod(job.ids.shape)
    ends, token_of_row, row_of_slot = (workspace.rows((n,), torch.int32).matrices for n in (experts, rows, rows))
    launches, groups = (
        [routing.sorting(job, ends, token_of_row, row_of_slot, settings)],
        Groups(ends, "ends", rows, experts),
    )
    if quantization:
        launches += quantizer.prepare(quantization, settings, workspace, runs_beside=True).launches
    if not _widens(job):
        return _Routed(launches, x, groups, token_of_row, row_of_slot)
    permuted = _unpadded(_operand(workspace, rows, hidden, _format_of_rows(job)), hidden)
    launches.append(routing.permuting(job, x, permuted, row_of_slot, settings))
    return _Routed(launches, permuted, groups, None, row_of_slot)


def _alone(
    job: Moe, x: Operand, quantization: Quantization | None, settings: Settings, workspace: Workspace
) -> _Routed:
    """One token needs no sorting: each of its slots is a row, and a group of its own."""
    first = row_passes.prepare_quantization(quantization, settings, workspace) if quantization else None
    assert not isinstance(first, Declined)
    groups = Groups(job.ids, "slots", job.ids.shape[2], job.down.shape[0])
    return _Routed([*first.launches] if first else [], x, groups)


def _format_of_rows(job: Moe) -> Format:
    """A tile has only 128 values of a row, so FP8 rows cannot have one scale for all."""
    return fp8(ROW_BLOCK, job.format.power_of_two) if job.format else job.x.format


def _routed(job: Moe, copies: Copies, settings: Settings, workspace: Workspace) -> _Routed:
    (_, tokens, hidden), quantization = job.out.shape, None
    if job.format and not job.x.scales:
        x = _unpadded(_operand(workspace, tokens, hidden, job.format), hidden)
        assert x.scales
        quantization = Quantization(job.x.data, x.data, x.scales, job.format)
    else:
        x = copies.gatherable("x", job.x)
    return (_alone if tokens == 1 else _sorted)(job, x.in_blocks_of_128, quantization, settings, workspace)


def prepare(job: Moe, settings: Settings, workspace: Workspace) -> Prepared | Declined:
    if obstacle := _obstacle(job):
        return obstacle
    (_, hidden, inner), copies, widens = job.down.shape, Copies("moe", workspace), _widens(job)
    launches, x, groups, token_of_row, row_of_slot = _routed(job, copies, settings, workspace)
    format = BF16 if widens and job.format else _format_of_rows(job)  # a widening second product is no faster in FP8
    readable = copies.widenable if widens else partial(copies.readable, k_major=True)
    (gate, gate_scale), (up, up_scale), (down, down_scale) = (
        formats.without_row_scales(readable(name, getattr(job, name))) for name in ("gate", "up", "down")
    )

    activated = _operand(workspace, groups.length, inner, format)
    results = _matrix(workspace, groups.length, hidden, torch.bfloat16 if job.format else format.dtype)
    gating = Gating(job.activation, up, job.biases[1], up_scale)
    requantized = activated.scales and (format, activated.scales)
    epilogue = Epilogue(job.biases[0], activation=gating, quantize=requantized, scale=gate_scale)
    inward = Product(x, gate, activated.data, epilogue, Prologue(gather=token_of_row))
    outward = Product(_unpadded(activated, inner), down, results, Epilogue(job.biases[2], scale=down_scale))
    early = groups._replace(known_early=groups.form == "slots")  # after any kernel of ours
    first = gated.prepare(GroupedProduct(inward, early if launches else groups, cuts_k=False), settings, workspace)
    second = grouped.prepare(GroupedProduct(outward, early, cuts_k=False), settings, workspace)
    launches += *first.launches, *second.launches, routing.combining(job, results, groups, row_of_slot, settings)
    return copies.before(f"{first.kernel}, {second.kernel}", *launches)
