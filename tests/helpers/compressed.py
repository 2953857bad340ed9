"""What the real compressed-tensors writes and reads."""

import pytest
import torch

pytest.importorskip("compressed_tensors")

from compressed_tensors import compressors, quantization
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from finegemm.base.formats import format_of

_COMPRESSORS = {
    "fp8": "float-quantized",
    "mxfp8": "mxfp8-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "int4": "pack-quantized",
    "int8": "int-quantized",
}


def _compressor_and_scheme(name, block, symmetric):
    rows, columns = format_of(name, block).public_block
    if name.startswith(("mx", "nv")):
        scheme = quantization.preset_name_to_scheme(f"{name}A16", ["Linear"])
    else:
        strategy = {"strategy": "block", "block_structure": [rows, columns]}
        if rows is None or columns is None:
            strategy = {"strategy": "channel" if rows else "tensor"}
        elif rows == 1:
            strategy = {"strategy": "group", "group_size": columns}
        number = {"num_bits": int(name[-1]), "type": "float" if name == "fp8" else "int", "symmetric": symmetric}
        weights = quantization.QuantizationArgs(**number, **strategy)
        scheme = quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    return compressors.BaseCompressor.get_value_from_registry(_COMPRESSORS[name]), scheme


def _qparams(w, arguments):
    """Of plain rounding. The blocks must be whole."""
    blocks = {"tensor": w.shape, "channel": (1, w.shape[1]), "block": arguments.block_structure}
    rows, columns = blocks.get(arguments.strategy, (1, arguments.group_size))
    blocks, found = w.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)), {}
    least, most = w.aminmax() if arguments.strategy == "tensor" else (blocks.amin((1, 3)), blocks.amax((1, 3)))
    if arguments.strategy == "tensor_group":
        found["weight_global_scale"] = generate_gparam(*w.aminmax())
    scales = calculate_qparams(least, most, arguments, found.get("weight_global_scale"))
    return found | dict(zip(("weight_scale", "weight_zero_point"), scales, strict=True))


def compress(w, name, block=None, symmetric=True):
    """A linear layer's state."""
    compressor, scheme = _compressor_and_scheme(name, block, symmetric)
    return compressor.compress({"weight": w} | _qparams(w, scheme.weights), scheme)


@torch.no_grad()
def set_scales(module):
    """Of a module that a quantisation config was applied to, in place of calibration."""
    if hasattr(module, "quantization_scheme"):
        found = _qparams(module.weight, module.quantization_scheme.weights)
        for name, x in module.named_parameters():
            if name not in ("weight", "bias"):
                x.copy_(found.get(name, torch.ones(())).float().expand_as(x))


def decompress(state, name, block=None):
    """In the type that it chooses: BF16 for the MX formats and NVFP4, else that of the scales."""
    compressor, scheme = _compressor_and_scheme(name, block, "weight_zero_point" not in state)
    with torch.no_grad():
        return compressor.decompress(dict(state), scheme)["weight"]
