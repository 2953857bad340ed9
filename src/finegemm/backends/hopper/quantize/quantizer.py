"""Launches the quantiser."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegemm.backends.hopper.common import sources
from finegemm.backends.hopper.common.detours import declined, is_noticeable
from finegemm.backends.hopper.common.sources import SHORT_NAMES, divisor, matrices, structs, type_code
from finegemm.backends.interface import Operand, Origin, Prepared, Quantization, TwoWays
from finegemm.base.integers import ceil_div
from finegemm.base.layout import Layout
from finegemm.base.notices import warn_once
from finegemm.base.options import Settings
from finegemm.base.quantized import BLOCKS, Block
from finegemm.jit.compiler import Program
from finegemm.jit.driver import Geometry, Launcher, address

TILE, THREADS = 128, 256


class Quantizer(NamedTuple):
    """A variant of quantize.cu."""

    dtype: torch.dtype
    scale_block: Block
    transposes: bool
    grouped: bool = False
    origin: Origin | None = None  # of a cast-transpose's values; None for a single result


_TYPES = torch.bfloat16, torch.float16, torch.float32
_CAST_TRANSPOSES = ((128, 128), False), ((128, 1), False), ((128, 1), True)
QUANTIZERS = [
    *(Quantizer(*choice) for choice in itertools.product(_TYPES, BLOCKS, (False, True))),
    *(Quantizer(dtype, (1, 128), transposes=False, grouped=True) for dtype in _TYPES),
    *(Quantizer(dtype, (128, 1), transposes=True, grouped=True) for dtype in _TYPES),
    *(Quantizer(dtype, block, True, grouped, "plain") for dtype in _TYPES for block, grouped in _CAST_TRANSPOSES),
    Quantizer(torch.bfloat16, (128, 1), True, True, "swiglu"),
    Quantizer(torch.bfloat16, (128, 1), True, True, "swiglu_gradient"),
]


@functools.cache
def program(quantizer: Quantizer) -> Program:
    dtype, (rows, columns), transposes, grouped, origin = quantizer
    name = f"quantize_{SHORT_NAMES[dtype]}_{rows}x{columns}" + "_transposing" * transposes + "_grouped" * grouped
    constants = {
        "X_TYPE": type_code(dtype),
        "SCALE_BLOCK_ROWS": rows,
        "SCALE_BLOCK_COLUMNS": columns,
        "TRANSPOSES": transposes,
        "GROUPED": grouped,
        "CAST_TRANSPOSE": origin is not None,
        "ORIGIN": sources.code_of("Origin", origin or "plain"),
    }
    name += f"_cast_transpose_{origin}" * bool(origin)
    return sources.program(name, "quantize/quantize.cu", "QuantizeParams", constants)


def _quantized(data: Layout, scales: Layout | None, transposed: bool = False) -> Any:
    assert scales
    vectors = (data.mT if transposed else data).has_aligned_rows(8)
    return structs().Quantized(matrices(data), matrices(scales), data.shape[2], vectors)


def _is_column_major(x: Layout) -> bool:
    return x.strides[1] == 1 and x.strides[2] != 1


def _launcher(job: Quantization, quantizer: Quantizer, settings: Settings, **fields: Any) -> Launcher:
    if _is_column_major(job.x) and is_noticeable(job.x):
        warn_once("quantize reads a column-major x slowly when it has groups; make x row-major")
    batch, rows, columns = job.data.shape
    across = ceil_div(min(columns, job.x.shape[2]), TILE)  # SwiGLU's tiles have both gates and up values
    tiles = across * ceil_div(rows, TILE)
    template = structs().QuantizeParams(
        x=matrices(job.x),
        result=_quantized(job.data, job.scales, quantizer.transposes),
        groups=sources.groups(job.groups) if job.groups else structs().Groups(),
        rows=rows,
        tiles_per_batch=divisor(tiles),
        tiles_per_row=divisor(across),
        x_vectors=job.x.has_aligned_rows(),
        power_of_two=job.power_of_two,
        smallest_amax=job.smallest_amax,
        triggers_pdl=settings.next_may_start,
        **fields,
    )

    def parameter(*addresses: int) -> Any:
        p = type(template).from_buffer_copy(template)
        p.x.data, p.result.data.data, p.result.scales.data, p.groups.data, *others = addresses
        if others:
            p.rowwise.data.data, p.rowwise.scales.data, p.gate_up.data.data, p.gate_up.scales.data = others
        return p

    stash_bytes = 4 * TILE * TILE * (quantizer.origin == "swiglu_gradient")
    geometry = Geometry((batch * tiles, 1, 1), THREADS, stash_bytes, overlap=settings.overlap)
    return Launcher(program(quantizer), job.device.index, geometry, parameter)


def launcher(job: Quantization, settings: Settings, runs_beside: bool = False) -> tuple[str, Launcher]:
    """The kernel's name, and what to call with the addresses of x, data, scales and the groups' entries."""
    if _is_column_major(job.x) and not job.groups:  # the kernel reads along rows
        job = job._replace(x=job.x.mT, data=job.data.mT, scales=job.scales.mT, block=(job.block[1], job.block[0]))
    transposes = job.block[1] == 1 if job.groups else _is_column_major(job.data)
    quantizer = Quantizer(job.x.dtype, job.block, transposes, bool(job.groups))
    return program(quantizer).name, _launcher(job, quantizer, settings, runs_beside=runs_beside)


def prepare_cast_transpose(job: TwoWays, settings: Settings) -> Prepared | None:
    columnwise, rowwise, origin, gate_up, limit = job
    quantizer = Quantizer(columnwise.x.dtype, columnwise.block, True, bool(columnwise.groups), origin)
    whole_tiles = not gate_up or (gate_up.data.shape[2] % (2 * TILE) == 0 and columnwise.x.has_aligned_rows())
    if quantizer not in QUANTIZERS or not whole_tiles:
        return declined("the cast-transpose", "values of up to 32 bits, and experts whose width is a multiple of 128")
    assert rowwise.scales
    # The kernel reads along rows. In the transpose, the two results change places.
    flips = _is_column_major(columnwise.x) and not columnwise.groups
    if flips:
        flipped = columnwise._replace(x=columnwise.x.mT, data=rowwise.data.mT, scales=rowwise.scales.mT)
        columnwise, rowwise = flipped, Operand(columnwise.data.mT, columnwise.scales.mT)
    fields = {name: _quantized(x.data, x.scales) for name, x in {"rowwise": rowwise, "gate_up": gate_up}.items() if x}
    launch = _launcher(columnwise, quantizer, settings, limit=limit or math.inf, **fields)

    def run(*tensors: Tensor | None) -> None:
        x, data, scales, entries, rowwise_data, rowwise_scales, *others = map(address, tensors)
        if flips:
            data, scales, rowwise_data, rowwise_scales = rowwise_data, rowwise_scales, data, scales
        launch(x, data, scales, entries, rowwise_data, rowwise_scales, *others)

    return Prepared(program(quantizer).name, run)


def prepare_quantization(job: Quantization, settings: Settings) -> Prepared:
    name, launch = launcher(job, settings)

    def run(x: Tensor, data: Tensor, scales: Tensor, entries: Tensor | None) -> None:
        launch(x.data_ptr(), data.data_ptr(), scales.data_ptr(), address(entries))

    return Prepared(name, run)
