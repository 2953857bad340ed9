"""Our own kernels for Hopper GPUs (H100, H200, H800, H20)."""

import functools

import torch

from finegemm.backends.hopper.gemm import batch_sum
from finegemm.backends.hopper.gemm.dense import prepare_gapped, prepare_product
from finegemm.backends.hopper.gemm.grouped import prepare_grouped_product
from finegemm.backends.hopper.hyper_connection import prenorm
from finegemm.backends.hopper.indexer import logits
from finegemm.backends.hopper.linalg.panels import PanelKernels
from finegemm.backends.hopper.moe.layer import prepare_mixture
from finegemm.backends.hopper.ozaki.emulator import Emulator
from finegemm.backends.hopper.quantize.quantizer import prepare_cast_transpose, prepare_quantization
from finegemm.backends.interface import BatchSum, GappedProduct, Prenorm, Prepared, Special, TwoWays
from finegemm.base.options import Settings
from finegemm.jit import compiler

__all__ = [
    "EMULATES",
    "NAME",
    "TUNED",
    "Emulator",
    "PanelKernels",
    "obstacle",
    "prepare_grouped_product",
    "prepare_mixture",
    "prepare_product",
    "prepare_quantization",
    "prepare_special",
]

NAME, TUNED, EMULATES = "hopper", True, True


def prepare_special(job: Special, settings: Settings) -> Prepared | None:
    if isinstance(job, TwoWays):
        return prepare_cast_transpose(job, settings)
    if isinstance(job, GappedProduct):
        return prepare_gapped(job, settings)
    if isinstance(job, BatchSum):
        return batch_sum.prepare(job, settings)
    if isinstance(job, Prenorm):
        return prenorm.prepare(job, settings)
    return logits.prepare(job, settings)


@functools.cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def is_made_for(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None and _capability(device) == (9, 0)


def obstacle(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.cuda is None:
        return f"{device} is no NVIDIA GPU"
    major, minor = _capability(device)
    if (major, minor) != (9, 0):
        return f"{torch.cuda.get_device_name(device)} has compute capability {major}.{minor}, not Hopper's 9.0"
    try:
        compiler.version()
    except compiler.CompilerMissingError as error:
        return str(error)
    return None
