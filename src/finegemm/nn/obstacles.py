"""Which of a model's modules stay as they are, and why."""

import dis
import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.nn import Module

from finegemm.base.formats import Format
from finegemm.nn import hooks
from finegemm.nn.experts import Experts
from finegemm.nn.fused import FUSED, FUSED_BIASES, activation_of, is_transformers, layout_of, unfused_shardings
from finegemm.nn.layer import Layer
from finegemm.nn.sharding import Sharding, is_dtensor
from finegemm.ops.checks import RESULT_TYPES

Skip = str | Iterable[str] | Callable[[str, Module], bool]
ASKED, ADAPTER = "`skip` names it", "it belongs to an adapter"
_ROUTERS = "gate", "router", "shared_expert_gate"
_TASK_HEADS = "classifier", "score", "qa_outputs"  # which peft trains whole, beside the adapters
_SETUP = re.compile("init|reset|resize|tie|prune")  # in a method's name
_METADATA = "device", "dtype", "ndim", "requires_grad", "shape", "size"


def is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, whose weight is transposed."""
    if isinstance(module, Layer):
        return module.transposed and not isinstance(module, Experts)
    return is_transformers(module, "Conv1D")


def is_experts(module: Module) -> bool:
    if isinstance(module, Layer):
        return isinstance(module, Experts)
    return any(getattr(getattr(module, name, None), "ndim", 0) == 3 for name in (*FUSED, "up_proj"))


def is_candidate(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear | Layer) or is_conv1d(module) or is_experts(module)


def holds_adapters(module: Module) -> bool:
    """Whether it is one of peft's wrappers."""
    return hasattr(type(module), "adapter_layer_names")


def shardings_of(module: Any) -> dict[str, Sharding]:
    """Of a float module's matrices, by the names that they have in our layer."""
    if is_experts(module):
        return unfused_shardings(module)
    return {"weight": Sharding.of(module.weight, tuple(module.weight.shape))} if is_dtensor(module.weight) else {}


@functools.cache
def _weights_read_by(kind: type) -> set[str]:
    """The children whose `weight` a class's methods read, apart from setting it up, also as `parent.child`.

    Each read would dequantise it, and each write round it again.
    """
    found = set()
    for method in (method for base in kind.__mro__ for name, method in vars(base).items() if not _SETUP.search(name)):
        if inspect.isfunction(method):
            steps = dis.get_instructions(getattr(inspect.unwrap(method), "__code__", method.__code__))
            names = [step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for step in steps]
            for i in (i for i, name in enumerate(names[:-1]) if name == "weight" and names[i + 1] not in _METADATA):
                found |= {str(names[i - 1]), f"{names[i - 2]}.{names[i - 1]}"}
    return found


def _misfit(module: Any, training: bool, format: Format) -> str | None:
    sides = module.down_proj.shape[1:] if is_experts(module) else [module.weight.shape[0 if is_conv1d(module) else 1]]
    faults = [f"its K is {k}, but {misfit}" for k in sides if (misfit := format.misfit((1, k)))]
    return next(filter(None, faults + [x.misfit(format) for x in shardings_of(module).values() if not training]), None)


def _unlike_ours(module: Module, training: bool) -> str | None:
    """Why our layer would not compute what this module of another library does."""
    if is_experts(module):
        if (activation := activation_of(module)) is None:
            return "its experts have an activation or a layout that moe lacks"
        if training and (activation.name != "swiglu" or any(layout_of(module)) or hasattr(module, FUSED_BIASES[0])):
            return "its experts have another activation or layout than plain SwiGLU, which training needs"
    elif not (type(module) is torch.nn.Linear or is_conv1d(module) or is_transformers(module, "FalconLinear")):
        return f"it is a {type(module).__name__}, which may do more than torch.nn.Linear"
    elif others := [name for name in module.state_dict(keep_vars=True) if name not in ("weight", "bias")]:
        return f"it also holds {others[0]}"
    return None


def obstacle(module: Module, parent: Module | None, last: str, training: bool, format: Format) -> str | None:
    """Why one of our layers would not do what the candidate does, which is its parent's attribute `last`."""
    if isinstance(module, Layer) and not module.trainable:
        return None
    kind: type = type(parent)
    if getattr(parent, "slow_but_exact", True) and last in _weights_read_by(kind):  # BLOOM's does only for this option
        return "its parent reads the weight itself"
    if not isinstance(module, Layer) and (reason := _unlike_ours(module, training)):
        return reason
    if hooks.has_unknown_forward(module):
        return "its `forward` was replaced, which a new layer would lose"
    for weight in module.parameters():
        is_ours_to_shard = is_dtensor(weight) and hooks.is_tensor_parallel(module)
        if not (type(weight) is torch.nn.Parameter or is_ours_to_shard) or weight.dtype not in RESULT_TYPES:
            return f"it has a {type(weight).__name__} of {weight.dtype}"
    return _misfit(module, training, format)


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


def _reason_in_its_place(modules: dict[str, Module], name: str, training: bool, format: Format) -> str | None:
    parts = name.split(".") if name else []
    above = [modules[".".join(parts[:i])] for i in range(len(parts))]
    if not training and any(x.place_submodules for module in above for x in hooks.offloaders(module)):
        return "a module above it offloads its weights"
    while above and holds_adapters(above[-1]) and parts[-1] == "base_layer":  # it counts as in its wrapper's place
        if not training and hasattr(above[-1], "parameter_name"):
            return "an adapter adds to its parameters"
        del above[-1], parts[-1]
    if any(map(holds_adapters, above)) or "prompt_encoder" in parts:
        return ADAPTER
    parent, last = (above[-1], parts[-1]) if above else (None, "")
    if last in _ROUTERS and hasattr(parent, "experts"):
        return "it is a router"
    is_task_head = last in _TASK_HEADS and hasattr(parent, "base_model_prefix")
    if is_task_head and not training and not isinstance(modules[name], Layer):
        return "it is a task's head, which is trained with any adapter"
    kinds: list[type] = [type(module) for module in above[:-1] if not isinstance(modules[name], Layer)]
    if any(".".join(parts[-2:]) in _weights_read_by(kind) for kind in kinds):
        return "a module above it reads the weight itself"
    return obstacle(modules[name], parent, last, training, format)


def reasons_to_skip(model: Module, skip: Skip, training: bool, format: Format) -> dict[str, str | None]:
    """For every place of a candidate in the model; None to convert it."""
    modules = dict(model.named_modules(remove_duplicate=False))
    asked = _asked_to_skip(skip, list(modules))
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))

    def reason(name: str, module: Module) -> str | None:
        if asked(name, module):
            return ASKED
        if any(owners[id(weight)] > 1 for weight in module.parameters(recurse=False)):
            return "its weight is tied to another module's"
        return _reason_in_its_place(modules, name, training, format)

    return {name: reason(name, module) for name, module in modules.items() if is_candidate(module)}
