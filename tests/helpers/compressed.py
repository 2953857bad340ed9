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


def compress(w, name, block=None, symmetric=True):
    """A linear layer's state, with the scales of plain rounding. The blocks must be whole."""
    compressor, scheme = _compressor_and_scheme(name, block, symmetric)
    rows, columns = (side or whole for side, whole in zip(format_of(name, block).public_block, w.shape, strict=True))
    blocks, state = w.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)), {"weight": w}
    least, most = w.aminmax() if scheme.weights.strategy == "tensor" else (blocks.amin((1, 3)), blocks.amax((1, 3)))
    if name == "nvfp4":
        state["weight_global_scale"] = generate_gparam(*w.aminmax())
    found = calculate_qparams(least, most, scheme.weights, state.get("weight_global_scale"))
    return compressor.compress(state | dict(zip(("weight_scale", "weight_zero_point"), found, strict=True)), scheme)


def decompress(state, name, block=None):
    """In the type that it chooses: BF16 for the MX formats and NVFP4, else that of the scales."""
    compressor, scheme = _compressor_and_scheme(name, block, "weight_zero_point" not in state)
    with torch.no_grad():
        return compressor.decompress(dict(state), scheme)["weight"]
