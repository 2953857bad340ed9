"""Makes a model's own modules use the fused operations.

A module whose `forward` fits one of patterns.py gets a subclass of the same name, as under FSDP2. That runs the
rewritten `forward`. An instance's own `forward` would refer to the module, and so keep its weights in memory until the
next garbage collection.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch.nn import Module

from finegemm.base.torch_private import has_forward_hooks_for_all
from finegemm.nn.fusion import probes
from finegemm.nn.fusion.joint import Joint
from finegemm.nn.fusion.patterns import FUSION, NORM, Branch, Pattern, Sublayer, rewritten
from finegemm.nn.fusion.steps import BlockFusion, BranchFusion, Fusion, Handover, Probed
from finegemm.nn.fusion.training import TrainingFusion
from finegemm.nn.hooks import has_other_forward
from finegemm.nn.linear import Linear

_ORIGIN = "_finegemm_origin"  # of a subclass: the model's own class


def _origin(module: Any) -> Any:
    return vars(type(module)).get(_ORIGIN, type(module))


def blank(kind: Any) -> Module:
    """Pickles name this function. With its state the module is fused again, as far as this release can."""
    return object.__new__(_subclass(kind, kind.forward) if rewritten(kind.forward) else kind)


def _may_run_fused(module: Module) -> bool:
    """A new instance has no fusion."""
    return FUSION in module.__dict__ and not has_forward_hooks_for_all()


@functools.cache
def _subclass(kind: Any, original: Callable[..., Any]) -> Any:
    fused = rewritten(original)[1]  # type: ignore[index]

    @functools.wraps(original)
    def forward(self: Module, *arguments: Any, **keywords: Any) -> Any:
        # The model's own method would take a norm for one more keyword, and ignore it.
        if NORM in keywords or (_may_run_fused(self) and kind.forward is original):
            return fused(self, *arguments, **keywords)
        return kind.forward(self, *arguments, **keywords)

    def __copy__(self: Module) -> Module:  # noqa: N807
        twin = object.__new__(type(self))  # it has the same children, which need no new probes
        kind.__setstate__(twin, kind.__getstate__(self))
        return twin

    def __reduce_ex__(self: Module, protocol: int) -> Any:  # noqa: N807
        return blank, (kind,), {key: x for key, x in kind.__getstate__(self).items() if key != FUSION}

    def __setstate__(self: Module, state: dict[str, Any]) -> None:  # noqa: N807
        kind.__setstate__(self, state)
        _fuse(self)

    methods = {function.__name__: function for function in (__copy__, __reduce_ex__, __setstate__)} | {
        "forward": forward
    }
    names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(kind)(kind.__name__, (kind,), methods | names | {_ORIGIN: kind})


def _children(module: Any) -> dict[str, Any]:
    """While a model is unpickled, a module that something inside it refers to is still blank."""
    return getattr(module, "__dict__", {}).get("_modules", {})


def _is_linear(module: Any) -> bool:
    return type(module) is Linear and "trainable" in vars(module)


def _probed_norms(module: Module, names: Iterable[str]) -> dict[str, Probed]:
    children = {name: x for name in names if type(x := module._modules.get(name)).__call__ is Module.__call__}
    return {name: Probed(x, eps_name) for name, x in children.items() if (eps_name := probes.eps_name_of(x))}


def _branch_fusion(module: Module, pattern: Branch) -> Fusion | None:
    children = [module._modules.get(name) for name in pattern.projections]
    layers: list[Any] = [_children(x).get("base_layer", x) for x in children]  # an adapter may be merged later
    if not all(map(_is_linear, layers)) or len({*map(id, layers)}) < len(layers):
        return None
    function = getattr(module, pattern.activation, None) if pattern.activation else None
    name = function and probes.activation_name_of(function)
    activation, norms = Probed(function, name) if name else None, _probed_norms(module, pattern.norms)
    if any(x.trainable for x in layers):
        return TrainingFusion(pattern, activation, norms) if len(layers) > 1 else None
    joint = Joint.of(layers) if len(layers) > 1 else None
    return BranchFusion(pattern, joint, activation, norms)


def _handover(module: Module, sublayer: Sublayer, norm: Probed | None) -> Handover | None:
    branch: Any = module._modules.get(sublayer.branch)
    fusion, kind, origin = getattr(branch, "__dict__", {}).get(FUSION), type(branch), _origin(branch)
    if not (isinstance(fusion, BranchFusion) and sublayer.fits(fusion.pattern) and kind is not origin):
        return None
    if kind.__call__ is not Module.__call__ or not norm:
        return None
    return Handover(sublayer, norm, kind, (kind.forward, origin.forward))


def _fusion_of(module: Module, pattern: Pattern) -> Fusion | None:
    if isinstance(pattern, Branch):
        return _branch_fusion(module, pattern)
    norms = _probed_norms(module, (sublayer.norm for sublayer in pattern))
    return BlockFusion([_handover(module, x, norms.get(x.norm)) for x in pattern], norms) if norms else None


def _fuse(module: Module) -> None:
    """After its children."""
    kind = _origin(module)
    found = rewritten(kind.forward)
    fusion = found and _fusion_of(module, found[0])
    for name in FUSION, "forward":  # the instance's can only be its class's, and would hide the subclass's
        vars(module).pop(name, None)
    vars(module).update({FUSION: fusion} if fusion else {})
    module.__class__ = _subclass(kind, kind.forward) if fusion else kind


def _may_fuse(module: Module) -> bool:
    """Another library's own `forward` or subclass stays in charge."""
    kind = _origin(module)
    is_ordinary = kind.__new__ is object.__new__ and kind.__reduce_ex__ is object.__reduce_ex__
    if not (is_ordinary and module._modules) or kind.forward is Module.forward or has_other_forward(module):
        return False
    below = [_children(x).get("base_layer", x) for x in module.children()]
    return any(_is_linear(x) or FUSION in vars(x) for x in below)


def fuse(model: Module) -> None:
    for module in reversed([*model.modules()]):
        if _may_fuse(module):
            _fuse(module)
