"""Launches the kernel that adds up partial results."""

import functools
from typing import Any

from finegemm.backends.hopper.common import sources
from finegemm.backends.hopper.common.sources import divisor, matrices, structs, type_code
from finegemm.backends.interface import Product
from finegemm.backends.launches import Launch
from finegemm.base.integers import ceil_div
from finegemm.base.layout import Layout
from finegemm.base.options import Settings
from finegemm.jit.compiler import Program
from finegemm.jit.driver import Geometry, Launcher

THREADS = 128


@functools.cache
def program() -> Program:
    return sources.program("add_slabs", "gemm/add_slabs.cu", "AddSlabsParams", {"THREADS": THREADS})


def adding(slabs: Layout, job: Product, settings: Settings) -> Launch:
    _, rows, columns = job.out.shape
    blank = structs().AddSlabsParams(
        slabs=matrices(slabs),
        out=matrices(job.out),
        quads_per_row=divisor(ceil_div(columns, 4)),
        count=slabs.shape[0],
        rows=rows,
        columns=columns,
        out_type=type_code(job.out.dtype),
        accumulate=job.epilogue.accumulate,
        triggers_pdl=settings.pdl_trigger,
    )

    def parameter(*addresses: int) -> Any:
        p = type(blank).from_buffer_copy(blank)
        p.slabs.data, p.out.data = addresses
        return p

    ctas = ceil_div(4 * rows * blank.quads_per_row.value, THREADS)
    geometry = Geometry((ctas, 1, 1), THREADS, pdl=settings.overlap)
    return Launch(Launcher(program(), job.out.device.index, geometry, parameter).bind, (slabs, job.out))
