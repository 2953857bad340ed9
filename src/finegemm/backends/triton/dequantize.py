"""Launches the dequantiser."""

from finegemm.backends.interface import Dequantization
from finegemm.backends.launches import Prepared, Workspace, on_addresses
from finegemm.backends.triton.encoding import encoded_arguments
from finegemm.backends.triton.kernels.decoding import dequantize
from finegemm.backends.triton.launch import Launcher, Size, matrices, tiling
from finegemm.backends.triton.targets import INTERPRETED, target_of
from finegemm.base.integers import ceil_div
from finegemm.base.options import Settings

_TILE = (128, 512) if INTERPRETED else (16, 256)  # the interpreter pays for each program


def prepare_dequantization(job: Dequantization, settings: Settings, workspace: Workspace) -> Prepared:
    x, (batch, height, width), (block_m, block_n) = job.x, job.x.shape, _TILE
    programs, tiles = tiling(batch, ceil_div(height, block_m), ceil_div(width, block_n))
    launch = Launcher(
        dequantize,
        programs,
        x.device,
        **encoded_arguments("x", 1, 3, x, target_of(x.device)),
        out=matrices(0, job.out),
        shape=(height, Size(width)),
        tiles=tiles,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
    return Prepared(f"dequantize_{x.format.name}", [on_addresses(launch, job.out, *x.parts)])
