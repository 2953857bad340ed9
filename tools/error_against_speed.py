"""Draws docs/results/emulation.png on a GPU: the error and the speed of every count of moduli, and of torch."""

import sys
from functools import partial

import torch
from matplotlib.figure import Figure

import finegemm as fg
from finegemm import backends
from finegemm.backends.emulator import Integers
from finegemm.base.options import Settings
from finegemm.bench.cases.high_precision import Workload
from finegemm.bench.suites import Case
from finegemm.bench.timing import sustained_seconds
from finegemm.ops.emulation import guard, product
from finegemm.ops.emulation.cost import Pieces

SIDE, DEVICE = 8192, torch.device("cuda", 0)
COUNTS = {"fp32": range(5, 10), "fp64": range(12, 18)}


def with_moduli(work, count):
    emulator, out = backends.choose("auto", DEVICE).emulator(DEVICE, Settings()), torch.empty_like(work.a)
    a, b = (Integers(x, emulator.survey(x, None), guard.CAPACITIES[count - 1] // 2) for x in (work.a, work.b.mT))
    product.multiply(emulator, product.Operands(a, b, count), Pieces(SIDE, SIDE), out)
    return out


def point(work, label, call):
    tflops, error = work.flops / sustained_seconds(lambda i: call(), DEVICE) / 1e12, work.sampled_roundings(call(), 16)
    print(f"{work.a.dtype} {label}: {tflops:.1f} TFLOPS, error {error:.3g}")
    return tflops, error


def measure(kind):
    """The points by their count of moduli, the guard's count, and torch's point."""
    work = Workload(Case("", kind, (SIDE, SIDE, SIDE)), DEVICE)
    with fg.monitor() as report:
        fg.matmul(work.a, work.b, emulate="always")
    fixed = {count: point(work, f"{count} moduli", partial(with_moduli, work, count)) for count in COUNTS[kind]}
    return fixed, report.rows[0].moduli, point(work, "torch", partial(torch.matmul, work.a, work.b))


def draw(device_name, measured, path):
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"{device_name}: n = {SIDE}, normal entries")
    for axes, (kind, (fixed, chosen, native)) in zip(figure.subplots(1, 2), measured.items(), strict=True):
        axes.plot(*zip(*fixed.values(), strict=True), "o-", color="#7fb6e0", label="emulated with that many moduli")
        for count, place in fixed.items():
            axes.annotate(str(count), place, xytext=(-14, 6), textcoords="offset points")
        axes.plot(*fixed[chosen], "*C0", markersize=15, label="the guard's choice")
        axes.axvline(native[0], color="C1", linewidth=0.8)
        axes.plot(*native, "s-C1", label="torch")
        axes.axhline(SIDE**0.5 + 1, color="grey", linestyle=":", label="the promise")
        axes.set(title=kind.upper(), xlabel="TFLOPS", ylabel="largest error, in u |A||B|", yscale="log", xlim=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    draw(torch.cuda.get_device_name(DEVICE), {kind: measure(kind) for kind in COUNTS}, sys.argv[1])
