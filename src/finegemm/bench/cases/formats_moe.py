"""gpt-oss's Mixture-of-Experts layer, with weights in MXFP4 and without its biases."""

import functools

import torch
from torch import Tensor

import finegemm as fg
from finegemm import reference
from finegemm.base.quantized import mapped
from finegemm.bench import peers
from finegemm.bench.cases.moe import routing
from finegemm.bench.contenders import Contender, in_each_mode, on_demand
from finegemm.bench.peers import humming
from finegemm.bench.results import OURS
from finegemm.bench.sample import Sample
from finegemm.bench.suites import Case
from finegemm.bench.workloads import bytes_of, copies_for, normal

ACTIVATION, LIMIT = "swiglu_oai", 7.0
MOST_ROUTINGS = 8


def _gains(ids: Tensor) -> Tensor:
    """Each expert is the first, times two to this power, so that a token which goes astray shows."""
    return ids % 3


@functools.lru_cache(1)  # a suite has all counts of tokens in a row
def _layer(experts: int, hidden: int, inner: int, device: torch.device) -> tuple[fg.Quantized, fg.Quantized]:
    def repeated(n: int, k: int, seed: int) -> fg.Quantized:
        expert = reference.quantize(normal((n, k), device, seed).div_(k**0.5), format="mxfp4")
        return mapped(expert, lambda part, _: part.view(torch.uint8).repeat(experts, 1, 1).view(part.dtype))

    gate_up, down = repeated(2 * inner, hidden, 1), repeated(hidden, inner, 2)
    down.scales.view(torch.uint8).add_(_gains(torch.arange(experts, device=device)).byte()[:, None, None])
    return gate_up, down


class Workload:
    """A BF16 x, which the layer quantises if the kind ends in "fp8". The shape is as for "moe".

    A layer is too large to copy for each call. Instead the calls take turns among `routings` that share no expert.
    Where there is only one, it reads over half of the layer, which leaves nothing of its start in a cache.
    """

    def __init__(self, case: Case, device: torch.device, seconds: float) -> None:
        tokens, top_k, experts, hidden, inner = case.shape
        self.x, self.fp8 = normal((tokens, hidden), device, 0), case.kind.endswith("fp8")
        self.layer, self.out = _layer(experts, hidden, inner, device), torch.empty_like(self.x)
        ids, self.weights = routing(tokens, top_k, experts, device)
        used, ids = ids.unique(return_inverse=True)
        used_bytes = sum(map(bytes_of, self.layer)) * len(used) // experts
        self.flops, self.bytes = 6 * tokens * top_k * hidden * inner, used_bytes + 2 * self.x.nbytes
        self.copies = copies_for(case.kind, self.flops, self.bytes, used_bytes, seconds, device)
        self.routings = [ids + i * len(used) for i in range(min(experts // len(used), MOST_ROUTINGS))]

    def sample(self, weights: Tensor) -> Sample:
        """Of the layer that has only the first expert."""
        gate_up, down = (w[:1] for w in self.layer)
        experts = gate_up[:, : down.shape[2]], gate_up[:, down.shape[2] :], down

        def expected(rows: slice) -> reference.Expected:
            x = reference.quantize(self.x[rows], power_of_two=True) if self.fp8 else self.x[rows]
            return reference.moe(x, *experts, 0 * self.routings[0][rows], weights[rows], LIMIT, ACTIVATION)

        return Sample(len(self.x), expected)


def contenders(work: Workload) -> list[Contender]:
    def ours(i: int) -> Tensor:
        arguments = work.x, *work.layer, work.routings[i % len(work.routings)], work.weights
        return fg.moe(*arguments, out=work.out, activation=ACTIVATION, swiglu_limit=LIMIT, fp8=work.fp8)

    device, sample = work.x.device, work.sample(work.weights * 2.0 ** _gains(work.routings[0]))
    entrants = in_each_mode(OURS, ours, lambda call: sample.worst_error(call, work.out), device)
    if peers.installed("humming", device):
        set_up = functools.partial(humming.moe, work.x, *work.layer, work.routings, work.weights, LIMIT, work.fp8)
        entrants.append(on_demand("Humming", set_up, work.sample(work.weights), humming.MOE_ERROR))
    return entrants
