"""Compiles a kernel for the layouts of its arguments, and launches it on any addresses.

Triton specialises a kernel on its integers' values. Here it sees stand-ins, so a plain integer never compiles anything.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from finegemm.backends.interface import Groups
from finegemm.backends.triton.targets import INTERPRETED
from finegemm.base import forks
from finegemm.base.integers import ceil_div
from finegemm.base.layout import ALIGNMENT, Layout
from finegemm.jit import driver
from finegemm.jit.cache import compiling

_interpreter = threading.Lock()  # it patches Triton's language while it runs


@dataclass(frozen=True)
class Pointer:
    """The address that each launch passes at `index`."""

    index: int
    dtype: torch.dtype
    misalignment: int = 0

    def data_ptr(self) -> int:
        return self.misalignment


@dataclass(frozen=True)
class TmaOperand:
    """Aligned matrices that TMA reads in boxes."""

    pointer: Pointer
    layout: Layout
    box: tuple[int, int]

    def descriptor(self, base: Any) -> TensorDescriptor:
        (batch, rows, columns), (batch_stride, row_stride, _) = self.layout.shape, self.layout.strides
        strides = [batch_stride or ALIGNMENT, row_stride or ALIGNMENT, 1]
        return TensorDescriptor(base, [batch, rows, columns], strides, [1, *self.box])


class Given(int):
    """An integer that each launch passes among its addresses, at this index."""


class Size(int):
    """An integer that the kernel is specialised on, for vector loads: whether it is a multiple of 16."""


class Stride(Size):
    """As a Size, and also whether it is 1."""


class Int64(int):
    """An integer that may need 64 bits."""


def matrices(index: int, layout: Layout | None, dtype: torch.dtype | None = None, vectors: bool = True) -> Any:
    """An address and its strides. Without `vectors`, one kernel serves all strides and addresses."""
    if layout is None:
        return None
    pointer = Pointer(index, dtype or layout.dtype, layout.misalignment if vectors else 1)
    return pointer, *map(Stride if vectors else Int64, layout.strides)


def divisor(value: int) -> tuple[int, int, int]:
    """As kernels/indexing.py divides by it."""
    shift = 31 + (value - 1).bit_length()
    return value, Int64(ceil_div(1 << shift, value)), shift


def tiling(layers: int, down: int, across: int, swizzle: int = 1) -> tuple[int, tuple[Any, ...]]:
    """The number of programs, and their `tiles`. A swizzle group is up to `swizzle` tiles high, and may overhang."""
    groups = ceil_div(down, swizzle)
    height = ceil_div(down, groups)
    return layers * groups * height * across, tuple(map(divisor, (height, across, groups)))


def group_arguments(index: int, groups: Groups | None) -> dict[str, Any]:
    if groups is None:
        return {"groups": None, "FORM": None, "ALIGNMENT": 1, "ROOM": 0}
    entries, stride = Pointer(index, groups.entries.dtype, 1), Int64(groups.entries.strides[2])
    room = max(2 ** groups.number.bit_length(), 64) if groups.form in ("ends", "sizes") else 0
    return {
        "groups": (entries, stride, groups.number, groups.length),
        "FORM": groups.form,
        "ALIGNMENT": groups.alignment,
        "ROOM": room,
    }


def _stand_in(value: Any) -> Any:
    if isinstance(value, TmaOperand):
        return value.descriptor(value.pointer)
    if isinstance(value, Stride):
        return 1 if value == 1 else (1 << 40) + (value % 16 != 0)
    if isinstance(value, Size):
        return 16 + (value % 16 != 0)
    if isinstance(value, int):
        return (1 << 40 if isinstance(value, Int64) else 16) + 1
    return value


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    return tuple(_mapped(function, x) for x in value) if type(value) is tuple else function(value)


def _tensor_at(address: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_byte * dtype.itemsize).from_address(address), dtype=dtype)


def compiled(kernel: Any, arguments: dict[str, Any]) -> Any:
    """For the current device. Triton keeps it, in memory and on disk."""
    given = {
        name: value if name.isupper() or name not in kernel.arg_names else _mapped(_stand_in, value)
        for name, value in arguments.items()
    }
    return kernel.warmup(grid=(1,), **given)


class Launcher:
    """Names in capitals are the kernel's constants, and those that it lacks are Triton's options."""

    def __init__(self, kernel: Any, programs: int, device: torch.device, **arguments: Any) -> None:
        self._device, self._template = device, tuple(arguments[name] for name in kernel.arg_names)
        self._arguments = functools.lru_cache(64)(self._filled)
        self._uses_tma = any(isinstance(value, TmaOperand) for value in self._template)
        if INTERPRETED:
            self._start = kernel[(programs,)]
            return
        with torch.cuda.device(device), compiling():
            self._start = compiled(kernel, arguments)[programs, 1, 1]

    def _filled(self, addresses: tuple[int, ...]) -> tuple[Any, ...]:
        def fill(value: Any) -> Any:
            if isinstance(value, TmaOperand):
                pointer = value.pointer
                return value.descriptor(fill(pointer) if INTERPRETED else Pointer(0, pointer.dtype, fill(pointer)))
            if isinstance(value, Pointer):
                return _tensor_at(addresses[value.index], value.dtype) if INTERPRETED else addresses[value.index]
            if isinstance(value, Given):
                return addresses[value]
            return int(value) if isinstance(value, Size | Int64) else value

        return _mapped(fill, self._template)

    def __call__(self, *addresses: int) -> None:
        if INTERPRETED:
            import numpy  # here, because only the interpreter needs it

            with forks.delayed(_interpreter), numpy.errstate(all="ignore"):
                self._start(*self._filled(addresses))
        elif self._uses_tma and not driver.has_context(self._device.index):
            with driver.on_device(self._device.index):  # Triton encodes its TMA descriptors before it sets a context
                self(*addresses)
        elif torch.cuda.current_device() == self._device.index:
            self._start(*self._arguments(addresses), stream=driver.current_stream(self._device.index))
        else:
            with torch.cuda.device(self._device):
                self(*addresses)
