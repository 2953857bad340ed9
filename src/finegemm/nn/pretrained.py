"""Makes transformers' `save_pretrained` write models with our layers so that `from_pretrained` reads them back.

Left alone, it would write FP8 values and not say so, and the experts under names that not every model has. It has no
hook for a model that it did not quantise itself, and a layer cannot know the models that hold it. So the method is
wrapped, once the first layer exists. Models without our layers pass through as they are.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from finegemm.base.formats import SQUARE_BLOCK
from finegemm.base.quantized import Quantized
from finegemm.nn.conversion import is_candidate
from finegemm.nn.experts import Experts
from finegemm.nn.fused import FUSED, FUSED_BIASES, PROJECTIONS, joined
from finegemm.nn.layer import Layer
from finegemm.nn.state import SCALE_SUFFIX
from finegemm.nn.weight import title

State = dict[str, Tensor]


def layers_to_save(model: Module) -> dict[str, Layer]:
    """Refuses formats that no checkpoint of ours can describe."""
    layers = {name: module for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, Layer)}
    for name, layer in layers.items():
        if not layer._format.is_block_fp8:
            raise ValueError(
                f"{name} is {title(layer._format)}, but only FP8 in blocks of (128, 128) can be written as a "
                "checkpoint; save the model's state_dict instead"
            )
    return layers


def has_fp8_form(layer: Layer) -> bool:
    """Checkpoints have none for Conv1D, nor for experts such as gpt-oss's."""
    return layer.is_plain if isinstance(layer, Experts) else not layer.transposed


def section_for(unconverted: list[str], power_of_two: bool) -> dict[str, Any]:
    """The quantization_config of a block-FP8 checkpoint."""
    section = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(SQUARE_BLOCK),
    }
    return section | {"modules_to_not_convert": unconverted} | ({"scale_fmt": "ue8m0"} if power_of_two else {})


def section_of(model: Module, in_fp8: dict[str, Layer]) -> dict[str, Any]:
    """For a checkpoint that has those of the model's layers in FP8."""
    candidates = (name for name, module in model.named_modules() if is_candidate(module))
    power_of_two = all(layer.power_of_two for layer in in_fp8.values())
    return section_for([name for name in candidates if name not in in_fp8], power_of_two)


def _published(model: Module, state: State) -> State:
    """Under the names and in the shapes of the model's checkpoints."""
    return state and sys.modules["transformers.core_model_loading"].revert_weight_conversion(model, state)


def _fuse(state: State, name: str, experts: Experts, last: str = "weight") -> State:
    """Takes out the single matrices, scales or biases, and gives them as the stacks of transformers' own experts."""
    keys = [[f"{name}.{i}.{part}.{last}" for i in range(experts.num_experts)] for part in PROJECTIONS]
    if not all(key in state for part in keys for key in part):
        return {}
    gate, up, down = (torch.stack([state.pop(key).cpu() for key in part]) for part in keys)
    stacks = zip(FUSED_BIASES if last == "bias" else FUSED, (joined(gate, up, experts.interleaved), down), strict=True)
    return {f"{name}.{key}": x.mT.contiguous() if experts.transposed and x.ndim == 3 else x for key, x in stacks}


def _is_read_in_fp8(model: Module, name: str, layer: Layer) -> bool:
    """transformers takes the size of the blocks from the shape of the scales.

    Where it publishes a matrix rearranged, or experts in stacks, the scales would not follow.
    """
    shapes = [weight.data.shape for weight in layer.weights().values()]
    if layer.trainable or not has_fp8_form(layer) or any(side % 128 for x in shapes for side in x):
        return False
    probe = torch.arange(128 * 128, dtype=torch.int16, device="cpu").view(128, 128)
    probes = {f"{name}.{key}": probe for key in layer.weights()}
    try:
        found = _published(model, _fuse(probes, name, layer) if isinstance(layer, Experts) else probes)
    except Exception:  # a conversion that needs other tensors or sizes raises all kinds
        return False
    is_kept = torch.equal if isinstance(layer, Experts) else operator.is_
    return len(found) == len(shapes) and all(key.endswith(".weight") and is_kept(x, probe) for key, x in found.items())


def in_transformers_form(model: Any, state: State, layers: dict[str, Layer], in_fp8: dict[str, Layer]) -> State:
    state = dict(state)
    for name, layer in layers.items():
        for key in () if layer.trainable or name in in_fp8 else (f"{name}.{key}" for key in layer.weights()):
            if key + SCALE_SUFFIX in state:
                state[key] = Quantized(state[key], state.pop(key + SCALE_SUFFIX)).to("cpu").dequantize(model.dtype)
        if isinstance(layer, Experts):  # transformers does not know where a stack's scales belong
            scales = _published(model, _fuse(state, name, layer, "weight" + SCALE_SUFFIX))
            state |= _fuse(state, name, layer) | _fuse(state, name, layer, "bias")
            state |= {key + SCALE_SUFFIX: x for key, x in scales.items()}
    return state


def _wrapped(save_pretrained: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save_pretrained)
    def with_our_layers(model: Any, *arguments: Any, **keywords: Any) -> Any:
        if not (layers := layers_to_save(model)):
            return save_pretrained(model, *arguments, **keywords)
        call = inspect.signature(save_pretrained).bind(model, *arguments, **keywords)
        in_fp8 = {name: layer for name, layer in layers.items() if _is_read_in_fp8(model, name, layer)}
        state = call.arguments.get("state_dict")
        state = model.state_dict() if state is None else state
        call.arguments["state_dict"] = in_transformers_form(model, state, layers, in_fp8)
        settings = vars(model.config)
        before = {key: settings.pop(key) for key in ["quantization_config"] if key in settings}
        try:
            settings |= {"quantization_config": section_of(model, in_fp8)} if in_fp8 else {}
            return save_pretrained(*call.args, **call.kwargs)
        finally:
            settings.pop("quantization_config", None)
            settings |= before

    vars(with_our_layers)["knows_our_layers"] = True
    return with_our_layers


def install() -> None:
    """It imports nothing: without transformers' models there is nothing to save."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base and not hasattr(base.save_pretrained, "knows_our_layers"):
        base.save_pretrained = _wrapped(base.save_pretrained)
