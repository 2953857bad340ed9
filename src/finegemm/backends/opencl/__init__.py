"""The "opencl" back end: tensors in the host's memory, multiplied on any OpenCL 1.2 device."""

import torch

from finegemm.backends.interface import GroupedProduct, Prepared, Product, Quantization
from finegemm.backends.opencl import device as devices
from finegemm.backends.opencl import discovery, emulation, product, quantize
from finegemm.backends.opencl.discovery import has_fast_device
from finegemm.base.options import Settings

__all__ = [
    "EMULATES",
    "emulator",
    "has_fast_device",
    "obstacle",
    "prepare_grouped_product",
    "prepare_product",
    "prepare_quantization",
]

EMULATES = False


def obstacle(device: torch.device) -> str | None:
    return discovery.obstacle() if device.type == "cpu" else f"it takes tensors on the CPU, and these are on {device}"


def prepare_product(job: Product, settings: Settings) -> Prepared:
    return product.prepare_dense(job, devices.chosen(settings.opencl_device), settings.batch_invariant)


def prepare_grouped_product(job: GroupedProduct, settings: Settings) -> Prepared:
    return product.prepare_grouped(job, devices.chosen(settings.opencl_device), settings.batch_invariant)


def prepare_quantization(job: Quantization, settings: Settings) -> Prepared:
    return quantize.prepare(job, devices.chosen(settings.opencl_device))


def emulator(device: torch.device, settings: Settings) -> emulation.Emulator:
    return emulation.Emulator(devices.chosen(settings.opencl_device))
