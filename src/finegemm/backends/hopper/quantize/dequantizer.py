"""Launches the kernel that widens a whole operand."""

import functools
import itertools
from typing import Any

import torch

from finegemm.backends.hopper.common import sources
from finegemm.backends.hopper.common.detours import Copies
from finegemm.backends.hopper.common.sources import SHORT_NAMES, divisor, matrices, scale_code, structs, type_code
from finegemm.backends.interface import Dequantization
from finegemm.backends.launches import Declined, Launch, Prepared, Workspace
from finegemm.base.formats import SCALED
from finegemm.base.integers import ceil_div
from finegemm.base.options import Settings
from finegemm.jit.compiler import Program
from finegemm.jit.driver import Geometry, Launcher

THREADS, ROWS = 128, 4
_TYPES = torch.bfloat16, torch.float16


@functools.cache
def program(element: str, dtype: torch.dtype) -> Program:
    constants = {
        "ELEMENT": sources.code_of("Element", element),
        "OUT_TYPE": type_code(dtype),
        "THREADS": THREADS,
        "ROWS": ROWS,
    }
    name = f"dequantize_{element}_to_{SHORT_NAMES[dtype]}"
    return sources.program(name, "quantize/dequantize.cu", "DequantizeParams", constants)


def every_program() -> list[Program]:
    elements = dict.fromkeys(format.element for format in SCALED.values())
    return list(itertools.starmap(program, itertools.product(elements, _TYPES)))


def prepare(job: Dequantization, settings: Settings, workspace: Workspace) -> Prepared | Declined:
    if job.out.dtype not in _TYPES:
        return Declined("a 16-bit result", is_slow=False)
    copies = Copies("matmul", workspace)
    x = copies.readable("a Quantized", job.x, k_major=True)
    assert x.scales
    (batch, rows, columns), layouts = x.shape, (*x.layouts, x.zero_points, x.global_scale, job.out)
    across = ceil_div(columns, 8 * THREADS)
    ctas = across * ceil_div(rows, ROWS)
    blank = structs().DequantizeParams(
        *map(matrices, layouts),
        ctas_per_batch=divisor(ctas),
        ctas_per_row=divisor(across),
        runs_per_scale=divisor(x.format.block[1] // 8),
        rows=rows,
        row_bytes=x.data.shape[2],
        row_shift=x.format.block[0].bit_length() - 1,
        scale_type=scale_code(x.scales.dtype),
        triggers_pdl=settings.pdl_trigger,
    )

    def parameter(*addresses: int) -> Any:
        p = type(blank).from_buffer_copy(blank)
        p.data.data, p.scales.data, p.zero_points.data, p.global_scale.data, p.out.data = addresses
        return p

    kernel, geometry = (
        program(x.format.element, job.out.dtype),
        Geometry((batch * ctas, 1, 1), THREADS, pdl=settings.overlap),
    )
    return copies.before(kernel.name, Launch(Launcher(kernel, job.out.device.index, geometry, parameter).bind, layouts))
