"""Compiles ahead for callers that go through many M, as a server's warm-up does."""

from collections.abc import Iterator

from finegemm.backends.hopper.common.device import Device
from finegemm.backends.hopper.gemm import variants
from finegemm.backends.hopper.gemm.planning import planner
from finegemm.backends.hopper.gemm.planning.config import Problem
from finegemm.backends.hopper.gemm.variants import Variant
from finegemm.base.options import Settings
from finegemm.jit import cache

MOST_ROWS = 16384

_met: set[Variant] = set()
_waited: set[Problem] = set()  # without their M


def later_variants(problem: Problem, device: Device, settings: Settings) -> Iterator[Variant]:
    """The variants for the problem's M and for larger ones, each once."""
    found = set()
    for m in problem.m, *range(problem.m + 1, 64, 8), *range(problem.m + 64, MOST_ROWS, 64):
        variant = planner.best_config(problem._replace(m=m), device, settings).variant
        if variant not in found:
            found.add(variant)
            yield variant


def anticipate(variant: Variant, problem: Problem, device: Device, settings: Settings) -> None:
    """The second time that some weights have to wait for the compiler, the idle cores compile for their next M."""
    if variant in _met:
        return
    _met.add(variant)
    if cache.read(variants.program(variant)) is None:
        if problem._replace(m=0) in _waited:
            cache.compile_together(map(variants.program, later_variants(problem, device, settings)))
        _waited.add(problem._replace(m=0))
