"""The "torch" back end: any device, by plain torch operations."""

import torch

from finegemm.backends.plain.grouped import prepare_grouped_product
from finegemm.backends.plain.product import prepare_product
from finegemm.backends.plain.quantize import prepare_quantization

__all__ = ["NAME", "obstacle", "prepare_grouped_product", "prepare_mixture", "prepare_product", "prepare_quantization"]

NAME = "torch"
prepare_mixture = None


def obstacle(device: torch.device) -> str | None:
    return None
