"""Checks and times cases."""

import contextlib
import datetime
import importlib.metadata
import multiprocessing
import platform
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import finegemm as fg
from finegemm.base import options
from finegemm.bench import contenders, timing
from finegemm.bench.cases import (
    grouped_mm,
    high_precision,
    host,
    linalg,
    matmul,
    model,
    moe,
    quantize,
    specials,
    training,
)
from finegemm.bench.ceilings import ceilings
from finegemm.bench.contenders import Contender
from finegemm.bench.results import DROP_IN, OURS, Result, Run
from finegemm.bench.suites import FACTORIZATION_KINDS, GROUPED_KINDS, HIGH_PRECISION_KINDS, PRODUCT_KINDS, Case
from finegemm.bench.workloads import GRAPH_SECONDS, MOST_COPIES, ProductWorkload

HOST_CALLS = 300  # fewer than the launch queue holds, so the host never waits


def device_name(device: torch.device) -> str:
    return (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"
    )


def _fault(contender: Contender) -> str | None:
    try:
        error = contender.error()
    except (RuntimeError, ValueError, NotImplementedError) as refusal:
        if contender.name in (OURS, DROP_IN):
            raise
        return f"refused: {str(refusal).strip().splitlines()[0][:100]}"
    return None if error <= 1 else f"wrong: an element is off by {error:.3g} times what is allowed"


def _deepgemm_call(work: Any, peer: Any) -> timing.Call:
    if isinstance(work, grouped_mm.Workload):
        return grouped_mm.deepgemm(work, peer)[0]
    return (specials if isinstance(work, specials.Workload) else matmul).deepgemm(work, peer)


def _through_the_interface(work: Any, entrants: list[Contender], device: torch.device) -> list[Contender]:
    """For host time: bare calls, all on the same tensors."""
    errors = {entrant.name: entrant.error for entrant in entrants}

    def contender(name: str, peer: Any) -> Contender:
        call = _deepgemm_call(work, peer)
        return Contender(OURS if name == DROP_IN else name, "plain", lambda i: call(0), errors.get(name, errors[OURS]))

    return [contender(name, peer) for name, peer in contenders.interfaces(device).items()]


def _workload(case: Case, device: torch.device, seconds: float) -> tuple[Any, Callable[[Any], list[Contender]]]:
    """And what makes its contenders."""
    if case.kind.startswith("host "):
        work, make_entrants = _workload(case._replace(kind=case.kind.removeprefix("host ")), device, 0)
        return work, lambda work: _through_the_interface(work, make_entrants(work), device)
    if case.kind in specials.KINDS:
        return specials.Workload(case, device, seconds), specials.contenders
    if case.kind in HIGH_PRECISION_KINDS:
        return high_precision.Workload(case, device), high_precision.contenders
    if case.kind in FACTORIZATION_KINDS:
        return linalg.Workload(case, device), linalg.contenders
    if case.kind.startswith("train"):
        return training.Workload(case, device), training.contenders
    if case.kind == "qwen3-8b":
        return model.Workload(case, device), model.contenders
    if case.kind.startswith("quantize"):
        return quantize.Workload(case, device, seconds), quantize.contenders
    if case.kind in GROUPED_KINDS:
        return grouped_mm.Workload(case, device, seconds), grouped_mm.contenders
    if case.kind == "moe":
        return moe.Workload(case, device, seconds), moe.contenders
    entrants = host.contenders if case.kind == "host" else matmul.contenders
    return ProductWorkload(case, device, seconds), entrants


def _compile_deepgemm(case: Case, device: torch.device) -> None:
    with torch.cuda.device(device), contextlib.suppress(RuntimeError):  # the benchmark meets a refusal again
        work, _ = _workload(case, device, seconds=0)
        if case.kind == "moe":
            moe.Pipeline(work).whole(0)
        else:
            _deepgemm_call(work, contenders.interfaces(device)["DeepGEMM"])(0)
    torch.cuda.empty_cache()


def warm_up_deepgemm(cases: Sequence[Case], device: torch.device, jobs: int) -> None:
    """DeepGEMM takes seconds to compile each shape, so several processes fill its cache side by side."""
    kinds = *PRODUCT_KINDS, *GROUPED_KINDS, *specials.KINDS, "moe"
    products = [case for case in reversed(cases) if case.kind.removeprefix("host ") in kinds]
    if contenders.has_deepgemm(device) and min(jobs, len(products)) > 1:
        with ProcessPoolExecutor(min(jobs, len(products)), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(_compile_deepgemm, products, [device] * len(products)))


def measure(case: Case, device: torch.device) -> Result:
    if case.kind == "opencl":
        from finegemm.bench.cases import opencl  # its library is optional

        return opencl.measure(case)
    work, make_entrants = _workload(case, device, GRAPH_SECONDS)
    entrants = make_entrants(work)
    entrants += contenders.automatic(entrants, device)
    with fg.monitor() as report:
        entrants[0].call(0)
    left_out = {entrant.name: fault for entrant in entrants if (fault := _fault(entrant))}
    calls = {(entrant.name, entrant.mode): entrant.call for entrant in entrants if entrant.name not in left_out}
    floor = ceilings(device, work.bytes * work.copies).floor(case.kind, work.flops, work.bytes)
    if case.kind in HIGH_PRECISION_KINDS + FACTORIZATION_KINDS:  # in a CUDA graph all of these are torch's own
        seconds = {key: timing.sustained_seconds(call, device) for key, call in calls.items()}
    elif case.kind.startswith("host"):
        seconds = timing.host_seconds(calls, HOST_CALLS, device)
    elif device.type == "cuda":
        seconds = timing.device_seconds(calls, work.copies)
    else:  # one short call would time how fast the threads wake
        seconds = timing.host_seconds(calls, max(work.copies, min(round(GRAPH_SECONDS / floor), MOST_COPIES)), device)
    us: dict[str, dict[str, float]] = {}
    for (name, mode), time in seconds.items():
        us.setdefault(name, {})[mode] = round(time * 1e6, 3)
    kernel, floor_us = max(report.rows, key=lambda row: row.flops).kernel, round(floor * 1e6, 3)
    return Result(case.suite, case.kind, list(case.shape), kernel, work.flops, work.bytes, floor_us, us, left_out)


def opencl_name() -> str:
    from finegemm.bench.cases import opencl

    return opencl.device_name()


def run(cases: Iterable[Case], device: torch.device) -> Run:
    versions = {"finegemm": fg.__version__, "torch": torch.__version__}
    if (backend := options.current().backend) != "auto":
        versions["back end"] = backend
    for package in ("sgl-deep-gemm", "deep-gemm"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        results = [measure(case, device) for case in cases]
    names = dict.fromkeys(opencl_name() if result.kind == "opencl" else device_name(device) for result in results)
    return Run(" and ".join(names), datetime.date.today().isoformat(), versions, results)
