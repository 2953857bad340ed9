"""What `moe` approximates, and how closely."""

import torch
from torch import Tensor

from finegemm.base.quantized import Quantized
from finegemm.reference.matmul import FP8_TOLERANCE, HALF_TOLERANCE, Expected, exact_values

# Rounding the activation is noise of at most half a unit in each term of the sum through `down`. This many times
# that, of the terms' typical magnitude, is over five standard deviations.
NOISE_MARGIN = 3


def swiglu(gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return torch.nn.functional.silu(gate) * up


def swiglu_gradient(gate: Tensor, up: Tensor, limit: float | None, gradient: Tensor) -> Tensor:
    """Those of the gate and of the up values, side by side."""
    most = torch.inf if limit is None else limit
    capped_gate, capped_up = gate.clamp(max=most), up.clamp(-most, most)
    s = capped_gate.sigmoid()
    for_gate, for_up = gradient * s * capped_up * (1 + capped_gate * (1 - s)), gradient * s * capped_gate
    return torch.cat((torch.where(gate > most, 0, for_gate), torch.where(up.abs() > most, 0, for_up)), -1)


def moe(
    x: Tensor | Quantized,
    gate: Tensor | Quantized,
    up: Tensor | Quantized,
    down: Tensor | Quantized,
    expert_ids: Tensor,
    expert_weights: Tensor,
    swiglu_limit: float | None = None,
) -> Expected:
    """In FP64, with nothing rounded on the way."""
    if isinstance(down, Quantized):
        tolerance, activation_error, result_error = FP8_TOLERANCE, 2.0**-4, 2.0**-8
    else:
        tolerance, activation_error, result_error = HALF_TOLERANCE, *[torch.finfo(down.dtype).eps / 2] * 2
    inputs = exact_values(x)
    exact, variance, rounding = (torch.zeros_like(inputs) for _ in range(3))
    for expert in range(down.shape[0]):
        tokens = (expert_ids == expert).any(1).nonzero()[:, 0]
        if len(tokens) == 0:
            continue
        # A token's slots with one expert have the very same noise, so they count as one.
        slots = expert_weights[tokens].double().where(expert_ids[tokens] == expert, 0)
        rows, weights = inputs[tokens], slots.sum(1, keepdim=True)
        gate_t, up_t, down_t = (exact_values(w[expert]).mT for w in (gate, up, down))
        gates, ups = rows @ gate_t, rows @ up_t
        activation = swiglu(gates, ups, swiglu_limit)
        gate_error, up_error = (tolerance * (rows.square() @ w.square()).sqrt() for w in (gate_t, up_t))
        # silu's slope is at most 1.1, and its size at most its argument's.
        error = (NOISE_MARGIN * activation_error + tolerance) * activation.abs()
        error += 1.1 * gate_error * ups.abs() + gates.abs() * up_error
        result = activation @ down_t
        exact.index_add_(0, tokens, weights * result)
        variance.index_add_(0, tokens, weights.square() * (error.square() @ down_t.square()))
        rounding.index_add_(0, tokens, result_error * slots.abs().sum(1, keepdim=True) * result.abs())
    return Expected(exact, variance.sqrt() + rounding)
