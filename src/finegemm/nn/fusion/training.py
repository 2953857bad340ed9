"""What a rewritten `forward` calls if its projections are trainable. As in steps.py, each call looks again."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from finegemm.base.torch_private import has_backward_hooks
from finegemm.nn.fusion.patterns import Branch
from finegemm.nn.fusion.steps import Fusion, Probed, is_only_a_product
from finegemm.nn.linear import projected
from finegemm.ops import training


def _are_free(layers: list[Any]) -> bool:
    """Whether their products may be made together, without calling them."""
    are_plain = all(is_only_a_product(x) and x.trainable and not has_backward_hooks(x) for x in layers)
    return are_plain and all(x.recipe == layers[0].recipe for x in layers)


class TrainingFusion(Fusion):
    """Its branch gets no norm and no residual."""

    def __init__(self, pattern: Branch, activation: Probed | None, norms: dict[str, Probed]) -> None:
        super().__init__(norms)
        self.pattern, self.activation = pattern, activation

    def project(self, module: Module, x: Tensor, norm: None) -> tuple[Tensor, Sequence[Tensor]]:
        layers: list[Any] = [module._modules.get(name) for name in self.pattern.projections]
        return x, projected(layers, x) if _are_free(layers) else [
            getattr(module, y)(x) for y in self.pattern.projections
        ]

    def finish(self, module: Module, x: Tensor, residual: None) -> Tensor:
        return getattr(module, str(self.pattern.output))(x)

    def _gated_layers(self, module: Module) -> list[Any]:
        return [module._modules.get(str(name)) for name in (*self.pattern.projections, self.pattern.output)]

    def runs_as_mlp(self, module: Module) -> bool:
        gate, up, down = layers = self._gated_layers(module)
        if self.activation is None or self.activation.name != "swiglu" or not _are_free(layers):
            return False
        function = getattr(module, str(self.pattern.activation))
        if not self.activation.describes(function) or (isinstance(function, Module) and has_backward_hooks(function)):
            return False
        fits = gate.out_features == up.out_features == down.in_features and down.in_features % 128 == 0
        return fits and gate.bias is None and up.bias is None

    def mlp(self, module: Module, x: Tensor, norm: None, residual: None) -> Tensor:
        gate, _, down = layers = self._gated_layers(module)
        dtype, weights = gate._checked_result_type(x), [layer._trained("weight") for layer in layers]
        result = training.mlp(x[None].flatten(0, -2), weights, dtype, down.recipe, bias=down.bias)
        return result.view(*x.shape[:-1], result.shape[1])
