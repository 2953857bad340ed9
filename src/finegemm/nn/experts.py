"""`Experts`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from finegemm import reference
from finegemm.base.formats import fp8
from finegemm.base.groups import sorted_by_group
from finegemm.base.operand import outlines
from finegemm.base.tracing import check_memory
from finegemm.nn.fused import BIASES, FUSED, PROJECTIONS, fused_weights, single_matrices, split
from finegemm.nn.layer import Layer
from finegemm.nn.weight import Weight, format_for_layers
from finegemm.ops import moe, training
from finegemm.ops.checks import FLOATS, check_shape, check_sizes, check_traceable
from finegemm.ops.grouped_checks import check_activation, check_moe, check_swiglu_limit
from finegemm.ops.grouped_mm import grouped_mm


class Experts(Layer):
    """The experts of a Mixture-of-Experts layer, each down(activation(gate(x), up(x))).

    Args:
        num_experts, hidden_size, intermediate_size: the sizes.
        device, dtype: as for torch.nn.Linear.
        trainable: keep the float masters `gate_up_proj` and `down_proj`, and give them gradients, with all products in
            FP8. Otherwise the layer holds only quantised weights and their scales.
        swiglu_limit, activation: as for `finegemm.moe`. Training needs "swiglu".
        bias: a frozen layer has `gate_proj_bias`, `up_proj_bias` and `down_proj_bias`, with a row for each expert.
        format, block: of frozen weights, as for `finegemm.Quantized`.
    """

    gate_up_proj: Tensor
    down_proj: Tensor
    _MATRICES = PROJECTIONS
    transposed = interleaved = False  # of the fused experts that it replaced, whose states it takes

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        trainable: bool = True,
        swiglu_limit: float | None = None,
        activation: str | Callable[[Tensor, Tensor], Tensor] = "swiglu",
        bias: bool = False,
        format: str = "fp8",
        block: tuple[int | None, int | None] | None = None,
    ) -> None:
        super().__init__()
        check_swiglu_limit(swiglu_limit)
        check_activation(activation)
        self._format = format_for_layers(format, block, trainable)
        if trainable and (bias or activation != "swiglu"):
            found = "bias is True" if bias else f"activation is {activation!r}"
            raise ValueError(f"{found}, but training needs SwiGLU without biases; pass trainable=False")
        for name, size in ("hidden_size", hidden_size), ("intermediate_size", intermediate_size):
            if misfit := self._format.misfit((1, size)):
                raise ValueError(f"{name} is {size}, but {misfit}")
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.trainable, self.swiglu_limit, self.activation, self.has_bias = trainable, swiglu_limit, activation, bias
        inward, outward = (num_experts, intermediate_size, hidden_size), (num_experts, hidden_size, intermediate_size)
        if trainable:
            for name, shape in zip(FUSED, ((num_experts, 2 * intermediate_size, hidden_size), outward), strict=True):
                self.register_parameter(name, torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        else:
            one = torch.empty((), device=device, dtype=dtype)
            for name, bias_name, shape in zip(PROJECTIONS, BIASES, (inward, inward, outward), strict=True):
                self._add_buffers(name, one.expand(shape))
                if bias:
                    self.register_parameter(bias_name, torch.nn.Parameter(one.new_empty(shape[:2]), False))
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state if "has_bias" in state else state | {"activation": "swiglu", "has_bias": False})

    @property
    def is_plain(self) -> bool:
        """Whether block-FP8 checkpoints have a form for it."""
        return self.activation == "swiglu" and not (self.has_bias or self.transposed or self.interleaved)

    def reset_parameters(self) -> None:
        """Each matrix as torch.nn.Linear's. Biases are zero."""
        if self.trainable:
            for weight in self.parameters():
                torch.nn.init.uniform_(weight, -(bound := max(weight.shape[2], 1) ** -0.5), bound)
            return
        for bias in self.parameters(recurse=False):
            torch.nn.init.zeros_(bias)
        for target in () if self.down_proj.is_meta else self.weights().values():
            target.draw(max(target.shape[1], 1) ** -0.5)

    def weights(self) -> dict[str, Weight]:
        if self.trainable:
            return fused_weights(self)
        stacks = {name: self._held(name) for name in PROJECTIONS}
        return {f"{i}.{name}.weight": x.select(i) for i in range(self.num_experts) for name, x in stacks.items()}

    def _biases(self) -> tuple[Any, ...]:
        return (self.gate_proj_bias, self.up_proj_bias, self.down_proj_bias) if self.has_bias else (None, None, None)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if type(self.down_proj) not in (Tensor, torch.nn.Parameter):  # FSDP's shards cannot be cut by expert
            return super()._save_to_state_dict(destination, prefix, keep_vars)
        self._save_weights(destination, prefix, keep_vars)
        for name, biases in zip(PROJECTIONS, self._biases(), strict=True) if self.has_bias else ():
            destination.update({f"{prefix}{i}.{name}.bias": bias for i, bias in enumerate(biases.detach())})

    def _in_published_form(self, state: dict[str, Tensor], prefix: str) -> None:
        """But biases as its parameters, for torch to load."""
        for name in FUSED:
            fused = state.get(prefix + name)
            if fused is not None and fused.ndim == 3 and fused.dtype in FLOATS:
                fused = state.pop(prefix + name).mT if self.transposed else state.pop(prefix + name)
                places = single_matrices(name, fused.shape, self.interleaved)
                state.update({prefix + key: fused[index] for key, index in places})
        if not self.has_bias:
            return
        if (fused := state.get(key := f"{prefix}{FUSED[0]}_bias")) is not None and fused.ndim == 2:
            gate, up = split(state.pop(key).shape[1], self.interleaved)
            state.update({prefix + BIASES[0]: fused[:, gate], prefix + BIASES[1]: fused[:, up]})
        for name, bias_name in zip(PROJECTIONS, BIASES, strict=True):
            keys = [f"{prefix}{i}.{name}.bias" for i in range(self.num_experts)]
            if all(key in state for key in keys) and len({state[key].shape for key in keys}) == 1:
                state[prefix + bias_name] = torch.stack([state.pop(key) for key in keys])

    def forward(
        self,
        x: Tensor,
        expert_ids: Tensor | None = None,
        expert_weights: Tensor | None = None,
        *,
        offs: Tensor | None = None,
    ) -> Tensor:
        """For x [T, hidden_size]: as `finegemm.moe`; or with `offs`, each row through its expert, as `grouped_mm`."""
        dtype = self._result_type(x)
        if offs is not None or x.shape[1:] != (self.hidden_size,):  # else `moe` checks the rest
            check_shape("x", x, (None, self.hidden_size), "the weights", self.down_proj)
        if offs is not None and expert_ids is None and expert_weights is None:
            check_sizes(offs, None, "x", x)
            check_shape("offs", offs, (self.num_experts,), "the weights", self.down_proj)
            return self._sorted(x, offs, dtype)
        if offs is not None or expert_ids is None or expert_weights is None:
            raise ValueError("expected expert_ids and expert_weights, or else offs for rows that are sorted by expert")
        if not self.trainable:
            gate, up, down = map(self._quantized, PROJECTIONS)
            x, biases = self._operand(x, dtype), self._biases()
            arguments = x, expert_ids, expert_weights, None, gate, up, down, None, *biases, None
            return moe.operation(arguments, (dtype, None, self.activation, self.swiglu_limit), {})

        values = x, expert_ids, expert_weights, self.gate_up_proj, None, None, self.down_proj, *[None] * 5
        check_moe(*outlines(*values), dtype, fp8(), "swiglu", self.swiglu_limit)
        check_traceable(x=x, expert_ids=expert_ids, expert_weights=expert_weights, gate_up=values[3], down=values[6])
        check_memory(x=x, expert_ids=expert_ids, expert_weights=expert_weights)
        slot_of_row, ends = sorted_by_group(expert_ids.flatten(), self.num_experts)
        row_of_slot = slot_of_row.argsort()
        rows = _Gather.apply(x, slot_of_row // max(expert_ids.shape[1], 1), row_of_slot.view(expert_ids.shape))
        results = _Gather.apply(self._sorted(rows, ends, dtype), row_of_slot, slot_of_row[:, None])
        factors = torch.where((expert_ids >= 0) & (expert_ids < self.num_experts), expert_weights, 0)
        return (results.unflatten(0, expert_ids.shape) * factors[..., None]).sum(1, dtype=torch.float32).to(dtype)

    def _sorted(self, x: Tensor, offs: Tensor, dtype: torch.dtype) -> Tensor:
        if self.trainable:
            weights = self.gate_up_proj, self.down_proj
            return training.experts(x, *weights, offs, self.swiglu_limit, dtype, self.keeps_weights)
        x, biases = self._operand(x, dtype), self._biases()
        gate, up, down = (self._quantized(name, transposed=True) for name in PROJECTIONS)
        gates, ups = (grouped_mm(x, w, offs=offs, bias=b).float() for w, b in ((gate, biases[0]), (up, biases[1])))
        inner = self._operand(reference.activate(gates, ups, self.activation, self.swiglu_limit), x.dtype)
        return grouped_mm(inner, down, offs=offs, bias=biases[2], out_dtype=dtype)

    def extra_repr(self) -> str:
        options = "" if self.activation == "swiglu" else f", activation={self.activation!r}"
        options += ", bias=True" * self.has_bias
        return f"{self.num_experts}, {self.hidden_size}, {self.intermediate_size}, {super().extra_repr()}{options}"


class _Gather(torch.autograd.Function):
    """x[sources], where `places` says for each row of x where it goes. So its gradient needs no scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (places,) = ctx.saved_tensors
        copies = gradient.index_select(0, places.flatten())
        return copies if places.shape[1] == 1 else copies.unflatten(0, places.shape).sum(1), None, None
