"""A device in use: its queue, its kernels and its memory."""

import functools
import struct
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import pyopencl as cl
import torch

from finegemm.backends.opencl import discovery
from finegemm.backends.opencl.config import Limits
from finegemm.backends.opencl.memory import ABSENT, Argument, Memory, works_in_place
from finegemm.backends.opencl.programs import Program
from finegemm.jit.cache import compiling

Result = TypeVar("Result")
_OPTIONS = struct.Struct("<4i")
_OUT_OF_MEMORY = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY


class Device:
    """Calls from several threads take turns. `limits` may be stricter than the device's, or of another kind."""

    def __init__(self, handle: Any, limits: Limits | None = None) -> None:
        self.handle, self.limits = handle, limits or discovery.limits_of(handle)
        self.queue = cl.CommandQueue(cl.Context([handle]), properties=cl.command_queue_properties.PROFILING_ENABLE)
        in_place = self.limits.kind == "CPU" and works_in_place(self.queue)
        self.memory = Memory(self.queue, self.limits.buffer_bytes, self.limits.memory_bytes * 3 // 4, in_place)
        # For the benchmark. If it is a list, it gets each launch, as a function that repeats it and gives its event.
        self.recording: list[Callable[[], Any]] | None = None
        self._kernels: dict[Program, Any] = {}
        self._lock = threading.Lock()

    def _build(self, program: Program) -> Any:
        unbuilt = cl.Program(self.queue.context, program.source())
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers talk even when all is well
                return cl.Kernel(unbuilt.build(["-cl-std=CL1.2", "-w"]), program.kernel)
        except cl.Error as error:  # its text has the compiler's log
            raise RuntimeError(f"the kernel {program.kernel} does not build for {self.handle.name}:\n{error}") from None

    def most_items(self, kernel: Any) -> int:
        """A kernel's registers may leave room for fewer than the device's limit."""
        return kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.handle)

    def kernel(self, program: Program) -> Any:
        """Only within `run`: a kernel's first launch takes memory too."""
        if program not in self._kernels:
            with compiling():
                kernel = self._build(program)
                if program.items <= self.most_items(kernel):  # some drivers compile most at the first launch
                    self._enqueue(kernel, program.items, 1, [ABSENT] * (kernel.num_args // 2), ()).wait()
            self._kernels[program] = kernel
        return self._kernels[program]

    def _enqueue(
        self, kernel: Any, items: int, groups: int, matrices: Sequence[Argument], options: Sequence[int]
    ) -> Any:
        for i, (buffer, layout) in enumerate(matrices):
            kernel.set_arg(2 * i, buffer)
            kernel.set_arg(2 * i + 1, layout)
        kernel.set_arg(2 * len(matrices), _OPTIONS.pack(*(*options, 0, 0, 0, 0)[:4]))
        return cl.enqueue_nd_range_kernel(self.queue, kernel, (groups * items,), (items,))

    def launch(self, program: Program, groups: int, matrices: Sequence[Argument], *options: int) -> None:
        """Only within `run`."""
        enqueue = functools.partial(self._enqueue, self.kernel(program), program.items, groups, matrices, options)
        enqueue()
        if self.recording is not None:
            self.recording.append(enqueue)

    def _attempt(self, launches: Callable[..., Result], arguments: Sequence[Any]) -> Result:
        try:
            while True:  # again if a kernel has read a stale copy of the weights
                try:
                    result = launches(*arguments)
                    if self.memory.deliver():
                        return result
                finally:
                    self.memory.end_call()
        except cl.Error as error:
            if error.code not in _OUT_OF_MEMORY:
                raise
            self.memory.release()
            raise torch.OutOfMemoryError(f"{self.handle.name} is out of memory ({error})") from None

    def run(self, launches: Callable[..., Result], *arguments: Any) -> Result:
        """Calls what launches kernels, perhaps more than once, and gives its result once theirs are on the host."""
        if obstacle := discovery.obstacle():
            raise RuntimeError(obstacle)
        with self._lock:
            with suppress(torch.OutOfMemoryError):  # the second attempt has the memory that the first released
                return self._attempt(launches, arguments)
            return self._attempt(launches, arguments)


_opening = threading.Lock()


@functools.cache
def _opened(number: int) -> Device:
    return Device(discovery.devices()[number])


def chosen(name: str) -> Device:
    """As the setting `opencl_device` says."""
    with _opening:
        return _opened(discovery.number_of(name))
