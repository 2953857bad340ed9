"""`Linear`."""

from typing import Any

import torch
from torch import Tensor

from finegemm.base.quantized import unchecked
from finegemm.nn.layer import FORMATS, Layer, Weight
from finegemm.ops import matmul, training


class Linear(Layer):
    """torch.nn.Linear, with its products in FP8.

    Args:
        in_features, out_features, bias, device, dtype: as for torch.nn.Linear.
        trainable: keep a float master `weight`, and give it gradients. Otherwise the layer holds only an FP8 `weight`
            and its `weight_scale_inv`.
    """

    weight: Tensor
    weight_scale_inv: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        trainable: bool = True,
    ) -> None:
        super().__init__()
        plain = torch.nn.Linear(in_features, out_features, bias, device, dtype)
        self._adopt(Weight(plain.weight), plain.bias, trainable, transposed=False)

    @classmethod
    def of(cls, weight: Weight, bias: Tensor | None, trainable: bool, transposed: bool, power_of_two: bool) -> "Linear":
        """From another layer's tensors. If `transposed`, the weight is [in, out] and stays so, as in GPT-2."""
        layer = cls.__new__(cls)
        Layer.__init__(layer)
        layer.power_of_two = power_of_two
        layer._adopt(weight, bias, trainable, transposed)
        return layer

    def _adopt(self, weight: Weight, bias: Tensor | None, trainable: bool, transposed: bool) -> None:
        self.trainable, self.transposed = trainable, transposed
        self.out_features, self.in_features = weight.data.shape[:: -1 if transposed else 1]
        if trainable:
            self.weight = weight.data
        else:
            self._add_fp8("weight", (self.out_features, self.in_features), weight.data.device, transposed)
            self.take_weights({"weight": weight})
            bias = None if bias is None else torch.nn.Parameter(bias.detach(), requires_grad=False)
        self.register_parameter("bias", bias)  # type: ignore[arg-type]

    def reset_parameters(self) -> None:
        """As torch.nn.Linear's, for layers that were made on the meta device."""
        bound = max(self.in_features, 1) ** -0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)
        if not self.trainable:
            values = torch.empty_like(self.weight, dtype=torch.float32).uniform_(-bound, bound)
            self.take_weights({"weight": Weight(values)})

    def weights(self) -> dict[str, Weight]:
        return {"weight": Weight(self.weight, None if self.trainable else self.weight_scale_inv)}

    def forward(self, input: Tensor) -> Tensor:
        dtype = self._result_type(input)
        if not input.ndim or input.shape[-1] != self.in_features:
            raise ValueError(f"the input has shape {tuple(input.shape)}; expected {self.in_features} features last")
        if self.trainable:
            w = self.weight.mT if self.transposed else self.weight
            result = training.linear(input[None].flatten(0, -2), w, self.bias, dtype, self.keeps_weights)
            return result.view(*input.shape[:-1], self.out_features)
        own: Any = self._buffers  # as attributes, these and the bias take a microsecond each
        weights = unchecked(own["weight"], own["weight_scale_inv"], FORMATS[self.power_of_two], not self.transposed)
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401 (get would ask too)
        return matmul.operation((input, weights, None, bias), (dtype, False, None), {})

    def extra_repr(self) -> str:
        sides = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sides}, bias={self.bias is not None}, trainable={self.trainable}"
