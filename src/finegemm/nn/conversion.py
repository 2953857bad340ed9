"""`convert`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from finegemm.base.formats import Format
from finegemm.nn import hooks
from finegemm.nn.advice import advise
from finegemm.nn.experts import Experts
from finegemm.nn.fused import BIASES, FUSED, FUSED_BIASES, activation_of, is_llama4, layout_of, unfused
from finegemm.nn.fusion import fuse
from finegemm.nn.layer import Layer
from finegemm.nn.linear import Linear
from finegemm.nn.obstacles import Skip, is_conv1d, is_experts, reasons_to_skip, shardings_of
from finegemm.nn.sharding import whole
from finegemm.nn.siblings import amax_of, sets_of
from finegemm.nn.weight import format_for_layers, title
from finegemm.ops.training import check_recipe

Model = TypeVar("Model", bound=Module)


def _experts_like(module: Any, trainable: bool, format: Format) -> Experts:
    activation = ("swiglu", module.swiglu_limit) if isinstance(module, Experts) else activation_of(module)
    assert activation
    (transposed, interleaved), down = layout_of(module), module.down_proj
    has_bias = hasattr(module, FUSED_BIASES[0])
    count, hidden, inner = (down.mT if transposed else down).shape
    options: dict[str, Any] = {"activation": activation[0], "swiglu_limit": activation[1], "bias": has_bias}
    options |= {"trainable": trainable, "format": format.name, "block": format.public_block}
    layer = Experts(count, hidden, inner, "meta", down.dtype, **options)
    layer._format, layer.transposed, layer.interleaved = format, transposed, interleaved
    layer._takes_copies, shardings = is_llama4(module), shardings_of(module)
    if shardings:  # under expert parallelism, this rank's
        layer.num_experts = shardings["down_proj"].local_shape[0]
    if trainable:
        layer.gate_up_proj, layer.down_proj = module.gate_up_proj, down
        return layer
    for key in FUSED + FUSED_BIASES * has_bias:
        parts = unfused(key, whole(getattr(module, key).detach()), transposed, interleaved)
        amax = amax_of(*parts.values()) if key == FUSED[0] and format.global_scale else None
        for name, x in parts.items():
            if name not in BIASES:
                layer.freeze(name, x, shardings.get(name), amax)
            elif sharding := shardings.get(name.removesuffix("_bias")):
                setattr(layer, name, torch.nn.Parameter(sharding.distributed(x.contiguous()), requires_grad=False))
            else:
                setattr(layer, name, torch.nn.Parameter(x.contiguous(), requires_grad=False))
    return layer


def replacement(module: Any, trainable: bool, format: Format, amax: Tensor | None = None) -> Layer:
    """With the module's hooks. For training it shares the module's parameters, so that optimisers keep working."""
    if isinstance(module, Layer) and format.is_block_fp8:
        format = module._format  # with its power_of_two

    def make() -> Layer:
        if is_experts(module):
            return _experts_like(module, trainable, format)
        if not is_conv1d(module):
            return Linear.of(module.weight, module.bias, trainable, format, amax)
        from finegemm.nn.conv1d import Conv1D  # here, because it imports transformers

        return Conv1D.of(module.weight, module.bias, trainable, format, amax)

    return hooks.replaced(module, make).train(module.training)


def shared_amaxes(model: Module, names: list[str]) -> dict[int, Tensor]:
    """Of the sets of siblings among those modules, by each one's id."""
    found: dict[int, Tensor] = {}
    for siblings in sets_of(names):
        modules = [*map(model.get_submodule, siblings)]
        found |= dict.fromkeys(map(id, modules), amax_of(*map(hooks.weight_of, modules)))
    return found


def swap(model: Module, reasons: dict[str, str | None], replace: Callable[[Module], Layer]) -> None:
    """One module at a time, so that each old one is freed before the next new one is made."""
    places: dict[int, list[str]] = {}
    for name in reasons:
        places.setdefault(id(model.get_submodule(name)), []).append(name)
    for names in places.values():
        if reason := next(filter(None, (reasons[name] for name in names)), None):
            reasons |= dict.fromkeys(names, reason)
            continue
        layer = replace(old := model.get_submodule(names[0]))
        if layer is not old:
            hooks.release(old)
        del old
        for name in names:
            model.set_submodule(name, layer)
    vars(model)["_finegemm_skipped"] = {name: reason for name, reason in reasons.items() if reason}


def convert(
    model: Model,
    training: bool = False,
    skip: Skip = (),
    *,
    format: str = "fp8",
    block: tuple[int | None, int | None] | None = None,
    recipe: str | None = None,
) -> Model:
    """Swaps the model's linear layers and experts for finegemm's, in place, and returns it.

    Embeddings, tied heads, routers, adapters and layers that do not fit the format stay; `finegemm.nn.skipped` tells
    why. It warns if that is much of the model.

    Args:
        model: if it is itself such a layer, a new one is returned.
        training: keep the float weights as masters. Otherwise only quantised weights remain, also of layers that an
            earlier call converted for training.
        skip: parts of the names of modules to leave alone, such as "lm_head" or "layers.0.*_proj"; or a function of a
            name and its module.
        format, block: of frozen weights, as for `finegemm.Quantized`.
        recipe: with `training`, that of each layer that is not skipped, as for `finegemm.nn.Linear`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    wanted = format_for_layers(format, block, training)
    if recipe is not None:
        check_recipe(recipe)
        if not training:
            raise ValueError(f"recipe is {recipe!r}, but frozen weights get no gradient; pass training=True")
    reasons = reasons_to_skip(model, skip, training, wanted)
    for name, module in model.named_modules():
        if isinstance(module, Layer) and not module.trainable and not reasons[name]:
            name, own = name or "the model", module._format
            if training and own.is_block_fp8:
                raise ValueError(f"{name} has only FP8 weights; to train it, use load(..., training=True)")
            if title(own) != title(wanted):
                raise ValueError(
                    f"{name} has only weights in {title(own)}, which {title(wanted)} would round again; "
                    "skip it, or convert the float model"
                )

    def is_done(module: Module) -> bool:
        return isinstance(module, Layer) and module.trainable == training

    def replace(module: Any) -> Layer:
        layer = module if is_done(module) else replacement(module, training, wanted, amaxes.pop(id(module), None))
        if recipe:
            layer.recipe = recipe
        return layer

    names = [name for name, reason in reasons.items() if not (reason or is_done(model.get_submodule(name)))]
    amaxes = shared_amaxes(model, names) if wanted.global_scale else {}
    if "" in reasons and not reasons[""]:
        return replace(model)  # type: ignore[return-value]
    swap(model, reasons, replace)
    fuse(model)
    advise(model)
    return model


def skipped(model: Module) -> dict[str, str]:
    """The linear layers and experts that `convert` or `load` left alone in this model, each with the reason."""
    if "_finegemm_skipped" not in vars(model):
        raise ValueError("this model was not given to convert, nor made by load")
    return dict(vars(model)["_finegemm_skipped"])
