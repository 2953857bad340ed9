"""`Linear`."""

import sys
from abc import ABCMeta
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from finegemm.base.formats import E4M3, Format
from finegemm.base.quantized import from_parts
from finegemm.base.vouching import vouching_for
from finegemm.nn.layer import Layer
from finegemm.nn.sharding import Sharding, is_dtensor
from finegemm.nn.weight import format_for_layers
from finegemm.ops import matmul, training
from finegemm.ops.checks import FLOATS

Kind = TypeVar("Kind", bound="Dense")


class Dense(Layer):
    """One matrix and a bias."""

    weight: Any
    bias: Any
    in_features: int
    out_features: int
    _MATRICES = _MASTERS = ("weight",)

    @classmethod
    def of(
        cls: type[Kind], weight: Tensor, bias: Tensor | None, trainable: bool, format: Format, amax: Tensor | None
    ) -> Kind:
        """From another layer's tensors."""
        layer = cls.__new__(cls)
        layer._start(weight, bias, trainable, format, amax)
        return layer

    def _start(self, weight: Tensor, bias: Tensor | None, trainable: bool, format: Format, amax: Tensor | None) -> None:
        Layer.__init__(self, trainable, format, weight.dtype)
        rows = weight.mT if self.transposed else weight
        self.out_features, self.in_features = rows.shape
        if trainable:
            self.weight = weight
        else:
            self.freeze("weight", rows, Sharding.of(rows, tuple(rows.shape)) if is_dtensor(rows) else None, amax)
            bias = None if bias is None else torch.nn.Parameter(bias.detach(), requires_grad=False)
        self.register_parameter("bias", bias)  # type: ignore[arg-type]

    def reset_parameters(self) -> None:
        """As torch.nn.Linear's, for layers that were made on the meta device."""
        bound = max(self.in_features, 1) ** -0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)
        if not self.trainable:
            self.held("weight").draw(bound)
            self._note_change()

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.out_features, self.in_features

    def _masters(self) -> dict[str, Tensor]:
        return {"weight": self.weight.mT if self.transposed else self.weight}

    def _is_stored_transposed(self) -> bool:
        return self.transposed and self._format.is_block_fp8

    def _values(self, name: str) -> Tensor:
        return super()._values(name).mT if self.transposed else super()._values(name)

    def _in_own_form(self, state: dict[str, Tensor], prefix: str) -> None:
        for key in (prefix + "weight", prefix + "weight_scale_inv") if self.transposed else ():
            if key in state and (self._format.is_block_fp8 or state[key].dtype in FLOATS):
                state[key] = state[key].transpose(0, -1)

    def _checked_result_type(self, input: Tensor) -> torch.dtype:
        dtype = self._result_type(input)
        # A rank of tensor parallelism may get a part of the features, which the product then checks.
        if not input.ndim or (input.shape[-1] != self.in_features and not self._hf_quantized_needs_local_tp):
            raise ValueError(f"the input has shape {tuple(input.shape)}; expected {self.in_features} features last")
        return dtype

    def forward(self, input: Tensor) -> Tensor:
        if self.trainable:
            return projected([self], input)[0]
        dtype = self._checked_result_type(input)
        own: Any = self._buffers  # as attributes, these and the bias take a microsecond each
        if "weight_scale_inv" in own and (data := own["weight"]).dtype is E4M3:
            weights = from_parts((data, own["weight_scale_inv"]), self._format, not self.transposed)
        else:
            weights = self._quantized("weight", True)
            if input.dtype is torch.float32:
                input = self._operand(input, dtype)
            if self._is_permuted:
                input = input.index_select(-1, own["weight_permutation"])
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401 (get would ask too)
        values = input, weights, None, bias, None, None
        return vouching_for((own,), matmul.operation, values, (None, dtype, False, None), {})

    def extra_repr(self) -> str:
        sides = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sides}, bias={self.bias is not None}, {super().extra_repr()}"


def projected(layers: Sequence[Dense], x: Tensor) -> list[Tensor]:
    """By trainable layers with one recipe."""
    dtype, weights = layers[0]._checked_result_type(x), [layer._trained("weight", layer.transposed) for layer in layers]
    results = training.linears(x[None].flatten(0, -2), weights, [y.bias for y in layers], dtype, layers[0].recipe)
    return [y.view(*x.shape[:-1], y.shape[1]) for y in results]


class Linear(Dense, torch.nn.Linear, metaclass=ABCMeta):  # so that a converted Conv1D can count as one
    """torch.nn.Linear, with its products in FP8, or with frozen weights in any format.

    Args:
        in_features, out_features, bias, device, dtype: as for torch.nn.Linear.
        trainable: keep a float master `weight`, and give it gradients. Otherwise the layer holds only a quantised
            weight, and `weight` is a view of its values.
        format, block: of a frozen weight, as for `finegemm.Quantized`.
        recipe: the input's blocks in a trainable weight's gradient: 128x1 with "deepseek", and 128x128 with
            "square_inputs", which is coarser but has a faster kernel.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        trainable: bool = True,
        format: str = "fp8",
        block: tuple[int | None, int | None] | None = None,
        recipe: str = training.DEFAULT_RECIPE,
    ) -> None:
        found = format_for_layers(format, block, trainable)
        if misfit := found.misfit((out_features, in_features)):
            raise ValueError(f"in_features is {in_features}, but {misfit}")
        plain = torch.nn.Linear(in_features, out_features, bias, device, dtype)
        self._start(plain.weight, plain.bias, trainable, found, None)
        self.recipe = recipe

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.transposed and "transformers" in sys.modules:  # the first release made a Linear of GPT-2's layer
            from finegemm.nn.conv1d import Conv1D

            self.__class__ = Conv1D  # type: ignore[assignment]
