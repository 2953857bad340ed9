"""Quantises by the reference, piece by piece."""

import torch
from torch import Tensor

from finegemm import reference
from finegemm.backends.interface import Quantization
from finegemm.backends.launches import Prepared, Workspace, on_tensors
from finegemm.backends.plain.pieces import PIECE_ELEMENTS, blocks, pieces, whole_rows
from finegemm.base.groups import counted_rows, spans
from finegemm.base.options import Settings
from finegemm.reference.quantize import matrix_amax, rounded

# On a CPU, small temporaries stay in the cache, and malloc keeps few of them once they are freed.
CPU_PIECE_ELEMENTS = 1 << 17


def prepare_quantization(job: Quantization, settings: Settings, workspace: Workspace) -> Prepared:
    elements = CPU_PIECE_ELEMENTS if job.x.device.type == "cpu" else PIECE_ELEMENTS

    def run(x: Tensor, data: Tensor, scales: Tensor, entries: Tensor | None) -> None:
        data = data.view(torch.uint8)
        counted = sources = None
        if job.groups and entries is not None:
            if job.groups.form == "ends":
                sources = spans(entries[0, 0], job.groups.length).rows_in_blocks()[1].flatten()
            else:
                counted = counted_rows(entries[0, 0], job.groups.length)

        for batch, rows, columns in pieces(job.data.shape, 128, elements):
            if sources is None:
                values = x[batch, rows, columns]
            else:
                values = torch.where(sources[rows, None] < 0, 0, x[batch, sources[rows], columns])
            piece = reference.quantize(values, job.format.block, job.format.power_of_two, job.smallest_amax)
            piece_scales = scales[batch, blocks(rows, job.format.block[0]), blocks(columns, job.format.block[1])]
            for old, new in (data[batch, rows, columns], piece.data.view(torch.uint8)), (piece_scales, piece.scales):
                old.copy_(new if counted is None else torch.where(counted[batch, rows], new, old))

    return Prepared("reference", [on_tensors(run, *job.layouts)])


def prepare_weights(job: Quantization, settings: Settings, workspace: Workspace) -> Prepared:
    """For the formats whose blocks may be longer than a piece's side. There are no groups."""
    if job.format.block[1] == 1:
        job = job._replace(x=job.x.mT, data=job.data.mT, scales=job.scales.mT, format=job.format.mT)
    format = job.format

    def run(x: Tensor, data: Tensor, scales: Tensor, global_scale: Tensor | None) -> None:
        largest = x.new_zeros(len(x), 1, 1)
        for batch, rows in whole_rows(job.x.shape):
            if (found := matrix_amax(x[batch, rows], format)) is not None:
                largest[batch] = torch.maximum(largest[batch], found)
        for batch, rows in whole_rows(job.x.shape):
            known = None if found is None else largest[batch]
            piece = rounded(x[batch, rows], format, scales.dtype, known, job.smallest_amax)
            data[batch, rows], scales[batch, blocks(rows, format.block[0])] = piece.data, piece.scales
            if global_scale is not None:
                global_scale[batch] = piece._parts[2]

    return Prepared("reference", [on_tensors(run, job.x, job.data, job.scales, job.global_scale)])
