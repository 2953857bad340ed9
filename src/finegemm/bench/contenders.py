"""What finegemm and its peers share: how they are called in each mode, and how their results are checked."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import finegemm as fg
from finegemm import backends
from finegemm.base import options
from finegemm.base.integers import round_up
from finegemm.bench.results import DROP_IN, MODES, OURS
from finegemm.bench.sample import Sample
from finegemm.bench.timing import Call, capture
from finegemm.compat import deep_gemm as drop_in

Check = Callable[[Call], float]  # makes the call, and gives its worst error as a share of what is allowed


class Contender(NamedTuple):
    name: str
    mode: str
    call: Call
    check: Check


def fault(name: str, error: Callable[[], float]) -> str | None:
    """Why a contender is left out, if it is. Only a peer may refuse a case."""
    try:
        share = error()
    except Exception as refusal:
        if name in (OURS, DROP_IN):
            raise
        return f"refused: {(str(refusal).strip() or type(refusal).__name__).splitlines()[0][:100]}"
    return None if share <= 1 else f"wrong: its error is {share:.3g} times what is allowed"


def check_of_buffer(out: Tensor, worst_error: Callable[[], float], accumulates: bool = False) -> Check:
    """For a call that writes `out`, which is first filled with NaN, or with ones that it adds to."""

    def check(call: Call) -> float:
        out.fill_(1.0 if accumulates else torch.nan)
        call(0)
        return worst_error()

    return check


def on_demand(name: str, set_up: Callable[[], Call], sample: Sample, allowed_error: float) -> Contender:
    """A peer that returns its result. Its check sets it up and tries it in a graph, so any failure is a refusal."""
    prepared = functools.cache(set_up)

    def check(call: Call) -> float:
        if (result := call(0)).is_cuda:
            capture(call, 1)
        return sample.relative_error(result) / allowed_error

    return Contender(name, "plain", lambda i: prepared()(i), check)


def pitched(scales: Tensor, column_major: bool) -> Tensor:
    """A copy whose rows, or columns, start at multiples of 16 bytes."""
    lines = scales.mT if column_major else scales
    copy = lines.new_zeros(*lines.shape[:-1], round_up(lines.shape[-1], 4))[..., : lines.shape[-1]].copy_(lines)
    return copy.mT if column_major else copy


def backend_on(device: torch.device) -> str:
    return backends.choose(options.current().backend, device).name


def automatic(entrants: list[Contender], device: torch.device) -> list[Contender]:
    """When a back end is named, the one that would have run is a peer."""
    name = backends.choose("auto", device).name
    unset = fg.settings(backend="auto")
    ours = [entrant for entrant in entrants if entrant.name == OURS and name != backend_on(device)]
    return [Contender(f"{OURS} {name}", mode, unset(call), unset(check)) for _, mode, call, check in ours]


def interfaces(device: torch.device) -> dict[str, Any]:
    """The modules with DeepGEMM's interface."""
    return {DROP_IN: drop_in} | ({"DeepGEMM": importlib.import_module("deep_gemm")} if has_deepgemm(device) else {})


def in_mode(call: Call, mode: str, peer: Any = drop_in) -> Call:
    def ours(i: int) -> object:
        with fg.settings(overlap=mode == "overlapped"):
            return call(i)

    def switching(i: int) -> object:
        if i == 0:  # DeepGEMM's PDL switch holds for the process, so each graph's first call sets it
            peer.set_pdl(mode == "overlapped")
        return call(i)

    return ours if peer is drop_in else switching


def has_deepgemm(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("deep_gemm") is not None


def modes(device: torch.device) -> tuple[str, ...]:
    """The second is with programmatic dependent launch (PDL)."""
    return MODES if device.type == "cuda" else MODES[:1]


def in_each_mode(name: str, call: Call, check: Check, device: torch.device, peer: Any = drop_in) -> list[Contender]:
    return [Contender(name, mode, in_mode(call, mode, peer), check) for mode in modes(device)]


def through_interfaces(bind: Callable[[Any], tuple[Call, Check]], device: torch.device) -> list[Contender]:
    """The drop-in and DeepGEMM. `bind` takes either's module."""
    return [x for name, peer in interfaces(device).items() for x in in_each_mode(name, *bind(peer), device, peer)]
