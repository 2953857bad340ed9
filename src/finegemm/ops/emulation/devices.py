"""What the cost model knows of a device."""

import functools
import os
from collections.abc import Callable

import torch

from finegemm import backends
from finegemm.backends.emulator import UNIT, Integers, residue_bytes
from finegemm.base.options import Settings
from finegemm.base.shielding import shielded
from finegemm.ops.emulation.cost import Rates

H100 = Rates(byte_operations=1500e12, bytes=2.7e12, fp32_flops=52e12, fp64_flops=56e12)  # sustained
_KNOWN = {("hopper", "NVIDIA H100 80GB HBM3"): H100}


@functools.cache
def rates_of(backend: str, device: torch.device) -> Rates:
    """Fixed for a known device, so that every process takes the same routes there."""
    return _KNOWN.get((backend, torch.cuda.get_device_name(device))) or measured_rates(backend, device)


@shielded
def measured_rates(backend: str, device: torch.device) -> Rates:
    """Takes about 200 MB, and a fraction of a second."""
    side, moduli, generator = 2048, 16, torch.Generator(device).manual_seed(0)

    def seconds(call: Callable[[], object]) -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(5)]
        for event in events:
            call()
            event.record(torch.cuda.current_stream(device))
        events[-1].synchronize()
        return min(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1e3

    def flops(dtype: torch.dtype) -> float:
        x = torch.randn(side, side, dtype=dtype, device=device, generator=generator)
        return 2 * side**3 / seconds(functools.partial(torch.mm, x, x, out=torch.empty_like(x)))

    fp32_flops, fp64_flops = flops(torch.float32), flops(torch.float64)
    emulator = backends.ALL[backend].emulator(device, Settings())
    x, y = torch.randint(
        163, (2, residue_bytes(moduli, side, side)), dtype=torch.uint8, device=device, generator=generator
    )
    operations = 2 * moduli * side**3 / seconds(lambda: emulator.multiply(x, x, moduli, (side, side, side), y))
    values, out = torch.randn(2, side, side, dtype=torch.float64, device=device, generator=generator)
    integers = Integers(values, emulator.survey(values, None), 60 * UNIT)
    splitting = seconds(lambda: emulator.split(integers, moduli, False, x))
    recombining = seconds(lambda: emulator.recombine(y, moduli, integers, integers, out, None, False))
    return Rates(operations, 2 * (len(x) + out.nbytes) / (splitting + recombining), fp32_flops, fp64_flops)


@functools.cache
def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 8 << 30


def workspace_of(device: torch.device, settings: Settings) -> int:
    return memory_of(device) // 5 if settings.workspace_bytes < 0 else settings.workspace_bytes


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
