"""Launches the quantiser, and the transposition that shares its parameters."""

import functools
import itertools
import math
from typing import Any, Literal, NamedTuple

import torch

from finegemm.backends.hopper.common import sources
from finegemm.backends.hopper.common.detours import is_noticeable
from finegemm.backends.hopper.common.sources import SHORT_NAMES, divisor, matrices, structs, type_code
from finegemm.backends.interface import CastTranspose, Quantization, Transposition
from finegemm.backends.launches import Declined, Launch, Prepared, Workspace
from finegemm.base.formats import BLOCKS, COLUMN_BLOCK, ROW_BLOCK, SQUARE_BLOCK, WHOLE, Format, fp8
from finegemm.base.integers import ceil_div
from finegemm.base.layout import Layout
from finegemm.base.notices import warn_once
from finegemm.base.operand import Operand
from finegemm.base.options import Settings
from finegemm.jit.compiler import Program
from finegemm.jit.driver import Geometry, Launcher

TILE, THREADS = 128, 256


class Quantizer(NamedTuple):
    """A variant of quantize.cu, or of rows.cu for a scale on each whole row."""

    dtype: torch.dtype
    format: Format
    transposes: bool
    grouped: bool = False
    prologue: Literal["plain", "swiglu", "swiglu_gradient"] | None = None  # of a cast-transpose; None for one result
    mixed: bool = False  # a cast-transpose's rowwise result has blocks of one row, beside the other's square ones


_TYPES = torch.bfloat16, torch.float16, torch.float32
_BY_ROW, _BY_COLUMN, _SQUARE = fp8(ROW_BLOCK), fp8(COLUMN_BLOCK), fp8(SQUARE_BLOCK)
_CAST_TRANSPOSES = (_SQUARE, False), (_BY_COLUMN, False), (_BY_COLUMN, True)
QUANTIZERS = [
    *(Quantizer(*choice) for choice in itertools.product(_TYPES, map(fp8, BLOCKS), (False, True))),
    *(Quantizer(dtype, fp8((1, WHOLE)), transposes=False) for dtype in _TYPES),
    *(Quantizer(dtype, _BY_ROW, transposes=False, grouped=True) for dtype in _TYPES),
    *(Quantizer(dtype, format, True, grouped=True) for dtype in _TYPES for format in (_BY_COLUMN, _SQUARE)),
    *(Quantizer(dtype, format, True, grouped, "plain") for dtype in _TYPES for format, grouped in _CAST_TRANSPOSES),
    *(Quantizer(dtype, _SQUARE, True, grouped, "plain", mixed=True) for dtype in _TYPES for grouped in (False, True)),
    *(Quantizer(torch.bfloat16, _BY_COLUMN, True, grouped, "swiglu") for grouped in (False, True)),
    *(Quantizer(torch.bfloat16, _BY_COLUMN, True, grouped, "swiglu_gradient") for grouped in (False, True)),
    *(Quantizer(torch.bfloat16, _SQUARE, True, grouped, "swiglu", mixed=True) for grouped in (False, True)),
]


@functools.cache
def program(quantizer: Quantizer) -> Program:
    (dtype, _, transposes, grouped, prologue, mixed), (rows, columns) = quantizer, quantizer.format.block
    if columns == WHOLE:
        constants = {"X_TYPE": type_code(dtype), "THREADS": THREADS}
        return sources.program(f"quantize_{SHORT_NAMES[dtype]}_rows", "quantize/rows.cu", "QuantizeParams", constants)
    name = f"quantize_{SHORT_NAMES[dtype]}_{rows}x{columns}" + "_transposing" * transposes + "_grouped" * grouped
    constants = {
        "X_TYPE": type_code(dtype),
        "SCALE_BLOCK_ROWS": rows,
        "SCALE_BLOCK_COLUMNS": columns,
        "ROWWISE_BLOCK_ROWS": 1 if mixed else columns,
        "TRANSPOSES": transposes,
        "GROUPED": grouped,
        "CAST_TRANSPOSE": prologue is not None,
        "PROLOGUE": sources.code_of("Prologue", prologue or "plain"),
    }
    name += f"_cast_transpose_{prologue}" * bool(prologue) + "_1x128" * mixed
    return sources.program(name, "quantize/quantize.cu", "QuantizeParams", constants)


@functools.cache
def transposer() -> Program:
    constants = {"X_TYPE": type_code(torch.bfloat16)}  # runs.cuh asks for one
    return sources.program("quantize_transpose_fp8", "quantize/transpose.cu", "QuantizeParams", constants)


def _quantized(data: Layout, scales: Layout | None, transposed: bool = False) -> Any:
    vectors = (data.mT if transposed else data).has_aligned_rows(8)
    return structs().Quantized(matrices(data), matrices(scales), data.shape[2], vectors)


def _prepared(job: Quantization, quantizer: Quantizer, settings: Settings, *others: Any, **fields: Any) -> Prepared:
    """`others` are the layouts of a cast-transpose's rowwise result and gate_up."""
    if job.x.is_column_major and is_noticeable(job.x):
        warn_once("quantize reads a column-major x slowly with groups, mixed blocks or row scales; make x row-major")
    batch, rows, columns = job.data.shape
    across = ceil_div(min(columns, job.x.shape[2]), TILE)  # SwiGLU's tiles have both gates and up values
    tiles = rows if job.format.is_rowwise_fp8 else across * ceil_div(rows, TILE)
    template = structs().QuantizeParams(
        x=matrices(job.x),
        result=_quantized(job.data, job.scales, quantizer.transposes),
        groups=sources.groups(job.groups) if job.groups else structs().Groups(),
        rows=rows,
        tiles_per_batch=divisor(tiles),
        tiles_per_row=divisor(across),
        x_vectors=job.x.has_aligned_rows(),
        power_of_two=job.format.power_of_two,
        smallest_amax=job.smallest_amax,
        triggers_pdl=settings.pdl_trigger,
        **fields,
    )

    def parameter(*addresses: int) -> Any:
        p = type(template).from_buffer_copy(template)
        p.x.data, p.result.data.data, p.result.scales.data, p.groups.data, *others = addresses
        if others:
            p.rowwise.data.data, p.rowwise.scales.data, p.gate_up.data.data, p.gate_up.scales.data = others
        return p

    stash_bytes = 4 * TILE * TILE * (quantizer.prologue == "swiglu_gradient")
    geometry = Geometry((batch * tiles, 1, 1), THREADS, stash_bytes, pdl=settings.overlap)
    launcher = Launcher(program(quantizer), job.x.device.index, geometry, parameter)
    return Prepared(program(quantizer).name, [Launch(launcher.bind, (*job.layouts, *others))])


def prepare(job: Quantization, settings: Settings, workspace: Workspace, runs_beside: bool = False) -> Prepared:
    """If it `runs_beside`, it shares no memory with the kernel before it."""
    if job.format.is_rowwise_fp8:
        return _prepared(job, Quantizer(job.x.dtype, job.format.as_read, False), settings, runs_beside=runs_beside)
    if job.x.is_column_major and not job.groups:  # the kernel reads along rows
        job = job._replace(x=job.x.mT, data=job.data.mT, scales=job.scales.mT, format=job.format.mT)
    transposes = job.groups.form == "ends" if job.groups else job.data.is_column_major
    quantizer = Quantizer(job.x.dtype, job.format.as_read, transposes, bool(job.groups))
    return _prepared(job, quantizer, settings, runs_beside=runs_beside)


def prepare_transposition(job: Transposition, settings: Settings, workspace: Workspace) -> Prepared:
    batch, rows, columns = job.x.shape
    across = ceil_div(columns, TILE)
    tiles = across * ceil_div(rows, TILE)
    template = structs().QuantizeParams(
        x=matrices(job.x),
        result=_quantized(job.out, None, transposed=True),
        rows=rows,
        tiles_per_batch=divisor(tiles),
        tiles_per_row=divisor(across),
        x_vectors=job.x.has_aligned_rows(8),
        triggers_pdl=settings.pdl_trigger,
    )

    def parameter(*addresses: int) -> Any:
        p = type(template).from_buffer_copy(template)
        p.x.data, p.result.data.data = addresses
        return p

    geometry = Geometry((batch * tiles, 1, 1), THREADS, pdl=settings.overlap)
    return Prepared(
        transposer().name, [Launch(Launcher(transposer(), job.x.device.index, geometry, parameter).bind, job)]
    )


def prepare_cast_transpose(job: CastTranspose, settings: Settings, workspace: Workspace) -> Prepared | Declined:
    columnwise, rowwise, activation, gate_up, backward = job
    prologue: Any = activation.name + "_gradient" * backward if activation else "plain"
    format, mixed = columnwise.format.as_read, rowwise.format.block != columnwise.format.mT.block
    quantizer = Quantizer(columnwise.x.dtype, format, True, bool(columnwise.groups), prologue, mixed)
    whole_tiles = not gate_up or (gate_up.data.shape[2] % (2 * TILE) == 0 and columnwise.x.has_aligned_rows())
    if quantizer not in QUANTIZERS or not whole_tiles:
        return Declined("values of up to 32 bits, and an MLP whose width is a multiple of 128")
    assert rowwise.scales
    # The kernel reads along rows. In the transpose, the two results change places.
    if columnwise.x.is_column_major and not (columnwise.groups or mixed):
        flipped = columnwise._replace(x=columnwise.x.mT, data=rowwise.data.mT, scales=rowwise.scales.mT)
        columnwise, rowwise = flipped, Operand(columnwise.data.mT, columnwise.scales.mT, rowwise.format)
    fields = {name: _quantized(*x.layouts) for name, x in {"rowwise": rowwise, "gate_up": gate_up}.items() if x}
    others = *rowwise.layouts, *(gate_up.layouts if gate_up else (None, None))
    return _prepared(
        columnwise, quantizer, settings, *others, limit=(activation and activation.limit) or math.inf, **fields
    )
