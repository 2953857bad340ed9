"""A stand-in for the CUDA driver that records launches, so that the Hopper launchers run on tensors on the CPU."""

import ctypes
import hashlib
import re
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from caches import cold_caches
from cuda.bindings import driver as real
from support import H100
from torch.overrides import TorchFunctionMode

from finegemm import backends
from finegemm.backends import hopper
from finegemm.backends.hopper.common import device, sources, tensor_maps
from finegemm.backends.hopper.gemm import grouped
from finegemm.backends.hopper.gemm.planning import sweeps
from finegemm.base import shielding
from finegemm.jit import driver


class Recorded(NamedTuple):
    kernel: str
    grid: tuple
    threads: int
    shared_bytes: int
    attributes: tuple
    parameter: bytes


def _shares_memory(result, x):
    return torch.is_tensor(x) and x.untyped_storage().data_ptr() == result.untyped_storage().data_ptr()


class _SameMemory(TorchFunctionMode):
    """Notes the tensors that a call allocates, or hands out those that an earlier call got."""

    def __init__(self, earlier=None):
        super().__init__()
        self.made, self._earlier = [], earlier and iter(earlier.made)

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if not torch.is_tensor(result) or any(_shares_memory(result, x) for x in arguments):
            return result
        self.made.append(next(self._earlier) if self._earlier else result)
        assert (self.made[-1].shape, self.made[-1].stride()) == (result.shape, result.stride())
        return self.made[-1]


class Driver:
    """Has the functions that the launchers call. Set `sms` to pose as a green context of that size."""

    def __init__(self):
        self.sms, self.launches, self._programs = 132, [], [None]

    def __getattr__(self, name):
        assert not re.match("cu[A-Z]", name), f"{name} has no stand-in"
        return getattr(real, name)

    def load(self, program, _):
        self._programs.append(program)
        return len(self._programs) - 1

    def describe(self, _):
        return H100 if self.sms == 132 else H100._replace(clusters=(16, 8, 4, 4, 2, 2, 2, 2))

    def cuTensorMapEncodeTiled(self, kind, rank, address, sizes, strides, *others):  # noqa: N802
        assert all(int(x) % 16 == 0 for x in (address, *strides)), "the driver would refuse it"
        described = repr([int(y) for x in (kind, rank, address, sizes, strides, *others) for y in _each(x)])
        encoded = ctypes.create_string_buffer(hashlib.shake_128(described.encode()).digest(128))
        return 0, SimpleNamespace(getPtr=lambda: ctypes.addressof(encoded))

    def cuLaunchKernelEx(self, config, function, arguments, _):  # noqa: N802
        program = self._programs[function]
        struct = getattr(sources.structs(), re.search(r"using Params = (\w+)", dict(program.headers)["variant.cuh"])[1])
        parameter = ctypes.string_at(ctypes.c_void_p.from_address(arguments).value, ctypes.sizeof(struct))
        grid, attributes = (config.gridDimX, config.gridDimY, config.gridDimZ), [x.id for x in config.attrs]
        self.launches.append(
            Recorded(program.name, grid, config.blockDimX, config.sharedMemBytes, attributes, parameter)
        )
        return (0,)

    def _second(self, call, memory):
        """The launches of a call that follows an equal one, and so only uses the caches."""
        call()
        self.launches = []
        with memory:
            call()
        return list(self.launches)

    def cached_and_fresh(self, call):
        """Its launches by what earlier calls have left in the caches, and by what it would have put there itself."""
        cached = self._second(call, memory := _SameMemory())
        with cold_caches():
            return cached, self._second(call, _SameMemory(memory))


def _each(x):
    return x if isinstance(x, list) else [x]


@contextmanager
def recording():
    stand_in = Driver()
    with ExitStack() as stack:
        for module, name, value in (
            (driver, "api", lambda: stand_in),
            (driver, "load", stand_in.load),
            (driver, "has_context", lambda index: True),
            (driver, "current_stream", lambda index: 0),
            (grouped, "current_queue", lambda index: ("recorded", 0, -1)),
            (driver, "current_queue", lambda index: ("recorded", stand_in.sms)),
            (driver, "current_partition", lambda index: stand_in.sms % 132),
            (backends, "uses_driver", lambda place: True),
            (shielding, "has_function_mode", lambda: False),  # so that _SameMemory sees into composed steps
            (device, "describe", stand_in.describe),
            (hopper, "obstacle", lambda place: None),
            (sweeps, "anticipate", lambda *arguments: None),
        ):
            stack.enter_context(mock.patch.object(module, name, value))
        tensor_maps._encode.cache_clear()  # the driver's maps and the stand-in's must not mix
        stack.callback(tensor_maps._encode.cache_clear)
        yield stand_in
