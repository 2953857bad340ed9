"""The back ends, and the choice between them."""

import functools

import torch

from finegemm.backends import hopper, plain
from finegemm.backends.interface import Backend
from finegemm.backends.portable import Portable
from finegemm.base.notices import warn_once
from finegemm.jit import driver

_triton = Portable("triton", "triton", "Triton comes with torch's GPU builds for Linux, or by `pip install triton`")
_decoding = Portable("triton-decoding", "triton", _triton.remedy)
_opencl = Portable("opencl", "opencl", "install it with `pip install pyopencl`")
_cpu = Portable("cpu", "cpu", "install it with `pip install llvmlite`")

# The last one serves every device.
ALL: dict[str, Backend] = {backend.NAME: backend for backend in (hopper, _triton, _decoding, _opencl, _cpu, plain)}


def candidates(device: torch.device) -> list[Backend]:
    """For "auto", fastest first."""
    if device.type == "cpu":
        return [_opencl, _cpu] if _opencl.is_preferred else [_cpu]
    return [hopper, _triton] if device.type == "cuda" else []


def choose(name: str, device: torch.device) -> Backend:
    """The back end of that name, or for "auto" the fastest that serves the device."""
    if name != "auto":
        if obstacle := ALL[name].obstacle(device):
            raise ValueError(f"backend is {name!r}, but {obstacle}; use backend='auto'")
        return ALL[name]
    obstacles: list[str] = []
    for backend in candidates(device):
        if (obstacle := backend.obstacle(device)) is None:
            if obstacles and hopper.is_made_for(device):
                warn_once(f"using the slower {backend.NAME!r} back end, because {obstacles[0]}")
            return backend
        obstacles.append(obstacle)
    if obstacles:
        warn_once(f"using the slow {plain.NAME!r} back end, because {'; and '.join(obstacles)}")
    return plain


@functools.cache
def _plans_by_partition(device: torch.device) -> bool:
    return hopper.obstacle(device) is None


def partition_of(device: torch.device) -> int:
    """All that plans depend on, apart from the job and the settings: the green context, or 0 for the whole device."""
    return driver.current_partition(device.index) if _plans_by_partition(device) else 0
