"""Compiles the Triton back end's kernels for a GPU that is not there. Call it in a process without TRITON_INTERPRET."""

import triton
from triton.backends.compiler import GPUTarget

from finegemm.backends.triton import launch, product, quantize, steps


class _Driver:
    def __init__(self, architecture):
        self.get_current_device, self.get_current_stream = lambda: architecture, lambda device: 0
        is_amd = isinstance(architecture, str)
        self.get_current_target = lambda: GPUTarget("hip" if is_amd else "cuda", architecture, 64 if is_amd else 32)


def pose_as(target):
    """Gives a list that gets each kernel as its launcher is made."""
    kernels = []

    def compile_only(self, kernel, programs, device, **arguments):
        kernels.append(launch.compiled(kernel, arguments))
        if (shared := kernels[-1].metadata.shared) > target.shared_bytes:
            raise triton.OutOfResources(shared, target.shared_bytes, "shared memory")

    triton.runtime.driver.set_active(_Driver(target.architecture))
    launch.Launcher.__init__ = compile_only
    for module in product, quantize, steps:
        module.target_of = lambda device: target
    return kernels
