"""Humming, as of humming-kernels 0.1.21. It is given our weights' values, and quantises them again in its own way."""

import functools
import importlib
import json
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import finegemm as fg
from finegemm.bench.timing import Call
from finegemm.bench.workloads import copied

# The relative errors allowed. Rounding normal values to four bits makes 0.12 in a product, and 0.2 in a MoE layer.
PRODUCT_ERROR, MOE_ERROR = 0.2, 0.3

WEIGHTS: dict[str, dict[str, Any]] = {
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "int4": {"dtype": "uint4", "group_size": 128},
}
_INPUTS: dict[str, dict[str, Any]] = {
    "bf16": {"dtype": "bfloat16"},
    "fp8 by token": {"dtype": "float8e4m3"},
    "fp8": {"dtype": "float8e4m3", "group_size": 128},
}
_PADDING = 256, 128  # of N and K, as in vLLM
_SWIGLU_OAI = "fminf(a, {0}f) / (1.f + __expf(-1.702f * fminf(a, {0}f))) * (fminf(fmaxf(b, -{0}f), {0}f) + 1.f)"


def _module(name: str) -> Any:
    os.environ.setdefault("HUMMING_DISABLE_PARALLEL_BUILD", "1")
    return importlib.import_module(f"humming.{name}")


def _layer(w: Tensor, format: str, inputs: str, experts: int | None = None) -> Any:
    """Every expert gets the same `w`."""
    schemas = dict(WEIGHTS[format]), dict(_INPUTS[inputs])
    with w.device:
        layer = _module("layer").HummingLayer(*w.shape, *schemas, *_PADDING, experts, torch_dtype=w.dtype)
    tensors = layer.weight_schema.quant_tensor(w, layer.weight_schema, w.dtype)
    layer.load_from_tensors({name: tensor.expand_as(getattr(layer, name)) for name, tensor in tensors.items()})
    layer.transform()
    return layer


@functools.lru_cache(1)
def _dense_layer(w: fg.Quantized, inputs: str) -> Any:
    return _layer(w.dequantize(torch.bfloat16), w.format, inputs)


@functools.lru_cache(1)
def _expert_layers(gate_up: fg.Quantized, down: fg.Quantized, inputs: str) -> tuple[Any, Any]:
    first, second = (w[0].dequantize(torch.bfloat16) for w in (gate_up, down))
    interleaved = torch.stack(first.chunk(2), 1).flatten(0, 1)
    return _layer(interleaved, down.format, inputs, down.shape[0]), _layer(second, down.format, inputs, down.shape[0])


def _options(layer: Any, rows: int, ids: Tensor | None = None, experts: int = 0) -> dict[str, Any]:
    """With its own choice of kernel for these rows alone, so that it compiles no other."""
    kind = "dense" if ids is None else "indexed"
    tuning = _module("tune").get_heuristics_config(layer.humming_config, shape_m=rows, gemm_type=kind)
    options = {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": json.dumps(tuning)}
    if ids is None:
        return options
    route = _module("testing.data").generate_moe_tensors(ids, experts, kind, tuning["block_shape"][0])[2:]
    return options | dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), route, strict=False))


def product(x: Tensor | fg.Quantized, w: fg.Quantized, copies: int) -> Call:
    """x @ w.mT, for an x in BF16 or in FP8's blocks of (1, 128)."""
    a, scales = (x, None) if isinstance(x, Tensor) else (x.data, x.scales.clone(memory_format=torch.contiguous_format))
    layer, forward = _dense_layer(w, "bf16" if scales is None else "fp8"), _module("forward").humming_forward
    names, tensors = zip(*layer.named_parameters(), strict=True)
    options = _options(layer, len(a)) | {"input_scale": scales, "locks": layer.locks}
    sets = [dict(zip(names, copy, strict=True), **options) for copy in copied(tensors, copies)]
    return lambda i: forward(layer.humming_config, a, **sets[i % copies])


def moe(
    x: Tensor,
    gate_up: fg.Quantized,
    down: fg.Quantized,
    routings: Sequence[Tensor],
    weights: Tensor,
    swiglu_limit: float,
    fp8: bool,
) -> Call:
    """gpt-oss's layer with the first expert in place of each. Unlike ours, its tokens are sorted beforehand."""
    first, second = layers = _expert_layers(gate_up, down, "fp8 by token" if fp8 else "bf16")
    activate = functools.partial(
        _module("forward").may_process_input,
        second.humming_config,
        activation_type="binary_interleaved",
        activation_impl=_SWIGLU_OAI.format(float(swiglu_limit)),
    )
    routes = [[_options(layer, ids.numel(), ids, down.shape[0]) for layer in layers] for ids in routings]
    (tokens, top_k), shares = weights.shape, weights.to(x.dtype)[:, None]

    def call(i: int) -> Tensor:
        first_options, second_options = routes[i % len(routes)]
        inner, _, scales = activate(first(x, top_k=top_k, **first_options))
        return torch.bmm(shares, second(inner, input_scale=scales, **second_options).view(tokens, top_k, -1))[:, 0]

    return call
