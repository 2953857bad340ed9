"""Marlin, as of vLLM 0.36, on our INT4 codes and scales."""

import functools
import importlib
import os
from typing import Any

import torch
from torch import Tensor

import finegemm as fg
from finegemm.bench.timing import Call
from finegemm.bench.workloads import copied

PRODUCT_ERROR = 0.01  # relative; rounding the weights and the result to BF16 makes 0.003

_UTILITIES = "model_executor.layers.quantization.utils.marlin_utils"
_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_USE_DEEP_GEMM": "0"}


def _module(name: str) -> Any:
    for variable, value in _ENVIRONMENT.items():
        os.environ.setdefault(variable, value)
    importlib.import_module("vllm._custom_ops")  # which loads the kernels
    return importlib.import_module(f"vllm.{name}")


@functools.lru_cache(1)
def _repacked(w: fg.Quantized) -> tuple[Tensor, Tensor]:
    """By vLLM's Python code, since its wheel has the kernel for this only as PTX, which older drivers refuse."""
    (n, k), layouts = w.shape, _module(f"{_UTILITIES}_test")
    codes = torch.stack((w.data & 15, w.data >> 4), -1).flatten(1).int()
    codes = layouts.marlin_permute_weights(codes.T, k, n, layouts.get_weight_perm(4))
    words = functools.reduce(torch.bitwise_or, (codes[:, i::8] << 4 * i for i in range(8))).contiguous()
    return words, _module(_UTILITIES).marlin_permute_scales(w.scales.T.contiguous(), k, n, w.block[1])


def product(x: Tensor, w: fg.Quantized, copies: int) -> Call:
    """x @ w.mT."""
    utilities, element = _module(_UTILITIES), _module("scalar_type").scalar_types.uint4b8
    sets, locks = copied(_repacked(w), copies), utilities.marlin_make_workspace_new(x.device, 4)
    return lambda i: utilities.apply_gptq_marlin_linear(x, *sets[i % copies], None, locks, element, *w.shape)
