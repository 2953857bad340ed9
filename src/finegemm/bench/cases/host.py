"""The time that a call takes on the host, at sizes at which a GPU keeps up."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import finegemm as fg
from finegemm import reference
from finegemm.base import options
from finegemm.base.integers import round_up
from finegemm.bench import timing
from finegemm.bench.cases import matmul, moe
from finegemm.bench.contenders import Check, Contender, in_mode, interfaces, modes, pitched
from finegemm.bench.results import DROP_IN, OURS
from finegemm.bench.suites import Case
from finegemm.bench.timing import Call, Key
from finegemm.bench.workloads import normal

CALLS = 300  # in a row: fewer than the launch queue holds, so the host never waits
NEW_M_CALLS = {"cuda": 64, "cpu": 1}  # in a row: few, which keeps M small
M_STEP = 64  # from this M on, the tile planner chooses a kernel once for so many values
PEER_SIDE = 4096  # of the torch.nn.Linear beside the experts
_unused_ms = (m for m in itertools.count(M_STEP) if m % M_STEP)


def _returning(expected: reference.Expected) -> Check:
    return torch.no_grad()(lambda call: expected.worst_error(call(0)))


def bare(name: str, peer: Any, device: torch.device, call: Call, check: Check) -> Contender:
    """A call through DeepGEMM's interface with nothing around it. Its check leaves DeepGEMM's PDL on, as ours is."""
    name, mode = OURS if name == DROP_IN else name, modes(device)[-1]
    return Contender(name, "plain", lambda i: call(0), lambda call: check(in_mode(call, mode, peer)))


def _matmul(case: Case, device: torch.device) -> tuple[Any, list[Contender]]:
    """M, N and K. The calls are as a user writes them: no settings, and a new result each time."""
    work = matmul.Workload(case, device, 0)
    xq, wq = work.x, work.weights[0]
    x, w = xq.dequantize(torch.bfloat16), wq.dequantize(torch.bfloat16)
    peer = Contender("torch.mm", "plain", lambda i: torch.mm(x, w.mT), _returning(reference.matmul(x, w.mT)))
    return work, [Contender(OURS, "plain", lambda i: fg.matmul(xq, wq.mT), _returning(work.expected)), peer]


def _torch_linear(tokens: int, n: int, k: int, device: torch.device) -> Contender:
    layer, x = torch.nn.Linear(k, n, False, device, torch.bfloat16), normal((tokens, k), device, 0)
    return Contender("torch.nn.Linear", "plain", lambda i: layer(x), _returning(reference.matmul(x, layer.weight.mT)))


def _linear(case: Case, device: torch.device) -> tuple[Any, list[Contender]]:
    """Tokens, N and K."""
    (tokens, n, k), work = case.shape, matmul.Workload(case, device, 0)
    layer, x, w = fg.nn.Linear(k, n, False, device, trainable=False), work.float_x, work.weights[0]
    layer.load_state_dict({"weight": w.data, "weight_scale_inv": w.scales})
    ours = Contender(OURS, "plain", lambda i: layer(x), _returning(work.expected))
    return work, [ours, _torch_linear(tokens, n, k, device)]


def _experts(case: Case, device: torch.device) -> tuple[Any, list[Contender]]:
    """The shape is as for "moe"."""
    (tokens, _, experts, hidden, inner), work = case.shape, moe.Workload(case, device, 0)
    layer, (gate_up, down) = fg.nn.Experts(experts, hidden, inner, device, trainable=False), work.layers[0]
    layer.load_state_dict({"gate_up_proj": gate_up.dequantize(), "down_proj": down.dequantize()})
    ours = Contender(OURS, "plain", lambda i: layer(work.x, work.ids, work.weights), _returning(work.expected))
    return work, [ours, _torch_linear(tokens, PEER_SIDE, PEER_SIDE, device)]


def _new_m(case: Case, device: torch.device) -> tuple[Any, list[Contender]]:
    """N and K. Each call has an M that its library has not met. The check compiles the kernels, on other M."""
    count = 2 + (1 + timing.REPLAYS) * NEW_M_CALLS[device.type]  # one to name the kernel, and one for the check
    count *= 1 if options.current().backend == "auto" else 2  # the automatic back end draws from our queue too
    new_ms = list(itertools.islice(_unused_ms, count))
    warm_ms = sorted({round_up(m, M_STEP) for m in new_ms})
    work = matmul.Workload(case._replace(shape=(warm_ms[-1], *case.shape)), device, 0)
    x, w, (exact, slack) = work.x, work.weights[0], work.expected
    new, warm = ([((x.data[:m], pitched(x.scales[:m], True)), work.out[:m]) for m in ms] for ms in (new_ms, warm_ms))

    def contender(name: str, peer: Any) -> Contender:
        queue, b = iter(new), (w.data, w.scales)

        def multiply(a: Any, d: Tensor) -> Tensor:
            peer.fp8_gemm_nt(a, b, d)
            return d

        def error(call: Call, i: int) -> float:
            work.out.fill_(torch.nan)
            return reference.Expected(exact[: len(d := call(i))], slack[: len(d)]).worst_error(d)

        def check(call: Call) -> float:
            return max(error(call, 0), *(error(lambda i: multiply(*warm[i]), i) for i in range(len(warm))))

        return bare(name, peer, device, lambda i: multiply(*next(queue)), check)

    return work, [contender(*entry) for entry in interfaces(device).items()]


# Each gives a workload and its contenders.
KINDS = {"host": _matmul, "host linear": _linear, "host experts": _experts, "host new M": _new_m}


def seconds(kind: str, calls: Mapping[Key, Call], device: torch.device) -> dict[Key, float]:
    with torch.set_grad_enabled(KINDS.get(kind) not in (_linear, _experts)):
        return timing.host_seconds(calls, NEW_M_CALLS[device.type] if KINDS.get(kind) is _new_m else CALLS, device)
