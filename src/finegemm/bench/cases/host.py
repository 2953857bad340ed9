"""The time that a call takes on the host, at sizes at which a GPU keeps up."""

from typing import Any

import torch

import finegemm as fg
from finegemm import reference
from finegemm.bench.contenders import Check, Contender, in_mode, modes
from finegemm.bench.results import DROP_IN, OURS
from finegemm.bench.timing import Call
from finegemm.bench.workloads import ProductWorkload as Workload

CALLS = 300  # in a row: fewer than the launch queue holds, so the host never waits


def _returning(expected: reference.Expected) -> Check:
    return lambda call: expected.worst_error(call(0))


def bare(name: str, peer: Any, device: torch.device, call: Call, check: Check) -> Contender:
    """A call through DeepGEMM's interface with nothing around it. Its check leaves DeepGEMM's PDL on, as ours is."""
    name, mode = OURS if name == DROP_IN else name, modes(device)[-1]
    return Contender(name, "plain", lambda i: call(0), lambda call: check(in_mode(call, mode, peer)))


def contenders(work: Workload) -> list[Contender]:
    """Calls as a user writes them: no settings, and a new result each time."""
    xq, wq = work.x, work.weights[0]
    x, w = xq.dequantize(torch.bfloat16), wq.dequantize(torch.bfloat16)
    peer = Contender("torch.mm", "plain", lambda i: torch.mm(x, w.mT), _returning(reference.matmul(x, w.mT)))
    return [Contender(OURS, "plain", lambda i: fg.matmul(xq, wq.mT), _returning(work.expected)), peer]
