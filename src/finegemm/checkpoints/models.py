"""transformers' models: made without weights, and named as in their checkpoints."""

import re
import threading
from typing import Any

import torch
from torch.nn import Module, Parameter

from finegemm.checkpoints.folder import need
from finegemm.nn.conversion import is_experts
from finegemm.nn.fused import FUSED, fused_weights
from finegemm.nn.layer import Layer
from finegemm.nn.state import SCALE_SUFFIX
from finegemm.nn.weight import Weight

# Parts of a tensor's name in Mixtral's checkpoints, and in transformers' modules or other checkpoints.
_MIXTRAL = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def from_published(name: str) -> str:
    parts = name.split(".")
    return ".".join(_MIXTRAL.get(part, part) for part in parts) if "block_sparse_moe" in parts else name


def to_published(name: str, model_type: str) -> str:
    originals = {new: old for old, new in _MIXTRAL.items()} if model_type == "mixtral" else {}
    return ".".join(originals.get(part, part) for part in name.split("."))


def _without_code(section: Any) -> Any:
    """transformers would fetch and run what some entries of a config name."""
    if not isinstance(section, dict):
        return section
    named = re.compile("auto_map|custom_pipelines|quantization_config|.*_implementation.*")
    return {key: _without_code(value) for key, value in section.items() if not named.fullmatch(key)}


def _class_of(config: dict[str, Any]) -> Any:
    transformers = need("transformers")
    if not isinstance(names := config.get("architectures") or [], list):
        raise ValueError(f"architectures is {names!r}; expected a list of class names")
    for name in names:
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    kind, auto = str(config.get("model_type")), need("transformers.models.auto.modeling_auto")
    if kind not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise ValueError(f"transformers has no model of type {kind!r}, and a checkpoint's own code is never run")
    return getattr(transformers, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])


def skeleton(config: dict[str, Any], dtype: torch.dtype | None) -> Any:
    """The model with its parameters on the meta device. Its buffers are real, since checkpoints lack some."""
    model_class, thread = _class_of(config), threading.get_ident()

    def to_meta(module: Module, name: str, parameter: Parameter) -> Any:
        own = threading.get_ident() == thread and not parameter.is_meta
        return Parameter(parameter.to("meta"), parameter.requires_grad) if own else None

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        try:
            settings = model_class.config_class.from_dict(_without_code(config))
            model = model_class._from_config(settings, dtype=dtype or settings.dtype or torch.float32)
        except Exception as error:  # transformers' checks raise all kinds
            cause = f"the value {error} is unknown" if isinstance(error, KeyError) else " ".join(str(error).split())
            raise ValueError(f"{model_class.__name__} cannot be made from it: {cause}") from error
    model.tie_weights()
    patterns = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if any(re.search(pattern, name) for pattern in patterns):
            tensor.data = tensor.data.float()
    return model


def weights_of(model: Module) -> dict[str, Weight]:
    """Its state by name, with the experts' matrices single, and each of our matrices together with its scales."""
    found = {name: Weight(tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Layer):
            matrices = module.weights()
            for name in matrices:
                found.pop(f"{prefix}.{name}{SCALE_SUFFIX}", None)
        elif is_experts(module) and getattr(module, "is_transposed", True) is False and hasattr(module, FUSED[0]):
            matrices = fused_weights(module)
            for name in FUSED:
                del found[f"{prefix}.{name}"]
        else:
            continue
        found |= {f"{prefix}.{name}": weight for name, weight in matrices.items()}
    return found
