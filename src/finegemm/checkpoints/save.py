"""`save`."""

import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finegemm.base.formats import SQUARE_BLOCK, dtype_name
from finegemm.base.quantized import Quantized
from finegemm.checkpoints import atomic, models
from finegemm.checkpoints.folder import need
from finegemm.checkpoints.shards import INDEX, SINGLE_FILE
from finegemm.nn.experts import Experts
from finegemm.nn.layer import Layer
from finegemm.nn.pretrained import has_fp8_form, in_transformers_form, layers_to_save, section_of
from finegemm.nn.state import SCALE_SUFFIX
from finegemm.nn.weight import Weight
from finegemm.ops.quantize import quantize

SHARD_BYTES = 4 * 10**9
_OUR_FILES = re.compile(r"(generation_)?config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def save(model: Any, folder: str | os.PathLike[str]) -> None:
    """Writes a transformers model as a block-FP8 checkpoint, which `load` and transformers read.

    The checkpoint changes in one step, and the folder keeps its other files, such as a tokenizer's. Master weights are
    quantised, so to resume training, save the state_dict instead.
    """
    if not isinstance(model, need("transformers").PreTrainedModel):
        raise TypeError(
            f"model is a {type(model).__name__}; expected a transformers model. Of others, save the state_dict"
        )
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta or type(tensor) not in (Tensor, torch.nn.Parameter):
            raise ValueError(f"{name} is a {type(tensor).__name__} on {tensor.device}; gather the whole model first")
    layers = layers_to_save(model)
    in_fp8 = {name: layer for name, layer in layers.items() if has_fp8_form(layer)}
    owners = {f"{name}.{key}": layer for name, layer in in_fp8.items() for key in layer.weights()}
    weights = _untied(_weights_of(model, layers), owners)
    ragged = [name for name in owners if any(side % 128 for side in weights[name].data.shape)]
    if ragged:
        found = f"{ragged[0]} and {len(ragged) - 1} more"
        _warn(f"transformers misreads FP8 weights whose sides are no multiple of 128 ({found}); use finegemm.load")
    if len(in_fp8) < len(layers):
        _warn(
            "the format has no FP8 form of Conv1D, or of experts other than plain SwiGLU, so those are saved as floats"
        )

    with atomic.replacing(Path(folder), lambda name: bool(_OUR_FILES.fullmatch(name))) as new:

        def write(name: str, content: str | dict[str, Tensor]) -> None:
            try:
                if isinstance(content, str):
                    (new / name).write_text(content, encoding="utf-8")
                else:
                    need("safetensors.torch").save_file(content, new / name, {"format": "pt"})
            except (OSError, need("safetensors").SafetensorError) as error:
                cause = getattr(error, "strerror", None) or error
                raise OSError(f"{Path(folder) / name} cannot be written ({cause}); the folder is as it was") from error

        write("config.json", _json(_config_of(model, in_fp8)))
        if model.can_generate():
            write("generation_config.json", model.generation_config.to_json_string())
        groups, total = _in_shards(weights), 0
        places: dict[str, str] = {}
        for number, names in enumerate(groups, 1):
            file = SINGLE_FILE if len(groups) == 1 else f"model-{number:05}-of-{len(groups):05}.safetensors"
            tensors = {
                models.to_published(name, model.config.model_type) + suffix: tensor.cpu().contiguous().clone()
                for name in names
                for suffix, tensor in _stored(weights[name], owners.get(name), model.dtype)
            }
            write(file, tensors)
            places |= dict.fromkeys(tensors, file)
            total += sum(tensor.nbytes for tensor in tensors.values())
        if len(groups) > 1:
            write(INDEX, _json({"metadata": {"total_size": total}, "weight_map": places}))


def _weights_of(model: Any, layers: dict[str, Layer]) -> dict[str, Weight]:
    """Experts that have no FP8 form are floats, as in the module that they replaced."""
    weights = models.weights_of(model)
    for name, layer in layers.items():
        if isinstance(layer, Experts) and not has_fp8_form(layer):
            state = layer.state_dict(prefix=f"{name}.")
            weights = {key: weight for key, weight in weights.items() if key not in state}
            weights |= {key: Weight(x) for key, x in in_transformers_form(model, state, {name: layer}, {}).items()}
    return weights


def _config_of(model: Any, in_fp8: dict[str, Layer]) -> dict[str, Any]:
    config = json.loads(model.config.to_json_string(use_diff=False))
    config = {key: value for key, value in config.items() if key not in ("_name_or_path", "quantization_config")}
    config["architectures"], config["dtype"] = [type(model).__name__], dtype_name(model.dtype)
    if in_fp8:
        config["quantization_config"] = section_of(model, in_fp8)
    return config


def _warn(text: str) -> None:
    warnings.warn(f"finegemm: {text}", stacklevel=3)


def _json(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2, sort_keys=True) + "\n"


def _untied(weights: dict[str, Weight], owners: dict[str, Layer]) -> dict[str, Weight]:
    """Of tied tensors, only the first."""
    first = {id(weight.data): name for name, weight in reversed(weights.items())}
    return {name: weight for name, weight in weights.items() if first[id(weight.data)] == name or name in owners}


def _in_shards(weights: dict[str, Weight]) -> list[list[str]]:
    groups: list[list[str]] = []
    room = 0
    for name, weight in weights.items():
        if not groups or weight.data.nbytes > room:
            groups.append([])
            room = SHARD_BYTES
        groups[-1].append(name)
        room -= weight.data.nbytes
    return groups


def _stored(weight: Weight, owner: Layer | None, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """The tensors to write, each with what follows the weight's name in its own."""
    data, scales = weight.data.detach(), weight.scales
    if owner is None:
        yield "", data if scales is None else Quantized(data, scales).dequantize(dtype)
        return
    if scales is None:
        rounded = quantize(data, SQUARE_BLOCK, power_of_two=owner.power_of_two)
        data, scales = rounded.data, rounded.scales
    yield "", data
    yield SCALE_SUFFIX, scales
