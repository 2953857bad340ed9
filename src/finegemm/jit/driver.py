"""Loads and launches kernels through the CUDA driver, in the contexts and on the streams that torch uses."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from finegemm.base.torch_private import raw_stream
from finegemm.jit import cache
from finegemm.jit.compiler import Program

Triple = tuple[int, int, int]
PER_THREAD_STREAM = 2  # the handle of each thread's own default stream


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
def is_hopper(device: torch.device) -> bool:
    return (
        device.type == "cuda" and torch.version.cuda is not None and torch.cuda.get_device_capability(device) == (9, 0)
    )


@functools.cache
def _primary_context(device: int) -> Any:
    torch.cuda.init()
    return check(api().cuDevicePrimaryCtxRetain(check(api().cuDeviceGet(device))))


def has_context(device: int) -> bool:
    """Whether one of its contexts is current. In a new thread none is, whatever torch calls the current device."""
    failed, current = api().cuCtxGetDevice()
    return not failed and int(current) == device


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """As torch does, it keeps any context of the device that is current, such as a green one."""
    if has_context(device):
        yield
        return
    check(api().cuCtxPushCurrent(_primary_context(device)))
    try:
        yield
    finally:
        api().cuCtxPopCurrent()


def current_stream(device: int) -> int:
    """The handle to launch on.

    torch's allocator takes the per-thread streams of all threads for one, so it would give one thread's workspace to
    another while it is in use. The default stream keeps its order with all of them.
    """
    stream = raw_stream(device)
    return 0 if stream == PER_THREAD_STREAM and torch.version.cuda and not _is_capturing(stream) else stream


def _is_capturing(stream: int) -> bool:
    return bool(api().cuStreamIsCapturing(stream)[1])


def current_queue(device: int) -> tuple[int, ...]:
    """Names the queue that a launch would join now, and says last whether the device has a current context.

    Two launches of one queue never run at the same time. A handle is no such name: each context has its own default
    stream. A CUDA graph may be replayed on any stream, so each capture has queues of its own; asking for its stream's
    id would end the capture.
    """
    cuda, stream = api(), raw_stream(device)
    failed, current = cuda.cuCtxGetDevice()  # as has_context and check, without their frames: every call comes here
    if failed or int(current) != device:
        with on_device(device):
            return *current_queue(device)[:-1], False
    if stream and _is_capturing(stream):
        return device, stream, int(check(cuda.cuStreamGetCaptureInfo(stream)[:3])), True
    found = cuda.cuStreamGetId(0 if stream == PER_THREAD_STREAM else stream)
    return device, int(check(found) if found[0] else found[1]), -1, True


def current_partition(device: int) -> int:
    """Names the green context in which a launch would run now; 0 if it has the whole device."""
    cuda, stream = api(), raw_stream(device)
    failed, green = cuda.cuStreamGetGreenCtx(stream)
    if failed or not int(green):
        return 0
    if not has_context(device):  # the default stream was then another device's
        with on_device(device):
            return current_partition(device)
    return int(check(cuda.cuCtxGetId(check(cuda.cuStreamGetCtx(stream)))))  # handles are used again, ids never


def multiprocessors(device: int) -> int:
    """Those on which a launch could run now."""
    if not current_partition(device):
        return attribute(device, "MULTIPROCESSOR_COUNT")
    cuda = api()
    with on_device(device):
        context = check(cuda.cuStreamGetCtx(raw_stream(device)))
    return check(cuda.cuCtxGetDevResource(context, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)).sm.smCount


@functools.cache
def load(program: Program, device: int) -> Any:
    """The program's kernel, for any context, and allowed all the shared memory that the device has."""
    cuda, cubin = api(), cache.cubin_of(program)
    attributes = cuda.CUfunction_attribute
    with on_device(device):
        library = check(cuda.cuLibraryLoadData(cubin, [], [], 0, [], [], 0))
        kernel = check(cuda.cuLibraryGetKernel(library, program.name.encode()))
        function = check(cuda.cuKernelGetFunction(kernel))  # loads it now, and not at its first launch
        static = check(cuda.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        most = attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static
        check(
            cuda.cuKernelSetAttribute(attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most, kernel, device)
        )
    return cuda.CUfunction(int(kernel))


class Geometry(NamedTuple):
    grid: Triple
    threads: int
    shared_bytes: int = 0
    cluster: Triple = (1, 1, 1)
    pdl: bool = False  # programmatic dependent launch: start before the previous kernel in the stream has ended
    cooperative: bool = False  # all CTAs run at once, so they may wait for each other


@functools.cache
def _attributes(cluster: Triple, pdl: bool, cooperative: bool) -> list[Any]:
    cuda, attributes = api(), []

    def value_of(name: str) -> Any:
        attributes.append(cuda.CUlaunchAttribute())
        attributes[-1].id = getattr(cuda.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attributes[-1].value

    if pdl:
        value_of("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    if cooperative:
        value_of("COOPERATIVE").cooperative = 1
    if cluster != (1, 1, 1):
        sides = value_of("CLUSTER_DIMENSION").clusterDim
        sides.x, sides.y, sides.z = cluster
    return attributes


@functools.lru_cache(1024)
def _configuration(geometry: Geometry, stream: int) -> Any:
    cuda, attributes = api(), _attributes(geometry.cluster, geometry.pdl, geometry.cooperative)
    configuration = cuda.CUlaunchConfig()
    configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = geometry.grid
    configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = geometry.threads, 1, 1
    configuration.sharedMemBytes, configuration.hStream = geometry.shared_bytes, cuda.CUstream(stream)
    configuration.attrs, configuration.numAttrs = attributes, len(attributes)
    return configuration


def resident_clusters(program: Program, device: int, geometry: Geometry) -> int:
    """How many of the geometry's clusters a launch could run at once now."""
    with on_device(device):
        result = api().cuOccupancyMaxActiveClusters(load(program, device), _configuration(geometry, raw_stream(device)))
    return 0 if result[0] == api().CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE else check(result)


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Launcher:
    """Launches one kernel, whose only parameter is a struct that follows from some addresses."""

    def __init__(
        self, program: Program, device: int, geometry: Geometry, parameter: Callable[..., ctypes.Structure]
    ) -> None:
        self._function, self._device = load(program, device), device
        self._geometry, self._parameter = geometry, parameter

    def __call__(self, *addresses: int) -> None:
        self.bind(*addresses)(None)

    def bind(self, *addresses: int) -> Callable[[object], None]:
        """What launches it at these addresses on the current queue, from any thread. It ignores its argument."""
        if not has_context(self._device):
            with on_device(self._device):
                return on_device(self._device)(self.bind(*addresses))
        start, function, struct = api().cuLaunchKernelEx, self._function, self._parameter(*addresses)
        configuration = _configuration(self._geometry, current_stream(self._device))
        pointer = ctypes.pointer(struct)  # the launch's list of arguments; it keeps the struct alive

        def launch(_: object) -> None:
            result = start(configuration, function, ctypes.addressof(pointer), 0)
            if result[0]:
                check(result)

        return launch
