"""`Experts`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from finegemm import reference
from finegemm.base.formats import fp8
from finegemm.base.groups import sorted_by_group
from finegemm.base.operand import outlines
from finegemm.base.quantized import Quantized, unchecked
from finegemm.base.tracing import check_memory
from finegemm.nn.layer import FORMATS, SCALE_SUFFIX, Layer, Weight
from finegemm.ops import training
from finegemm.ops.checks import check_shape, check_sizes, check_traceable
from finegemm.ops.grouped_checks import check_moe, check_swiglu_limit
from finegemm.ops.grouped_mm import grouped_mm
from finegemm.ops.moe import moe

PROJECTIONS = "gate_proj", "up_proj", "down_proj"
FUSED = "gate_up_proj", "down_proj"  # transformers' parameters, [experts, 2 * intermediate, hidden] and the like


def single_matrices(name: str, shape: torch.Size) -> Iterator[tuple[str, tuple[int, slice]]]:
    """The published keys of the matrices in a tensor of FUSED, each with its index."""
    half = shape[1] // 2
    rows = {"gate_proj": slice(half), "up_proj": slice(half, None)} if name == FUSED[0] else {name: slice(None)}
    return ((f"{i}.{key}.weight", (i, part)) for i in range(shape[0]) for key, part in rows.items())


def fused_weights(module: torch.nn.Module) -> dict[str, Weight]:
    """As Layer.weights, for any module with the parameters FUSED."""
    tensors = {name: getattr(module, name) for name in FUSED}
    return {key: Weight(x[index]) for name, x in tensors.items() for key, index in single_matrices(name, x.shape)}


class Experts(Layer):
    """The experts of a Mixture-of-Experts layer, each down(silu(gate(x)) * up(x)), with their products in FP8.

    Args:
        num_experts, hidden_size, intermediate_size: the sizes.
        device, dtype: as for torch.nn.Linear.
        trainable: keep the float masters `gate_up_proj` and `down_proj`, and give them gradients. Otherwise the layer
            holds only FP8 weights and their scales.
        swiglu_limit: as for `finegemm.moe`.
    """

    gate_up_proj: Tensor
    down_proj: Tensor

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
    ) -> None:
        super().__init__()
        check_swiglu_limit(swiglu_limit)
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.trainable, self.swiglu_limit = trainable, swiglu_limit
        inward, outward = (num_experts, intermediate_size, hidden_size), (num_experts, hidden_size, intermediate_size)
        if trainable:
            for name, shape in zip(FUSED, ((num_experts, 2 * intermediate_size, hidden_size), outward), strict=True):
                self.register_parameter(name, torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        else:
            for name, shape in zip(PROJECTIONS, (inward, inward, outward), strict=True):
                self._add_fp8(name, shape, device)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each matrix as torch.nn.Linear's."""
        if self.trainable:
            for weight in self.parameters():
                torch.nn.init.uniform_(weight, -(bound := max(weight.shape[2], 1) ** -0.5), bound)
        elif not self.down_proj.is_meta:
            for target in self.weights().values():
                bound = max(target.data.shape[1], 1) ** -0.5
                target.fill(
                    Weight(torch.empty_like(target.data, dtype=torch.float32).uniform_(-bound, bound)),
                    self.power_of_two,
                )

    def weights(self) -> dict[str, Weight]:
        if self.trainable:
            return fused_weights(self)
        stacks = {name: self._quantized(name) for name in PROJECTIONS}
        return {
            f"{i}.{name}.weight": Weight(x.data[i], x.scales[i])
            for i in range(self.num_experts)
            for name, x in stacks.items()
        }

    def _quantized(self, name: str) -> Quantized:
        own: Any = self._buffers  # as attributes they take a microsecond each
        return unchecked(own[name], own[name + SCALE_SUFFIX], FORMATS[self.power_of_two])

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if type(self.down_proj) not in (Tensor, torch.nn.Parameter):  # FSDP's shards cannot be cut by expert
            return super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, (data, scales) in self.weights().items():
            destination[prefix + name] = data if keep_vars else data.detach()
            if scales is not None:
                destination[prefix + name + SCALE_SUFFIX] = scales

    def _in_published_form(self, state: dict[str, Tensor], prefix: str) -> None:
        for name in FUSED:
            if prefix + name in state and state[prefix + name].ndim == 3:
                fused = state.pop(prefix + name)
                state.update({prefix + key: fused[index] for key, index in single_matrices(name, fused.shape)})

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
            return moe(x, (gate, up), down, expert_ids, expert_weights, out_dtype=dtype, swiglu_limit=self.swiglu_limit)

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
        gate, up, down = (self._quantized(name).mT for name in PROJECTIONS)
        gates, ups = (grouped_mm(x, w, offs=offs).float() for w in (gate, up))
        return grouped_mm(reference.swiglu(gates, ups, self.swiglu_limit), down, offs=offs, out_dtype=dtype)

    def extra_repr(self) -> str:
        return f"{self.num_experts}, {self.hidden_size}, {self.intermediate_size}, trainable={self.trainable}"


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
