"""Draws docs/emulation.png on a GPU: the error and the speed of every count of moduli, and of torch."""

import sys
from functools import partial

import torch
from matplotlib.figure import Figure

import finegemm as fg
from finegemm import backends
from finegemm.base.options import Settings
from finegemm.bench.suites import Case
from finegemm.bench.timing import sustained_seconds
from finegemm.bench.wide import WideWorkload
from finegemm.ops.emulation import product
from finegemm.ops.emulation.cost import Pieces

SIDE, DEVICE = 8192, torch.device("cuda", 0)
COUNTS = {"fp32": range(5, 10), "fp64": range(12, 18)}


def with_moduli(work, count):
    steps, out = backends.choose("auto", DEVICE).Emulator(DEVICE, Settings()), torch.empty_like(work.a)
    product.multiply(steps, product.unguarded(steps, work.a, work.b.mT, count), Pieces(SIDE, SIDE), out)
    return out


def point(work, label, call):
    tflops, error = work.flops / sustained_seconds(lambda i: call(), DEVICE) / 1e12, work.sampled_roundings(call(), 16)
    print(f"{work.a.dtype} {label}: {tflops:.1f} TFLOPS, error {error:.3g}")
    return tflops, error


def draw(axes, kind):
    work = WideWorkload(Case("", kind, (SIDE, SIDE, SIDE)), DEVICE)
    fixed = {count: point(work, f"{count} moduli", partial(with_moduli, work, count)) for count in COUNTS[kind]}
    axes.plot(*zip(*fixed.values(), strict=True), "o-", color="#7fb6e0", label="that many moduli, unguarded")
    for count, place in fixed.items():
        axes.annotate(str(count), place, xytext=(7, -9), textcoords="offset points")
    for label, function, style in ("finegemm", fg.matmul, "*C0"), ("torch", torch.matmul, "sC1"):
        axes.plot(*point(work, label, partial(function, work.a, work.b)), style, markersize=11, label=label)
    axes.axhline(SIDE**0.5 + 1, color="grey", linestyle=":", label="the promise")
    axes.set(title=kind.upper(), xlabel="TFLOPS", ylabel="largest error, in u |A||B|", yscale="log", xlim=0)
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"{torch.cuda.get_device_name(DEVICE)}: n = {SIDE}, normal entries")
    for axes, kind in zip(figure.subplots(1, 2), COUNTS, strict=True):
        draw(axes, kind)
    figure.axes[0].legend(frameon=False, loc="upper left")
    figure.savefig(sys.argv[1], dpi=100)
