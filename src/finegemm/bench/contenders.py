"""finegemm and its peers, each called the way that it likes best."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import finegemm as fg
from finegemm import backends, reference
from finegemm.base import options
from finegemm.base.integers import round_up
from finegemm.bench.results import DROP_IN, MODES, OURS
from finegemm.bench.timing import Call
from finegemm.bench.workloads import ProductWorkload, QuantizeWorkload
from finegemm.compat import deep_gemm as drop_in


class Contender(NamedTuple):
    name: str
    mode: str
    call: Call
    error: Callable[[], float]  # makes one call, and gives its worst error as a share of what is allowed


def pitched(scales: Tensor, column_major: bool) -> Tensor:
    """A copy whose rows, or columns, start at multiples of 16 bytes."""
    lines = scales.mT if column_major else scales
    copy = lines.new_zeros(*lines.shape[:-1], round_up(lines.shape[-1], 4))[..., : lines.shape[-1]].copy_(lines)
    return copy.mT if column_major else copy


def backend_on(device: torch.device) -> str:
    return backends.choose(options.current().backend, device).NAME


def _faces_linear(work: ProductWorkload) -> bool:
    """On a CPU, torch has no FP8 product to compare with."""
    return work.kind == "fp8" and work.out.is_cpu


def automatic(entrants: list[Contender], device: torch.device) -> list[Contender]:
    """When a back end is named, the one that would have run is a peer."""
    name = backends.choose("auto", device).NAME
    unset = fg.settings(backend="auto")
    ours = [entrant for entrant in entrants if entrant.name == OURS and name != backend_on(device)]
    return [Contender(f"{OURS} {name}", mode, unset(call), unset(error)) for _, mode, call, error in ours]


def _ours(work: ProductWorkload, overlap: bool) -> Call:
    x = work.float_x if _faces_linear(work) else work.x  # then it pays for quantising, as a layer does
    return lambda i: fg.matmul(
        x, work.weights[i % work.copies].mT, out=work.out, accumulate=work.accumulates, overlap=overlap
    )


def interfaces(device: torch.device) -> dict[str, Any]:
    """The modules with DeepGEMM's interface."""
    return {DROP_IN: drop_in} | ({"DeepGEMM": importlib.import_module("deep_gemm")} if has_deepgemm(device) else {})


def in_mode(call: Call, mode: str, peer: Any = drop_in) -> Call:
    def ours(i: int) -> object:
        with fg.settings(overlap=mode == "overlapped"):
            return call(i)

    def switching(i: int) -> object:
        if i == 0:  # DeepGEMM's kind of launch holds for the process, so each graph's first call sets it
            peer.set_pdl(mode == "overlapped")
        return call(i)

    return ours if peer is drop_in else switching


def deepgemm(work: ProductWorkload, peer: Any) -> Call:
    out = work.out
    function, x, weights = peer.bf16_gemm_nt, work.x, work.weights
    keywords: dict[str, Any] = {"compiled_dims": "nk"}
    if work.kind != "bf16":
        function, x = peer.fp8_gemm_nt, (x.data, pitched(x.scales, column_major=True))
        weights = [(w.data, pitched(w.scales, column_major=True) if work.accumulates else w.scales) for w in weights]
    if work.accumulates:
        keywords = {"c": out, "recipe": (1, 1, 128), "compiled_dims": "mn"}
    return lambda i: function(x, weights[i % work.copies], out, **keywords)


def _block_scaled(work: ProductWorkload) -> Call:
    x_scales = pitched(work.x.scales, column_major=True)
    weights = [(w.data.mT, x_scales, pitched(w.scales, column_major=False).mT) for w in work.weights]
    return lambda i: torch._scaled_mm(work.x.data, *weights[i % work.copies], out_dtype=work.out.dtype, out=work.out)


def _unscaled(work: ProductWorkload) -> Contender:
    """One scale for each tensor, and no promotion to FP32. It does less than the others: a mark to aim at."""
    one = torch.ones((), device=work.out.device)

    def call(i: int) -> None:
        w = work.weights[i % work.copies].data
        torch._scaled_mm(work.x.data, w.mT, one, one, out_dtype=work.out.dtype, use_fast_accum=True, out=work.out)

    def error() -> float:
        exact, slack = reference.matmul(work.x.data, work.weights[0].data.mT)
        return _error(work, call, reference.Expected(exact, slack * 2**9))  # its whole sum keeps only 13 bits

    return Contender("cuBLASLt unscaled", "plain", call, error)


def _linear(work: ProductWorkload, name: str, dtype: torch.dtype) -> Contender:
    """On as many copies of the weights, and into a result that exists."""
    x, w, out = work.float_x.to(dtype), work.weights[0].dequantize(dtype), torch.empty_like(work.out, dtype=dtype)
    weights = [w, *(w.clone() for _ in range(work.copies - 1))]

    def call(i: int) -> Tensor:
        return torch.nn.functional.linear(x, weights[i % work.copies], out=out)  # type: ignore[call-arg]

    return Contender(f"linear {name}", "plain", call, lambda: reference.matmul(x, w.mT).worst_error(call(0)))


def _error(work: ProductWorkload, call: Call, expected: reference.Expected) -> float:
    work.out.fill_(1.0 if work.accumulates else torch.nan)
    call(0)
    return expected.worst_error(work.out)


def has_deepgemm(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("deep_gemm") is not None


def modes(device: torch.device) -> tuple[str, ...]:
    return MODES if device.type == "cuda" else MODES[:1]


def for_product(work: ProductWorkload) -> list[Contender]:
    device = work.out.device
    calls = {(OURS, mode): _ours(work, mode == "overlapped") for mode in modes(device)}
    for name, peer in interfaces(device).items():
        calls |= {(name, mode): in_mode(deepgemm(work, peer), mode, peer) for mode in modes(device)}
    if work.kind == "bf16":
        name = "cuBLAS" if device.type == "cuda" else "torch.mm"
        calls[name, "plain"] = lambda i: torch.mm(work.x, work.weights[i % work.copies].mT, out=work.out)
    has_cublaslt = work.kind == "fp8" and device.type == "cuda"
    if has_cublaslt and len(work.out) % 4 == 0:
        calls["cuBLASLt block", "plain"] = _block_scaled(work)

    expected = reference.matmul(work.x, work.weights[0].mT, *[work.out.new_ones(())] * work.accumulates)

    def contender(name: str, mode: str, call: Call) -> Contender:
        return Contender(name, mode, call, lambda: _error(work, call, expected))

    entrants = [contender(*key, call) for key, call in calls.items()]
    if _faces_linear(work):
        entrants += _linear(work, "BF16", torch.bfloat16), _linear(work, "FP32", torch.float32)
    elif work.kind == "fp8" and backend_on(device) != "hopper":  # many such GPUs have no FP8 peer
        entrants.append(_linear(work, "BF16", torch.bfloat16))
    return entrants + ([_unscaled(work)] if has_cublaslt else [])


def for_host_time(work: ProductWorkload) -> list[Contender]:
    """Calls as a user writes them: no settings, and a new result each time."""
    xq, wq = work.x, work.weights[0]
    x, w = xq.dequantize(torch.bfloat16), wq.dequantize(torch.bfloat16)
    return [
        Contender(
            OURS,
            "plain",
            lambda i: fg.matmul(xq, wq.mT),
            lambda: reference.matmul(xq, wq.mT).worst_error(fg.matmul(xq, wq.mT)),
        ),
        Contender(
            "torch.mm",
            "plain",
            lambda i: torch.mm(x, w.mT),
            lambda: reference.matmul(x, w.mT).worst_error(torch.mm(x, w.mT)),
        ),
    ]


def for_quantize(work: QuantizeWorkload) -> list[Contender]:
    """The peer is a copy that moves as many bytes, in whole pages as suits it best."""
    expected = reference.quantize(work.inputs[0], work.block)
    sources = [x.view(-1).view(torch.uint8)[: round_up(work.bytes // 2, 4096)] for x in work.inputs]
    target = torch.empty_like(sources[0])

    def copy(i: int) -> Tensor:
        return target.copy_(sources[i % work.copies])

    def ours(mode: str) -> Contender:
        def call(i: int) -> None:
            fg.quantize(work.inputs[i % work.copies], work.block, out=work.out, overlap=mode == "overlapped")

        def error() -> float:
            data, scales = work.out.data.view(torch.uint8).fill_(255), work.out.scales.zero_()
            call(0)
            return (
                0.0
                if torch.equal(data, expected.data.view(torch.uint8)) and torch.equal(scales, expected.scales)
                else torch.inf
            )

        return Contender(OURS, mode, call, error)

    peer = Contender("copy", "plain", copy, lambda: 0.0 if torch.equal(copy(0), sources[0]) else torch.inf)
    return [*map(ours, modes(target.device)), peer]
