"""What a rewritten `forward` calls. Each call looks at the module as it is now: if anything is in the way, such as a
hook or an adapter, it calls the children one by one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module, Parameter

from finegemm.base.torch_private import forward_hooks_of, has_backward_hooks
from finegemm.base.vouching import vouching_for
from finegemm.nn.fusion.joint import Joint
from finegemm.nn.fusion.patterns import FUSION, Branch, Sublayer
from finegemm.nn.hooks import has_other_forward, is_output_capture
from finegemm.nn.linear import Linear
from finegemm.ops import matmul, mlp

_PRODUCT = Linear.forward  # unless someone patches it


class Norm(NamedTuple):
    """An RMSNorm that a branch is to apply to its input."""

    module: Any
    eps: float


def _is_bare(module: Module) -> bool:
    """Whether calling it only runs its class's `forward`."""
    before, after = forward_hooks_of(module)
    return not (before or after or ("forward" in module.__dict__ and has_other_forward(module)))


def is_only_a_product(layer: Any) -> bool:
    """Whether it is a Linear whose product may be made without calling it."""
    if type(layer) is not Linear or Linear.forward is not _PRODUCT or not _is_bare(layer):
        return False
    return (
        not (layer.is_open or layer._is_permuted or layer._hf_quantized_needs_local_tp) and "bias" in layer._parameters
    )


def _is_free(layer: Any) -> bool:
    return is_only_a_product(layer) and not layer.trainable


def _records_others(hook: Any) -> bool:
    """Whether it captures an attention's scores, and not its first result."""
    if not is_output_capture(hook):
        return False
    names = hook.__code__.co_freevars
    return "index" in names and hook.__closure__[names.index("index")].cell_contents > 0


class Probed:
    """A norm or an activation, and the name that probing it gave."""

    def __init__(self, child: Any, name: str) -> None:
        self.child, self.name, self.forward = child, name, getattr(type(child), "forward", None)
        self.parameters = len(getattr(child, "_parameters", ()))  # FSDP and parametrizations take a weight out

    def describes(self, child: Any) -> bool:
        if child is not self.child or self.forward is None:
            return child is self.child
        return type(child).forward is self.forward and len(child._parameters) == self.parameters and _is_bare(child)


def _prologue(layer: Linear, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor | None, float | None, torch.dtype]:
    """The layer's operand, the weight and eps of a norm that is left to the product, and the result's type."""
    if norm is not None:
        weight = norm.module._parameters["weight"]
        is_cast = x.dtype is torch.float32 and not layer._format.is_plain_fp8
        if type(weight) is Parameter and weight.dtype is x.dtype and not is_cast:
            return x, weight, norm.eps, layer._result_type(x)
        x = norm.module(x)
    dtype = layer._result_type(x)
    return layer._operand(x, dtype), None, None, dtype


def _can_add(residual: Any, x: Tensor, layer: Linear, dtype: torch.dtype) -> bool:
    """Whether the sum would have the shape and the type of the layer's result for x."""
    if type(residual) is not Tensor or residual.dtype is not dtype:
        return False
    return residual.shape == (*x.shape[:-1], layer.out_features)


def _infers(module: Module) -> bool:
    """Training needs the same bits with and without gradients, as for checkpointing."""
    return not (module.training or torch.is_grad_enabled())


class Fusion:
    """Of any module, with its children that are RMSNorms."""

    def __init__(self, norms: dict[str, Probed]) -> None:
        self.norms = norms

    def normed(self, module: Module, name: str, x: Tensor) -> Tensor:
        """In two kernels, where transformers' norms launch eight and save FP32. torch.compile fuses those itself."""
        norm, probed = module._modules.get(name), self.norms.get(name)
        if is_compiling() or probed is None or not probed.describes(norm) or has_backward_hooks(probed.child):
            return getattr(module, name)(x)
        weight, is_quick = probed.child._parameters["weight"], type(norm) is torch.nn.RMSNorm
        if is_quick or type(weight) is not Parameter or type(x) is not Tensor or weight.dtype is not x.dtype:
            return probed.child(x)
        return weight * torch.rms_norm(x, x.shape[-1:], None, getattr(norm, probed.name)).type_as(x)


class BranchFusion(Fusion):
    def __init__(
        self, pattern: Branch, joint: Joint | None, activation: Probed | None, norms: dict[str, Probed]
    ) -> None:
        super().__init__(norms)
        self.pattern, self.joint, self.activation = pattern, joint, activation

    def project(self, module: Module, x: Tensor, norm: Norm | None) -> tuple[Tensor, Sequence[Tensor]]:
        """What stands for the input's shape and type from now on, and each projection's result."""
        names, joint = self.pattern.projections, self.joint
        layers: list[Any] = [module._modules.get(name) for name in names]
        if not (_infers(module) and all(map(_is_free, layers)) and (joint is None or joint.serves(layers))):
            x = x if norm is None else norm.module(x)
            return x, [getattr(module, name)(x) for name in names]
        first = layers[0]
        if norm is not None and norm.module._parameters["weight"].dtype is not x.dtype:  # the input changes its type
            x, norm = norm.module(x), None
        operand, weight, eps, dtype = _prologue(first, x, norm)
        if joint is None:
            values = operand, first._quantized("weight", True), None, first._parameters["bias"], weight, None
        else:
            values = operand, joint.weights, None, joint.bias(layers), weight, None
        y = vouching_for([layer._buffers for layer in layers], matmul.operation, values, (eps, dtype, False, None), {})
        return x, (y,) if joint is None else y.split_with_sizes(joint.sizes, -1)[::2]

    def finish(self, module: Module, x: Tensor, residual: Tensor | None) -> Tensor:
        name: Any = self.pattern.output
        layer: Any = module._modules.get(name)
        if residual is None:
            return getattr(module, name)(x)
        if not (_is_free(layer) and _can_add(residual, x, layer, dtype := layer._result_type(x))):
            return residual + getattr(module, name)(x)
        weights, bias = layer._quantized("weight", True), layer._parameters["bias"]
        values = layer._operand(x, dtype), weights, None, bias, None, residual
        return vouching_for((layer._buffers,), matmul.operation, values, (None, dtype, False, None), {})

    def _gated_layers(self, module: Module) -> list[Any]:
        (gate, up), children = self.pattern.projections, module._modules
        return [children.get(gate), children.get(up), children.get(str(self.pattern.output))]

    def runs_as_mlp(self, module: Module) -> bool:
        gate, up, down = layers = self._gated_layers(module)
        if self.activation is None or not _infers(module) or not all(map(_is_free, layers)):
            return False
        is_one_format = gate._format[:5] == up._format[:5] == down._format[:5]
        fits = gate.in_features == down.out_features and gate.out_features == up.out_features
        name = str(self.pattern.activation)
        return is_one_format and fits and self.activation.describes(module._modules.get(name) or getattr(module, name))

    def mlp(self, module: Module, x: Tensor, norm: Norm | None, residual: Tensor | None) -> Tensor:
        (gate, up, down), joint = (layers := self._gated_layers(module)), self.joint
        assert self.activation is not None
        x, weight, eps, dtype = _prologue(gate, x, norm)
        added = residual if _can_add(residual, x, down, dtype) else None
        if joint is not None and joint.serves(layers[:2]) and not joint.sizes[1]:
            weights: Any = joint.weights.mT, None, None  # type: ignore[union-attr]
            biases: Any = joint.bias(layers[:2]), None, None
        else:
            weights = None, gate._quantized("weight"), up._quantized("weight")
            biases = None, gate._parameters["bias"], up._parameters["bias"]
        values = x, weight, added, *weights, down._quantized("weight"), *biases, down._parameters["bias"], None
        choices = dtype, None, self.activation.name, None, eps
        y = vouching_for((gate._buffers, up._buffers, down._buffers), mlp.operation, values, choices, {})
        return y if added is residual else residual + y  # type: ignore[operator]


class Handover(NamedTuple):
    """A block's sublayer whose branch can take its norm and its residual."""

    sublayer: Sublayer
    norm: Probed
    kind: type  # the branch's
    forwards: tuple[Callable[..., Any], ...]  # of that class and of the model's own, which anyone may patch


class BlockFusion(Fusion):
    def __init__(self, handovers: list[Handover | None], norms: dict[str, Probed]) -> None:
        super().__init__(norms)
        self.handovers = handovers

    def hands_over(self, module: Module, index: int) -> bool:
        if (handover := self.handovers[index]) is None or not _infers(module):
            return False
        sublayer, children = handover.sublayer, module._modules
        branch: Any = children.get(sublayer.branch)
        if (kind := type(branch)) is not handover.kind or has_other_forward(branch) or FUSION not in branch.__dict__:
            return False
        if kind.forward is not handover.forwards[0] or kind._finegemm_origin.forward is not handover.forwards[1]:
            return False
        before, after = forward_hooks_of(branch)
        is_watched = before or (after and not (sublayer.unpacks and all(map(_records_others, after.values()))))
        return not is_watched and handover.norm.describes(children.get(sublayer.norm))

    def norm(self, module: Module, index: int) -> Norm:
        handover: Any = self.handovers[index]
        norm = module._modules[handover.sublayer.norm]
        return Norm(norm, getattr(norm, handover.norm.name))
