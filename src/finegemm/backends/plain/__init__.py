"""The "torch" back end: any device, by plain torch operations."""

import torch

from finegemm.backends.interface import Prepared, Special
from finegemm.backends.plain.emulator import Emulator
from finegemm.backends.plain.grouped import prepare_grouped_product
from finegemm.backends.plain.panels import PanelKernels
from finegemm.backends.plain.product import prepare_product
from finegemm.backends.plain.quantize import prepare_quantization
from finegemm.base.options import Settings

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

NAME, TUNED, EMULATES = "torch", False, False
prepare_mixture = None


def prepare_special(job: Special, settings: Settings) -> Prepared | None:
    return None


def obstacle(device: torch.device) -> str | None:
    return None
