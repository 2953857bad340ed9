"""The "cpu" back end: FP8 kernels that LLVM compiles for this processor. torch multiplies 16-bit operands."""

import torch

from finegemm.backends.cpu import target
from finegemm.backends.cpu.product import prepare_grouped_product, prepare_product
from finegemm.backends.cpu.quantize import prepare_quantization

KERNELS = {"product": prepare_product, "grouped product": prepare_grouped_product, "quantization": prepare_quantization}
EMULATES = False  # a CPU multiplies bytes too few times faster than FP64 for that to pay


def obstacle(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"it serves only tensors on the CPU, and these are on {device}"
    if (family := target.host().family) not in ("x86_64", "aarch64"):  # others differ in byte order and float modes
        return f"its kernels are written for x86_64 and aarch64, and this processor is {family}"
    return None
