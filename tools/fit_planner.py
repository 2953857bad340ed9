"""Fits the rates of the Hopper cost model to overlapped launches. Run it after any change to the kernels' speed.

    python tools/fit_planner.py measure times.pickle   # on the GPU, about 90 s
    python tools/fit_planner.py fit times.pickle       # anywhere; needs scipy

`measure` also checks every config's result. `fit` prints the rates for backends/hopper/gemm/planning/cost.py. Add
`widening` to both commands for those of widening_cost.py.
"""

import math
import pickle
import random
import sys
import time
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finegemm import reference
from finegemm.backends.hopper.common import device
from finegemm.backends.hopper.common.device import Device
from finegemm.backends.hopper.gemm import dense, launch
from finegemm.backends.hopper.gemm.planning import cost, planner, widening_cost
from finegemm.backends.hopper.gemm.planning.config import Config, Problem
from finegemm.backends.interface import Epilogue, Product
from finegemm.base.layout import layout_of
from finegemm.base.operand import as_operand, described
from finegemm.base.options import Settings
from finegemm.base.quantized import from_parts, stored
from finegemm.bench import timing
from finegemm.bench.cases import formats
from finegemm.bench.cases.matmul import Workload
from finegemm.bench.suites import SUITES, Case
from finegemm.bench.workloads import copied
from finegemm.jit.driver import address

Times = dict[Problem, dict[Config, float]]
BEST, OTHERS, WITHIN = 16, 14, 1.35  # the configs tried for a shape: the present model's best, and a sample of the rest
GRAPH_SECONDS = 0.0004
MODEL_SHAPES = {case.shape for case in (*SUITES["dense"], *SUITES["four_bit"])}  # they count for more than random ones


def random_cases(kind: str, count: int) -> list[Case]:
    """Never with weights of the suites that test the fit."""
    chance, cases = random.Random(kind), list[Case]()
    held_out = {case.shape[1:] for case in (*SUITES["unseen"], *SUITES["fresh"], *SUITES["four_bit_unseen"])}

    def between(low: int, high: int, step: int = 1) -> int:
        return round(math.exp(chance.uniform(math.log(low), math.log(high))) / step) * step

    while len(cases) < count:
        m = between(1, 64) if chance.random() < (0.5 if " " in kind else 0.2) else between(32, 9000)
        if chance.random() < 0.3:  # as servers pad their batches; the tiles then fall on the GPCs in regular patterns
            m = 1 << (m - 1).bit_length()
        n, k = between(400, 60000, 64), between(400, 30000, 128)
        if " " not in kind and chance.random() < 0.12:  # rows that end inside a line, as at K = 2880
            k += 64 if kind == "fp8" else 32
        if (n, k) not in held_out and m * n * k < 1.5e11 and n * k < 3e8:
            cases.append(Case("training", kind, (m, n, k)))
    return cases


def measure_case(case: Case, gpu: Device) -> tuple[Problem, dict[Config, float]]:
    widens = " " in case.kind
    work: Any = (formats.Workload if widens else Workload)(case, torch.device("cuda", 0), GRAPH_SECONDS)
    if widens:
        work.weights = [from_parts(parts, work.w._format) for parts in copied(work.w._parts, work.copies)]
    a, b = (as_operand(described(x, layout_of)).matrices for x in (work.x, work.weights[0]))
    job = Product(a, b, layout_of(work.out).matrices, Epilogue(None, not widens and work.accumulates))
    problem, settings = dense.problem_of(job), Settings()
    expected = reference.matmul(work.x, work.weights[0].mT)
    exact, allowed = expected.exact.float(), (expected.slack + expected.exact.abs() / 250).float()
    others = work.out, None, None, None, work.w.global_scale if widens else None
    tensors = ((*stored(work.x), *stored(w)[:2], *others) for w in work.weights)
    addresses = [list(map(address, each)) for each in tensors]
    room = [torch.empty(size, device="cuda") for size in (gpu.sms * 192 * 256, gpu.sms * 32)]  # for stream-K
    estimates = {config: cost.estimate(problem, config, gpu) for config in planner.candidates(problem, gpu, settings)}
    ranked = sorted(estimates, key=estimates.__getitem__)
    near = [config for config in ranked if estimates[config] < WITHIN * estimates[ranked[0]]]
    configs = near[:BEST] + random.sample(near[BEST:], min(OTHERS, len(near[BEST:])))

    def microseconds(config: Config) -> float:
        run, shared = launch.launcher(job, problem, config, settings), list(map(address, room)) * bool(config.helpers)
        work.out.fill_(torch.nan)
        graph = timing.capture(lambda i: run(*addresses[i], *shared), work.copies)
        if not ((work.out - exact).abs() <= allowed).all():
            raise AssertionError(f"{config} is wrong for {case}")
        time.sleep(0.002 if problem.m > 256 else 0)  # so that the card does not throttle more for later configs
        return min(timing.replay_seconds(graph) for _ in range(2)) / work.copies * 1e6  # the host may stall in one

    return problem, {config: microseconds(config) for config in random.sample(configs, len(configs))}


def measure(path: Path, widening: bool) -> None:
    gpu, times = device.describe(0), Times()
    cases = [*SUITES["dense"], *SUITES["bf16"], *random_cases("fp8", 260), *random_cases("bf16", 100)]
    if widening:
        counts = {"mxfp4 bf16": 60, "nvfp4 bf16": 20, "int4 bf16": 20, "mxfp8 bf16": 30, "mxfp4 fp8": 50}
        cases = [*SUITES["four_bit"], *SUITES["four_bit_fp8"], *chain(*starmap(random_cases, counts.items()))]
    for case in cases:
        times.update([measure_case(case, gpu)])
        path.write_bytes(pickle.dumps((gpu, times)))


def fit(times: Times, gpu: Device, model: Any, start: Any) -> Any:
    """Least squares on the logarithms. What counts most is the order of the configs that are nearly the best."""
    from scipy.optimize import least_squares

    each = [model.demands(p, config, gpu) for p in times for config in times[p]]
    demands = model.Demands(*np.array(each, dtype=float).T)
    measured = np.array([t for p in times for t in times[p].values()])
    shape = np.array([i for i, p in enumerate(times) for _ in times[p]])
    best = np.array([min(t.values()) for t in times.values()])
    weights = np.exp(-6 * (measured / best[shape] - 1)) + 0.1

    importance = np.array([4 if problem[1:4] in MODEL_SHAPES else 1 for problem in times])

    def residuals(changes: np.ndarray, greed: float) -> np.ndarray:
        predicted = np.asarray(model.microseconds(demands, model.Rates(*np.exp(changes) * start)))
        errors = np.log(predicted / measured)
        bias = np.bincount(shape, errors * weights) / np.bincount(shape, weights)
        # The time lost by a planner that picks at random among the configs that it deems nearly the best.
        chances = np.exp(
            -greed * np.log(predicted / np.minimum.reduceat(predicted, np.unique(shape, return_index=True)[1])[shape])
        )
        regret = np.bincount(shape, chances * np.log(measured / best[shape])) / np.bincount(shape, chances)
        return np.concatenate([weights * (errors - 0.8 * bias[shape]), 4 * importance * regret, 0.03 * changes])

    changes = np.zeros(len(start))
    for greed in 0, 30, 80, 200:  # a greedy planner's loss has many local minima
        changes = least_squares(residuals, changes, loss="soft_l1", f_scale=0.03, max_nfev=60, args=[greed]).x
    return model.Rates(*(float(f"{rate:.3g}") for rate in np.exp(changes) * start))


def losses(times: Times, gpu: Device, model: Any, rates: Any) -> list[float]:
    """For each shape, the chosen config's time over the best one's."""

    def loss(problem: Problem, measured: dict[Config, float]) -> float:
        chosen = min(measured, key=lambda config: model.microseconds(model.demands(problem, config, gpu), rates))
        return measured[chosen] / min(measured.values())

    return [loss(*item) for item in times.items()]


def load(path: Path) -> tuple[Device, Times]:
    """Without the configs that the planner no longer offers."""
    gpu, times = pickle.loads(path.read_bytes())
    return gpu, {
        p: {config: times[p][config] for config in planner.candidates(p, gpu, Settings()) if config in times[p]}
        for p in times
    }


def report(path: Path, widening: bool) -> None:
    (gpu, times), model = load(path), widening_cost if widening else cost
    for name in ["RATES"] if widening else ["FP8_RATES", "HALF_RATES"]:
        own = {p: measured for p, measured in times.items() if widening or p.format.is_scaled == (name == "FP8_RATES")}
        rates = fit(own, gpu, model, getattr(model, name))
        # The fit has seen these shapes. The benchmark's suites "unseen" and "fresh" are the test on others.
        lost = losses(own, gpu, model, rates)
        print(f"# On the fitted shapes the choice loses {np.mean(lost) - 1:.1%}, at worst {max(lost) - 1:.0%}.")
        print(f"{name} = {rates!r}")


if __name__ == "__main__":
    {"measure": measure, "fit": report}[sys.argv[1]](Path(sys.argv[2]), sys.argv[3:] == ["widening"])
