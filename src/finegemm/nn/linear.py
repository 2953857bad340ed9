"""`Linear`."""

from typing import Any

import torch
from torch import Tensor

from finegemm.base.formats import Format
from finegemm.base.quantized import from_parts
from finegemm.nn.layer import Layer
from finegemm.nn.weight import Weight, format_for_layers
from finegemm.ops import matmul, training
from finegemm.ops.checks import FLOATS


class Linear(Layer):
    """torch.nn.Linear, with its products in FP8, or with frozen weights in any format.

    Args:
        in_features, out_features, bias, device, dtype: as for torch.nn.Linear.
        trainable: keep a float master `weight`, and give it gradients. Otherwise the layer holds only a quantised
            `weight` and its scales.
        format, block: of a frozen weight, as for `finegemm.Quantized`.
    """

    weight: Tensor
    weight_scale_inv: Tensor
    bias: Tensor | None
    _MATRICES = ("weight",)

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
    ) -> None:
        super().__init__()
        found = format_for_layers(format, block, trainable)
        if misfit := found.misfit((out_features, in_features)):
            raise ValueError(f"in_features is {in_features}, but {misfit}")
        plain = torch.nn.Linear(in_features, out_features, bias, device, dtype)
        self._adopt(plain.weight, plain.bias, trainable, False, found)

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None, trainable: bool, transposed: bool, format: Format) -> "Linear":
        """From another layer's tensors. If `transposed`, the weight is [in, out], as in GPT-2.

        Masters and block FP8 then stay so. The other formats are always [out, in], as compressed-tensors has them.
        """
        layer = cls.__new__(cls)
        Layer.__init__(layer)
        layer._adopt(weight, bias, trainable, transposed, format)
        return layer

    def _adopt(self, weight: Tensor, bias: Tensor | None, trainable: bool, transposed: bool, format: Format) -> None:
        self.trainable, self.transposed, self._format = trainable, transposed, format
        rows = weight.mT if transposed else weight
        self.out_features, self.in_features = rows.shape
        if trainable:
            self.weight = weight
        else:
            self._add_buffers("weight", rows, transposed and format.is_block_fp8)
            self.take_weights({"weight": Weight(weight if format.is_block_fp8 else rows)})
            bias = None if bias is None else torch.nn.Parameter(bias.detach(), requires_grad=False)
        self.register_parameter("bias", bias)  # type: ignore[arg-type]

    def reset_parameters(self) -> None:
        """As torch.nn.Linear's, for layers that were made on the meta device."""
        bound = max(self.in_features, 1) ** -0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)
        if not self.trainable:
            self.weights()["weight"].draw(bound)

    def weights(self) -> dict[str, Weight]:
        return {"weight": Weight(self.weight) if self.trainable else self._held("weight")}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self._format.is_block_fp8:
            for name in self._buffers:
                del destination[prefix + name]
            self._save_weights(destination, prefix, keep_vars)

    def _in_published_form(self, state: dict[str, Tensor], prefix: str) -> None:
        given = state.get(prefix + "weight")
        if self.transposed and not self._format.is_block_fp8 and given is not None and given.dtype in FLOATS:
            state[prefix + "weight"] = given.transpose(0, -1)

    def forward(self, input: Tensor) -> Tensor:
        dtype = self._result_type(input)
        if not input.ndim or input.shape[-1] != self.in_features:
            raise ValueError(f"the input has shape {tuple(input.shape)}; expected {self.in_features} features last")
        if self.trainable:
            w = self.weight.mT if self.transposed else self.weight
            result = training.linear(input[None].flatten(0, -2), w, self.bias, dtype, self.keeps_weights)
            return result.view(*input.shape[:-1], self.out_features)
        own: Any = self._buffers  # as attributes, these and the bias take a microsecond each
        if "weight_scale_inv" in own:
            weights = from_parts((own["weight"], own["weight_scale_inv"]), self._format, not self.transposed)
        else:
            input, weights = self._operand(input, dtype), self._quantized("weight", transposed=True)
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401 (get would ask too)
        return matmul.operation((input, weights, None, bias), (dtype, False, None), {})

    def extra_repr(self) -> str:
        sides = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sides}, bias={self.bias is not None}, {super().extra_repr()}"
