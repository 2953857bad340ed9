"""What the choice of a config knows of a GPU."""

import functools
from typing import Any, Literal, NamedTuple

import torch
import triton

from finegemm.base.options import Settings

INTERPRETED: bool = triton.knobs.runtime.interpret

# How e4m3 reaches the tensor cores: as it is, in MI300's format, or as FP16 by PTX or by Triton's own operations.
Decoding = Literal["none", "fnuz", "ptx", "plain"]
_NATIVE_ON_AMD: dict[str, Decoding] = {"gfx942": "fnuz", "gfx950": "none"}


class Target(NamedTuple):
    architecture: int | str  # 10 * major + minor, or AMD's name, or "interpreter"
    multiprocessors: int
    shared_bytes: int  # of one program

    @property
    def capability(self) -> int:
        """0 if it is not NVIDIA's."""
        return self.architecture if isinstance(self.architecture, int) else 0

    def decoding(self, settings: Settings) -> Decoding:
        natively = settings.backend != "triton-decoding"
        if isinstance(self.architecture, str):
            return _NATIVE_ON_AMD.get(self.architecture, "plain") if natively else "plain"
        return "none" if natively and self.capability >= 89 else "ptx"


@functools.cache
def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return Target("interpreter", 2, 1 << 20)
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target(gpu.gcnArchName.partition(":")[0], gpu.multi_processor_count, 1 << 16)
    return Target(10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def obstacle(device: torch.device) -> str | None:
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        return f"Triton is {triton.__version__}; install 3.6 or later with `pip install --upgrade triton`"
    if INTERPRETED:
        return None if device.type == "cpu" else "TRITON_INTERPRET is set, which is only for tensors on the CPU"
    if device.type != "cuda":
        return f"{device} is no GPU of NVIDIA's or AMD's"
    if 0 < target_of(device).capability < 80:
        name = torch.cuda.get_device_name(device)
        return f"{name} is older than Ampere; backend='opencl' can use it for tensors on the CPU"
    return None
