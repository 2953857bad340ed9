"""A Mixture-of-Experts layer in five kernels: sort, quantise, gather with gate, up and SwiGLU, down, combine.

A row is a slot, sorted by expert.
"""

import torch

from finegemm.backends.hopper.common.detours import Copies
from finegemm.backends.hopper.gemm import gated, grouped
from finegemm.backends.hopper.moe import routing
from finegemm.backends.hopper.quantize import quantizer
from finegemm.backends.interface import Epilogue, GroupedProduct, Groups, Moe, Product, Prologue, Quantization
from finegemm.backends.launches import Declined, Prepared, Workspace
from finegemm.base.formats import UNSCALED, Format
from finegemm.base.layout import Layout
from finegemm.base.operand import Operand
from finegemm.base.options import Settings


def _matrix(workspace: Workspace, rows: int, columns: int, dtype: torch.dtype) -> Layout:
    """Its columns include those that pad a row to whole vectors, so TMA can store it."""
    pitch = workspace.rows((rows, columns), dtype)
    return pitch.as_strided((1, rows, pitch.strides[0]), (0, *pitch.strides))


def _operand(workspace: Workspace, rows: int, columns: int, format: Format) -> Operand:
    data, blocks = _matrix(workspace, rows, columns, format.dtype), format.scales_shape((rows, columns))[1]
    scales = _matrix(workspace, blocks, rows, torch.float32).mT if format.is_scaled else None
    return Operand(data, scales, format)


def _unpadded(x: Operand, columns: int) -> Operand:
    return x._replace(data=x.data.narrow(2, 0, columns))


def prepare(job: Moe, settings: Settings, workspace: Workspace) -> Prepared | Declined:
    if any(job.biases) or job.activation.name != "swiglu":
        return Declined("SwiGLU without biases")
    (experts, hidden, inner), (_, tokens, top_k) = job.down.data.shape, job.ids.shape
    rows, format, copies = tokens * top_k, job.format or UNSCALED[job.down.data.dtype], Copies("moe", workspace)
    ends, token_of_row, row_of_slot = (workspace.rows((n,), torch.int32).matrices for n in (experts, rows, rows))
    launches, groups = (
        [routing.sorting(job, ends, token_of_row, row_of_slot, settings)],
        Groups(ends, "ends", rows, experts),
    )
    if job.format and not job.x.scales:
        x = _unpadded(_operand(workspace, tokens, hidden, format), hidden)
        assert x.scales
        first = Quantization(job.x.data, x.data, x.scales, format)
        launches += quantizer.prepare(first, settings, workspace, runs_beside=True).launches
    else:
        x = copies.gatherable("x", job.x)
    gate, up, down = (copies.readable(name, getattr(job, name), k_major=True) for name in ("gate", "up", "down"))

    activated = _operand(workspace, rows, inner, format)
    results = _matrix(workspace, rows, hidden, torch.bfloat16 if job.format else format.dtype)
    epilogue = Epilogue(activation=(job.activation, up), quantize=activated.scales and (format, activated.scales))
    inward = Product(x, gate, activated.data, epilogue, Prologue(gather=token_of_row))
    outward = Product(_unpadded(activated, inner), down, results)
    products = [
        gated.prepare(GroupedProduct(inward, groups, cuts_k=False), settings),
        grouped.prepare(GroupedProduct(outward, groups, cuts_k=False), settings, workspace),
    ]
    launches += *products[0].launches, *products[1].launches, routing.combining(job, results, row_of_slot, settings)
    return copies.before(", ".join(product.kernel for product in products), *launches)
