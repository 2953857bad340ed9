"""A Mixture-of-Experts layer in a few kernels: sort, quantise, gather with gate, up and activation, down, combine.

A row is a slot, sorted by expert. Kernels that widen their weights have no time to gather, so one more does that.
"""

from functools import partial

import torch

from finegemm.backends.hopper.common.detours import Copies
from finegemm.backends.hopper.gemm import formats, gated, grouped
from finegemm.backends.hopper.moe import routing
from finegemm.backends.hopper.quantize import quantizer
from finegemm.backends.interface import Epilogue, Gating, GroupedProduct, Groups, Moe, Product, Prologue, Quantization
from finegemm.backends.launches import Declined, Prepared, Workspace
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


def prepare(job: Moe, settings: Settings, workspace: Workspace) -> Prepared | Declined:
    if obstacle := _obstacle(job):
        return obstacle
    (experts, hidden, inner), (_, tokens, top_k) = job.down.shape, job.ids.shape
    rows, copies = tokens * top_k, Copies("moe", workspace)
    ends, token_of_row, row_of_slot = (workspace.rows((n,), torch.int32).matrices for n in (experts, rows, rows))
    launches = [routing.sorting(job, ends, token_of_row, row_of_slot, settings)]
    if job.format and not job.x.scales:
        x = _unpadded(_operand(workspace, tokens, hidden, job.format), hidden)
        assert x.scales
        first = Quantization(job.x.data, x.data, x.scales, job.format)
        launches += quantizer.prepare(first, settings, workspace, runs_beside=True).launches
    else:
        x = copies.gatherable("x", job.x)
    # A tile has only 128 values of a row, so FP8 rows cannot have one scale for all.
    widens, format = _widens(job), fp8(ROW_BLOCK, job.format.power_of_two) if job.format else job.x.format
    x, prologue = x.in_blocks_of_128, Prologue(gather=token_of_row)
    if widens:
        unsorted, x, prologue = x, _unpadded(_operand(workspace, rows, hidden, format), hidden), Prologue()
        launches.append(routing.permuting(job, unsorted, x, row_of_slot, settings))
        format = BF16 if job.format else format  # the second product is no faster in FP8
    readable = copies.widenable if widens else partial(copies.readable, k_major=True)
    (gate, gate_scale), (up, up_scale), (down, down_scale) = (
        formats.without_row_scales(readable(name, getattr(job, name))) for name in ("gate", "up", "down")
    )

    activated, groups = _operand(workspace, rows, inner, format), Groups(ends, "ends", rows, experts)
    results = _matrix(workspace, rows, hidden, torch.bfloat16 if job.format else format.dtype)
    gating = Gating(job.activation, up, job.biases[1], up_scale)
    requantized = activated.scales and (format, activated.scales)
    epilogue = Epilogue(job.biases[0], activation=gating, quantize=requantized, scale=gate_scale)
    inward = Product(x, gate, activated.data, epilogue, prologue)
    outward = Product(_unpadded(activated, inner), down, results, Epilogue(job.biases[2], scale=down_scale))
    products = [
        module.prepare(GroupedProduct(product, groups, cuts_k=False), settings, workspace)
        for module, product in ((gated, inward), (grouped, outward))
    ]
    launches += *products[0].launches, *products[1].launches, routing.combining(job, results, row_of_slot, settings)
    return copies.before(", ".join(product.kernel for product in products), *launches)
