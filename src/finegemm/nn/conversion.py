"""`convert`."""

import dis
import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch.nn import Module

from finegemm.base.formats import Format
from finegemm.nn.experts import Experts
from finegemm.nn.fused import BIASES, FUSED, FUSED_BIASES, activation_of, is_llama4, layout_of, unfused
from finegemm.nn.layer import Layer
from finegemm.nn.linear import Linear
from finegemm.nn.weight import Weight, format_for_layers, title
from finegemm.ops.checks import RESULT_TYPES

Skip = str | Iterable[str] | Callable[[str, Module], bool]
Model = TypeVar("Model", bound=Module)
_ROUTERS = "gate", "router", "shared_expert_gate"
_SETUP = re.compile("init|reset|resize|tie|prune")  # in a method's name


def is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, whose weight is transposed."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith(("transformers.", "finegemm."))


def is_experts(module: Module) -> bool:
    if isinstance(module, Layer):
        return isinstance(module, Experts)
    return any(getattr(getattr(module, name, None), "ndim", 0) == 3 for name in (*FUSED, "up_proj"))


def is_candidate(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear | Layer) or is_conv1d(module) or is_experts(module)


def has_plain_layout(experts: Module) -> bool:
    return not any(layout_of(experts)) and not hasattr(experts, FUSED_BIASES[0])


@functools.cache
def _weights_read_by(kind: type, is_packed: bool) -> set[str]:
    """The children whose `weight` a class's methods read, apart from setting it up. They would miss its scales."""
    found, harmless = set(), ("device",) if is_packed else ("device", "shape", "size")
    for method in (method for base in kind.__mro__ for name, method in vars(base).items() if not _SETUP.search(name)):
        if inspect.isfunction(method):
            steps = dis.get_instructions(getattr(inspect.unwrap(method), "__code__", method.__code__))
            names = [step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for step in steps]
            triples = zip(names, names[1:], names[2:], strict=False)
            found |= {child for child, what, then in triples if child and what == "weight" and then not in harmless}
    return found


def _misfit(module: Any, format: Format) -> str | None:
    if is_experts(module):
        sides = module.down_proj.shape[1:]
    else:
        sides = [module.weight.shape[0 if _is_transposed(module) else 1]]
    return next((f"its K is {k}, but {misfit}" for k in sides if (misfit := format.misfit((1, k)))), None)


def _is_transposed(linear: Module) -> bool:
    return is_conv1d(linear) or (isinstance(linear, Linear) and linear.transposed)


def obstacle(module: Module, parent: Module | None, last: str, training: bool, format: Format) -> str | None:
    """Why one of our layers would not do what the candidate does, which is its parent's attribute `last`."""
    # BLOOM's code reads its weights only for this option.
    kind: type = type(parent)
    if getattr(parent, "slow_but_exact", True) and last in _weights_read_by(kind, format.bits == 4):
        return "its parent reads the weight itself"
    if isinstance(module, Layer):
        return _misfit(module, format) if module.trainable else None
    if isinstance(module, torch.nn.Linear) and type(module) is not torch.nn.Linear:
        return f"it is a {type(module).__name__}, which may do more than torch.nn.Linear"
    if is_experts(module):
        if (activation := activation_of(module)) is None:
            return "its experts have an activation or a layout that moe lacks"
        if training and (activation.name != "swiglu" or not has_plain_layout(module)):
            return "its experts have another activation or layout than plain SwiGLU, which training needs"
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    if any(hooks) or "forward" in vars(module):
        return "it has hooks, which a new layer would lose"
    for weight in module.parameters():
        if type(weight) is not torch.nn.Parameter or weight.dtype not in RESULT_TYPES:
            return f"it has a {type(weight).__name__} of {weight.dtype}"
    return _misfit(module, format)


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
    layer._takes_copies = is_llama4(module)
    if trainable:
        layer.gate_up_proj, layer.down_proj = module.gate_up_proj, down
        return layer
    for key in FUSED + FUSED_BIASES * has_bias:
        for name, x in unfused(key, getattr(module, key).detach(), transposed, interleaved).items():
            if name in BIASES:
                setattr(layer, name, torch.nn.Parameter(x.contiguous(), requires_grad=False))
            else:
                layer.adopt(name, Weight(x))
    return layer


def replacement(module: Any, trainable: bool, format: Format) -> Layer:
    """For training it shares the module's parameters, so that optimisers keep working."""
    if isinstance(module, Layer) and format.is_block_fp8:
        format = module._format  # with its power_of_two
    if is_experts(module):
        return _experts_like(module, trainable, format).train(module.training)
    if _is_transposed(module):
        from finegemm.nn.conv1d import Conv1D  # here, because it imports transformers

        return Conv1D.of(module.weight, module.bias, trainable, format).train(module.training)
    return Linear.of(module.weight, module.bias, trainable, format).train(module.training)


def _asked_to_skip(skip: Skip, names: list[str]) -> Callable[[str, Module], bool]:
    if callable(skip):
        return skip

    def matches(name: str, pattern: str) -> bool:
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")

    patterns = [skip] if isinstance(skip, str) else list(skip)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip holds a {type(pattern).__name__}; expected names of modules, or one function")
        if not any(matches(name, pattern) for name in names):
            raise ValueError(f"skip has {pattern!r}, which is no part of any module's name")
    return lambda name, module: any(matches(name, pattern) for pattern in patterns)


def reasons_to_skip(model: Module, skip: Skip, training: bool, format: Format) -> dict[str, str | None]:
    """For every place of a candidate in the model; None to convert it."""
    modules = dict(model.named_modules(remove_duplicate=False))
    asked = _asked_to_skip(skip, list(modules))
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))

    def reason(name: str, module: Module) -> str | None:
        parent, _, last = name.rpartition(".")
        if asked(name, module):
            return "`skip` names it"
        if any(owners[id(weight)] > 1 for weight in module.parameters(recurse=False)):
            return "its weight is tied to another module's"
        if last in _ROUTERS and hasattr(modules[parent], "experts"):
            return "it is a router"
        return obstacle(module, modules[parent] if name else None, last, training, format)

    return {name: reason(name, module) for name, module in modules.items() if is_candidate(module)}


def swap(model: Module, reasons: dict[str, str | None], replace: Callable[[Module], Layer]) -> None:
    """One module at a time, so that each old one is freed before the next new one is made."""
    places: dict[int, list[str]] = {}
    for name in reasons:
        places.setdefault(id(model.get_submodule(name)), []).append(name)
    for names in places.values():
        if reason := next(filter(None, (reasons[name] for name in names)), None):
            reasons |= dict.fromkeys(names, reason)
            continue
        layer = replace(model.get_submodule(names[0]))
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
) -> Model:
    """Swaps the model's linear layers and experts for finegemm's, in place, and returns it.

    Embeddings, tied heads, routers and layers that do not fit the format stay; `finegemm.nn.skipped` tells why.

    Args:
        model: if it is itself such a layer, a new one is returned.
        training: keep the float weights as masters. Otherwise only quantised weights remain, also of layers that an
            earlier call converted for training.
        skip: parts of the names of modules to leave alone, such as "lm_head" or "layers.0.*_proj"; or a function of a
            name and its module.
        format, block: of frozen weights, as for `finegemm.Quantized`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    wanted = format_for_layers(format, block, training)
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

    def replace(module: Module) -> Layer:
        is_done = isinstance(module, Layer) and module.trainable == training
        return module if is_done else replacement(module, training, wanted)  # type: ignore[return-value]

    if "" in reasons and not reasons[""]:
        return replace(model)  # type: ignore[return-value]
    swap(model, reasons, replace)
    return model


def skipped(model: Module) -> dict[str, str]:
    """The linear layers and experts that `convert` or `load` left alone in this model, each with the reason."""
    if "_finegemm_skipped" not in vars(model):
        raise ValueError("this model was not given to convert, nor made by load")
    return dict(vars(model)["_finegemm_skipped"])
