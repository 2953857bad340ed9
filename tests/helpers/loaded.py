"""Compares models with our layers, and what plain transformers makes of their checkpoints."""

import warnings

import pytest
import torch
from models import safetensors, transformers
from support import same_bits

from finegemm.nn.fused import FUSED, FUSED_BIASES, layout_of, unfused
from finegemm.nn.layer import Layer
from finegemm.nn.obstacles import is_conv1d, is_experts


def tensors_in(folder):
    return {key: x for file in folder.glob("*.safetensors") for key, x in safetensors.load_file(file).items()}


def layers_of(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, Layer)}


def formats_of(model):
    return {name: (layer.format, layer.block) for name, layer in layers_of(model).items()}


def values_of(model):
    """All that it holds, in FP32, with each matrix as [N, K] and each expert's by itself."""
    found = {}
    for name, module in model.named_modules():
        own = {key: x for key, x in module.state_dict().items() if "." not in key and key in dir(module)}
        if isinstance(module, Layer):
            own = {key: x for key, x in module.named_parameters() if "bias" in key}
            own |= {key: module.held(key).dequantize() for key in module._MATRICES}
        elif is_experts(module) and set(FUSED) <= own.keys():
            for key in own.keys() & {*FUSED, *FUSED_BIASES}:
                own |= unfused(key, own.pop(key), *layout_of(module))
        elif is_conv1d(module):
            own["weight"] = own["weight"].mT
        for key, x in own.items():
            singles = (
                {f"{i}.{key}.weight": y for i, y in enumerate(x)} if is_experts(module) and x.ndim == 3 else {key: x}
            )
            found |= {f"{name}.{key}": y.detach().float().cpu() for key, y in singles.items()}
    return found


def assert_same_values(found, expected, rtol=0.0):
    found, expected = values_of(found), values_of(expected)
    assert not expected.keys() - found.keys()
    for key, x in expected.items():
        torch.testing.assert_close(
            found[key], x, rtol=rtol, atol=0, equal_nan=True, msg=lambda text, key=key: f"{key}: {text}"
        )


def assert_same_state(found, expected):
    assert formats_of(found) == formats_of(expected)
    learning = [{name for name, x in model.named_parameters() if x.requires_grad} for model in (found, expected)]
    assert learning[0] == learning[1]
    found, expected = found.state_dict(), expected.state_dict()
    assert found.keys() == expected.keys()
    assert not [key for key, x in expected.items() if not same_bits(found[key].cpu()[None], x.cpu()[None])]


def by_transformers(folder, model_class=None, **keywords):
    """As it loads the checkpoint without finegemm, with floats."""
    config = transformers.AutoConfig.from_pretrained(folder)
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    if method:
        pytest.importorskip("compressed_tensors" if method == "compressed-tensors" else "accelerate")
    if method in ("fp8", "mxfp8", "mxfp4"):
        widening = transformers.Mxfp4Config if method == "mxfp4" else transformers.FineGrainedFP8Config
        keywords["quantization_config"] = widening(dequantize=True)
    model_class = model_class or getattr(transformers, config.architectures[0])
    keywords |= {"output_loading_info": True, "use_kernels": False}
    try:
        model, report = model_class.from_pretrained(folder, **keywords)
    except AttributeError as error:  # some models' _init_weights miss the `weight` of a packed layer
        if "has no attribute 'weight'" not in str(error):
            raise
        pytest.importorskip("transformers", "5.27")
        warnings.warn(f"{model_class.__name__} needs dequantize=True", stacklevel=2)
        keywords["quantization_config"], method = transformers.CompressedTensorsConfig(dequantize=True), None
        model, report = model_class.from_pretrained(folder, **keywords)
    assert not report["missing_keys"]
    assert not [key for key in report["unexpected_keys"] if "weight_" in key or key.endswith("scale_inv")]
    if method == "compressed-tensors":  # its first call would do that
        dtype = model.config.dtype
        model.hf_quantizer.compressor.decompress_model(model)
        for module in filter(lambda x: hasattr(x, "quantization_scheme"), model.modules()):
            module.weight.data = module.weight.data.to(dtype)
    return model
