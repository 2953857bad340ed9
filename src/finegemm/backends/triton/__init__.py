"""Kernels in Triton, for NVIDIA's GPUs from Ampere on and for AMD's. With TRITON_INTERPRET=1 they run on a CPU."""

from finegemm.backends.triton.product import prepare_grouped_product, prepare_product
from finegemm.backends.triton.quantize import prepare_quantization
from finegemm.backends.triton.steps import Emulator as emulator  # noqa: N813
from finegemm.backends.triton.targets import obstacle

__all__ = ["EMULATES", "emulator", "obstacle", "prepare_grouped_product", "prepare_product", "prepare_quantization"]

EMULATES = True
