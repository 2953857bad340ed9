"""Loads and launches kernels through the CUDA driver, in the contexts and on the streams that torch uses."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from finegemm.jit import cache
from finegemm.jit.compiler import Program

Triple = tuple[int, int, int]


@functools.cache
def api() -> Any:
    from cuda.bindings import driver  # here, because importing finegemm must work without it

    return driver


def check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver failed with {result[0].name}")
    return result[-1]


def attribute(device: int, name: str) -> int:
    """The device's CU_DEVICE_ATTRIBUTE_<name>."""
    torch.cuda.init()
    code = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return check(api().cuDeviceGetAttribute(code, check(api().cuDeviceGet(device))))


@functools.cache
def _primary_context(device: int) -> Any:
    torch.cuda.init()
    return check(api().cuDevicePrimaryCtxRetain(check(api().cuDeviceGet(device))))


def is_current(device: int) -> bool:
    """In a new thread no device's context is, whatever torch calls the current device."""
    return int(api().cuCtxGetCurrent()[1]) == int(_primary_context(device))


@contextmanager
def on_device(device: int) -> Iterator[None]:
    check(api().cuCtxPushCurrent(_primary_context(device)))
    try:
        yield
    finally:
        api().cuCtxPopCurrent()


@functools.cache
def load(program: Program, device: int) -> Any:
    """The program's kernel, allowed all the shared memory that the device has."""
    cuda, cubin = api(), cache.cubin_of(program)
    attributes = cuda.CUfunction_attribute
    with on_device(device):
        function = check(cuda.cuModuleGetFunction(check(cuda.cuModuleLoadData(cubin)), program.name.encode()))
        static = check(cuda.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        most = attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static
        check(cuda.cuFuncSetAttribute(function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most))
    return function


class Geometry(NamedTuple):
    grid: Triple
    threads: int
    shared_bytes: int = 0
    cluster: Triple = (1, 1, 1)
    overlap: bool = False  # start before the previous kernel in the stream has ended
    together: bool = False  # all blocks run at once, so they may wait for each other


@functools.lru_cache(1024)
def _configuration(geometry: Geometry, stream: int) -> Any:
    cuda, attributes = api(), []
    if geometry.overlap:
        attributes.append(cuda.CUlaunchAttribute())
        attributes[-1].id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attributes[-1].value.programmaticStreamSerializationAllowed = 1
    if geometry.together:
        attributes.append(cuda.CUlaunchAttribute())
        attributes[-1].id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attributes[-1].value.cooperative = 1
    if geometry.cluster != (1, 1, 1):
        attributes.append(cuda.CUlaunchAttribute())
        attributes[-1].id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        sides = attributes[-1].value.clusterDim
        sides.x, sides.y, sides.z = geometry.cluster
    configuration = cuda.CUlaunchConfig()
    configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = geometry.grid
    configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = geometry.threads, 1, 1
    configuration.sharedMemBytes, configuration.hStream = geometry.shared_bytes, cuda.CUstream(stream)
    configuration.attrs, configuration.numAttrs = attributes, len(attributes)
    return configuration


def resident_clusters(program: Program, device: int, geometry: Geometry) -> int:
    """How many of the geometry's clusters the device can run at once."""
    with on_device(device):
        return check(api().cuOccupancyMaxActiveClusters(load(program, device), _configuration(geometry, 0)))


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def current_queue(device: int) -> tuple[int, int, int]:
    """Names the queue that a launch would join now. Two launches of one queue never run at the same time.

    A CUDA graph may be replayed on any stream, so each capture has queues of its own.
    """
    cuda, stream = api(), torch._C._cuda_getCurrentRawStream(device)
    if stream == 0 or not check(cuda.cuStreamIsCapturing(stream)):
        return device, stream, 0
    return device, stream, int(check(cuda.cuStreamGetCaptureInfo(stream)[:3]))


class Launcher:
    """Launches one kernel, whose only parameter is a struct that follows from some addresses.

    torch's allocator hands out the same addresses again and again, so the structs are kept. They are never
    changed, which makes a Launcher safe for many threads.
    """

    MOST_KEPT = 512

    def __init__(
        self, program: Program, device: int, geometry: Geometry, parameter: Callable[..., ctypes.Structure]
    ) -> None:
        self._function, self._device, self._geometry, self._parameter = (
            load(program, device),
            device,
            geometry,
            parameter,
        )
        self._context = int(_primary_context(device))
        self._current_context, self._launch = api().cuCtxGetCurrent, api().cuLaunchKernelEx
        self._configurations: dict[int, Any] = {}
        self._arguments: dict[tuple[int, ...], tuple[int, object]] = {}

    def __call__(self, *addresses: int) -> None:
        if int(self._current_context()[1]) != self._context:  # another device is current, or the thread is new
            with on_device(self._device):
                return self(*addresses)
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        configuration = self._configurations.get(stream)
        if configuration is None:
            configuration = self._configurations[stream] = _configuration(self._geometry, stream)
        arguments = self._arguments.get(addresses) or self._pack(addresses)
        result = self._launch(configuration, self._function, arguments[0], 0)
        if result[0]:
            check(result)

    def _pack(self, addresses: tuple[int, ...]) -> tuple[int, object]:
        """The address of the launch's argument list, and what keeps it alive."""
        if len(self._arguments) >= self.MOST_KEPT:
            self._arguments.clear()
        struct = self._parameter(*addresses)
        pointer = ctypes.c_void_p(ctypes.addressof(struct))
        arguments = self._arguments[addresses] = ctypes.addressof(pointer), (pointer, struct)
        return arguments
