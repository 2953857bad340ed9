"""The OpenCL devices that there are, and the choice between them."""

import functools
import os
import re
from contextlib import suppress
from typing import Any

import pyopencl as cl

from finegemm.backends.opencl.config import Limits

_KINDS = "discrete GPU", "integrated GPU", "accelerator", "CPU"  # the best first
NO_DEVICE = (
    "there is no OpenCL 1.2 device; install your GPU's OpenCL driver, or PoCL for the CPU "
    "(`apt install pocl-opencl-icd`, or `pip install pyopencl[pocl]`)"
)
FORKED = "this process was forked after OpenCL had started, which drivers do not survive; use the start method 'spawn'"


def _can_run_kernels(device: Any) -> bool:
    version = re.search(r"(\d+)\.(\d+)", device.opencl_c_version)
    has_long = device.profile == "FULL_PROFILE" or "cles_khr_int64" in device.extensions
    is_recent = version is not None and (int(version[1]), int(version[2])) >= (1, 2)
    return bool(is_recent and has_long and device.available and device.compiler_available and device.endian_little)


@functools.cache
def _listing() -> tuple[int, list[Any]]:
    """The process that started the drivers, and their devices. One broken driver hides no other."""
    found: list[Any] = []
    with suppress(cl.Error):  # there is no platform
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                found += filter(_can_run_kernels, platform.get_devices())
    return os.getpid(), found


def devices() -> list[Any]:
    return _listing()[1]


def obstacle() -> str | None:
    process, found = _listing()
    return NO_DEVICE if not found else FORKED if process != os.getpid() else None


def kind_of(device: Any) -> str:
    if device.type & cl.device_type.CPU:
        return "CPU"
    if device.type & cl.device_type.GPU:
        return "integrated GPU" if device.host_unified_memory else "discrete GPU"
    return "accelerator"


def limits_of(device: Any) -> Limits:
    kind, memory = kind_of(device), device.global_mem_size
    return Limits(
        kind,
        device.max_compute_units,
        min(device.max_work_group_size, device.max_work_item_sizes[0]),
        device.local_mem_size,
        min(device.max_mem_alloc_size, memory // 8),  # all of a launch's buffers must fit at once
        memory,
        keeps_subnormals=kind == "discrete GPU" and bool(device.single_fp_config & cl.device_fp_config.DENORM),
    )


def device_lines() -> list[str]:
    """One for each device."""
    return [
        f"{number}: {device.name.strip()} ({device.platform.name.strip()}), {kind_of(device)}, "
        f"{device.global_mem_size / 2**30:.1f} GiB, {'with' if 'cl_khr_fp64' in device.extensions else 'without'} FP64"
        for number, device in enumerate(devices())
    ]


def has_fast_device() -> bool:
    """Whether there is a discrete GPU."""
    try:
        return any(kind_of(device) == "discrete GPU" for device in devices())
    except Exception:  # whatever is wrong with a driver, the other back ends still work
        return False


def number_of(name: str) -> int:
    """Of the best device that the setting `opencl_device` names. Digits that are no device's number may be a name."""
    found = devices()
    if name.isdecimal() and int(name) < len(found):
        return int(name)
    is_number = name.isdecimal() and len(name) < 3
    matches = [i for i, device in enumerate(found) if name == "auto" or name.lower() in device.name.lower()]
    if is_number or not matches:
        listed = "; ".join(device_lines())
        raise ValueError(f"opencl_device is {name!r}; expected 'auto', or the number or part of the name of: {listed}")
    return min(matches, key=lambda i: (_KINDS.index(kind_of(found[i])), -found[i].global_mem_size))
