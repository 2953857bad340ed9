"""The "opencl" back end: tensors in the host's memory, multiplied on any OpenCL 1.2 device."""

import torch

from finegemm.backends.opencl import device as devices
from finegemm.backends.opencl import discovery, emulator, product, quantize
from finegemm.backends.opencl.discovery import has_fast_device as has_fast_device

KERNELS = {
    "product": product.prepare_dense,
    "product with widening": product.prepare_dense,
    "grouped product": product.prepare_grouped,
    "grouped product with widening": product.prepare_grouped,
    "quantization": quantize.prepare,
    "emulator": lambda device, settings: emulator.Emulator(devices.chosen(settings.opencl_device)),
}
EMULATES = False


def obstacle(device: torch.device) -> str | None:
    return discovery.obstacle() if device.type == "cpu" else f"it takes tensors on the CPU, and these are on {device}"
