"""What the layers share: weights that are either float masters, or FP8 with scales."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegemm.base.formats import E4M3, SCALE_TYPES, SQUARE_BLOCK, fp8
from finegemm.base.quantized import Quantized
from finegemm.ops.checks import FLOATS, RESULT_TYPES, check_tensor
from finegemm.ops.quantize import quantize

FORMATS = {power_of_two: fp8(SQUARE_BLOCK, power_of_two) for power_of_two in (False, True)}  # of the weights
SCALE_SUFFIX = "_scale_inv"  # despite the name, it multiplies


class Weight(NamedTuple):
    """Float values, or FP8 data with its scales."""

    data: Tensor
    scales: Tensor | None = None

    def misfit(self, shape: torch.Size) -> str | None:
        """Why this cannot be the values of a matrix of that shape, if it cannot. Meta tensors will do."""
        data, scales = self
        if data.shape != shape:
            return f"has shape {tuple(data.shape)}; expected {tuple(shape)}"
        if data.dtype not in (E4M3, *FLOATS):
            return f"is {data.dtype}; expected float8_e4m3fn or a float type"
        if scales is None:
            return "is FP8, but its scales are missing" if data.dtype == E4M3 else None
        if data.dtype != E4M3:
            return f"is {data.dtype}, but has scales; expected float8_e4m3fn"
        if scales.dtype not in SCALE_TYPES or tuple(scales.shape) != fp8().scales_shape(shape):
            found = f"{scales.dtype} scales of shape {tuple(scales.shape)}"
            return f"has {found}; expected floats of shape {fp8().scales_shape(shape)}, one for each 128x128 block"
        return None

    @torch.no_grad()
    def fill(self, source: "Weight", power_of_two: bool) -> None:
        """Copies, quantises or dequantises, as the two forms need."""
        if self.scales is None:
            values = source.data if source.scales is None else Quantized(source.data, source.scales).dequantize()
            self.data.copy_(values)
        elif source.scales is None:
            out = Quantized(self.data, self.scales, SQUARE_BLOCK, power_of_two)
            quantize(source.data.to(self.data.device), SQUARE_BLOCK, power_of_two=power_of_two, out=out)
        else:
            self.data.copy_(source.data)
            self.scales.copy_(source.scales.float())


class Layer(torch.nn.Module):
    """Its only buffers are FP8 data and scales."""

    trainable: bool
    power_of_two = False  # of the scales that it makes for inference
    keeps_weights = True  # in FP8, from the forward to the backward pass

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        from finegemm.nn import pretrained  # here, because it imports the layers

        pretrained.install()  # not in __init__, which unpickling leaves out
        return super().__new__(cls)

    def weights(self) -> dict[str, Weight]:
        """Views of its matrices, by their keys in published checkpoints."""
        raise NotImplementedError

    def _in_published_form(self, state: dict[str, Tensor], prefix: str) -> None:
        """Renames any entries that have another form."""

    def _add_fp8(self, name: str, shape: tuple[int, ...], device: Any, transposed: bool = False) -> None:
        """Blank buffers, for matrices of `shape` or their transposes."""
        for key, sides, dtype in (name, shape, E4M3), (name + SCALE_SUFFIX, fp8().scales_shape(shape), torch.float32):
            blank = torch.empty(sides, dtype=dtype, device=device)
            self.register_buffer(key, blank.mT if transposed else blank)

    def _result_type(self, x: Tensor) -> torch.dtype:
        if type(x) is not Tensor or x.dtype not in RESULT_TYPES:  # the operations refuse the rest
            check_tensor("the input", x, RESULT_TYPES)
        kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # the device is slow to ask for its type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Lets `.to()` and its like move the buffers, but never cast them."""

        def sparing_buffers(tensor: Tensor) -> Tensor:
            if not any(tensor is buffer for buffer in self._buffers.values()):
                return fn(tensor)
            bits = tensor.view(torch.uint8 if tensor.dtype == E4M3 else torch.int32)
            moved = fn(bits)
            return moved.view(tensor.dtype) if moved.dtype == bits.dtype else tensor.to(moved.device)

        return super()._apply(sparing_buffers, recurse)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Takes float or FP8 weights into either form. torch's own would cast FP8 values without their scales."""
        own: dict[str, Any] = {
            prefix + name: tensor for name, tensor in (*self._parameters.items(), *self._buffers.items())
        }
        matrices = [key for key, tensor in own.items() if tensor is not None and tensor.ndim > 1]
        if not (self.trainable and all(key in state and state[key].dtype in FLOATS for key in matrices)):
            self._in_published_form(state, prefix)
            given = [value for key, value in state.items() if key.startswith(prefix)]
            if given and metadata.get("assign_to_params_buffers") and own[matrices[0]].is_meta:
                self.to_empty(device=given[0].device)
            for name, target in self.weights().items():
                key = prefix + name
                source = Weight(state.pop(key, None), state.pop(key + SCALE_SUFFIX, None))
                if source.data is None:
                    missing.append(key)
                elif fault := source.misfit(target.data.shape):
                    errors.append(f"{key} {fault}")
                else:
                    target.fill(source, self.power_of_two)
            state.update({key: getattr(self, key.removeprefix(prefix)) for key in matrices})  # they are done
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)

    def take_weights(self, source: dict[str, Weight]) -> None:
        for name, target in self.weights().items():
            if not target.data.is_meta:
                target.fill(source[name], self.power_of_two)
