"""The planner and the launch arithmetic, without a GPU."""

import ctypes
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import assert_helpers_fit
from support import BF16, FP16, FP32, H100

from finegemm.backends.hopper import catalogue
from finegemm.backends.hopper.common import sources
from finegemm.backends.hopper.common.device import SHARED_BYTES, Device
from finegemm.backends.hopper.gemm import launch
from finegemm.backends.hopper.gemm.planning import cost, families, planner, sweeps
from finegemm.backends.hopper.gemm.planning.config import Problem
from finegemm.base import formats
from finegemm.base.options import Settings
from finegemm.jit import cache
from finegemm.jit.structs import parse_structs

SMALLER = [Device((78, 39, 23, 17, 13, 10, 8, 7), 4e6), Device((16, 8, 5, 4, 3, 2, 0, 0), 4e5)]
EVERY_VARIANT = set(families.dense_variants())

sizes = st.one_of(st.integers(1, 300), st.integers(1, 40000), st.sampled_from([2**20, 2**30]))


@st.composite
def problems(draw, sizes=sizes):
    format = draw(st.sampled_from([families.FP8, families.FP8_BY_ROW, formats.BF16, formats.FP16]))
    layout = (True, True) if format.is_scaled else (draw(st.booleans()), draw(st.booleans()))
    shape = draw(st.sampled_from([1, 1, 1, 3, 500])), draw(sizes), draw(sizes), draw(sizes)
    return Problem(*shape, format, draw(st.sampled_from([BF16, FP16, FP32])), draw(st.booleans()), False, *layout)


options = st.builds(
    Settings, st.just("auto"), st.booleans(), st.sampled_from([0, 0, 1, 2, 7, 100, 1000]), st.booleans()
)


@settings(max_examples=400)
@given(problems(), st.sampled_from([H100, *SMALLER]), options)
def test_every_config_can_run(problem, device, options):
    config = planner.best_config(problem, device, options)
    variant, ctas = config.variant, config.clusters * config.splits * config.multicast_ctas
    assert variant in EVERY_VARIANT  # so `finegemm compile` has built it
    assert variant.format == (families.FP8_BY_ROW if variant.swapped and variant.scaled else problem.format)
    assert variant.tma_dtype in (None, problem.out_dtype if problem.tma_store else None)
    majors = problem.a_k_major, problem.b_k_major
    assert (variant.a_k_major, variant.b_k_major) == (majors[::-1] if variant.swapped else majors)

    assert 2 <= config.stages <= variant.most_stages
    assert variant.shared_bytes(config.stages, config.splits, config.borrows) <= SHARED_BYTES
    assert 1 <= config.clusters <= config.cluster_tiles(problem) + config.helpers
    assert_helpers_fit(config, problem)
    assert 1 <= config.splits <= problem.k_steps
    assert device.clusters[config.splits * config.multicast_ctas - 1] > 0
    if config.splits > 1:
        assert config.clusters == config.cluster_tiles(problem)
        assert variant.tma_dtype is None
    if config.borrows:
        assert config.clusters == config.cluster_tiles(problem)
        assert variant.consumer_warps * variant.warp_buffer_bytes(1) <= variant.tile_bytes
    assert ctas <= (options.num_sms or 2 * device.sms)
    if options.batch_invariant:
        assert config.splits + config.helpers == 1
        assert (variant.mainloop == "fp8_outer") == (problem.format == families.FP8_BY_ROW)


@given(st.integers(1, 2**31 - 1), st.one_of(st.integers(0, 2**31 - 1), st.just(2**31 - 1)))
def test_divisors_are_exact(value, dividend):
    divisor = sources.divisor(value)
    for n in (dividend, dividend // value * value, max(dividend // value * value - 1, 0)):
        assert n * divisor.multiplier >> divisor.shift == n // value


@given(problems(st.integers(1, 5000)).filter(lambda problem: problem.batch < 500), options)
def test_the_raster_visits_every_tile_once(problem, options):
    """The arithmetic of scheduler/static.cuh, on the numbers that the host gives it."""
    config = planner.best_config(problem, H100, options)
    raster, tiles = launch.raster(problem, config), []
    for index, cta in itertools.product(range(raster.cluster_tiles), range(config.multicast_ctas)):
        batch, in_batch = divmod(index, raster.per_batch.value)
        above, in_swizzle = divmod(in_batch, raster.per_swizzle.value)
        height = raster.swizzle if above < raster.full_swizzles else raster.last_swizzle
        column, row = divmod(in_swizzle, height.value)
        row = (above * raster.swizzle.value + row) * raster.cluster_rows + cta * raster.cta_offset_m
        tiles.append((batch, row, column * raster.cluster_columns + cta * raster.cta_offset_n))
    rows, columns = config.sides(problem)
    expected = itertools.product(
        range(problem.batch), range(0, rows, config.variant.block_m), range(0, columns, config.variant.block_n)
    )
    assert sorted(tile for tile in tiles if tile[1] < rows and tile[2] < columns) == list(expected)


@pytest.mark.parametrize("format", [families.FP8, formats.BF16], ids=lambda format: format.name)
def test_configs_follow_the_shape_and_the_device(format):
    def config(m, n, k, device=H100):
        return planner.best_config(Problem(1, m, n, k, format, BF16), device, Settings())

    assert config(1, 512, 8192).splits >= 4
    large = config(8192, 8192, 8192)
    assert (large.variant.block_m, large.variant.block_n, large.clusters * large.multicast_ctas) == (128, 256, 132)
    assert config(512, 7168, 8192).variant.block_n == 224  # 128 tiles fill one wave
    assert config(512, 7168, 8192, SMALLER[0]).variant.block_n != 224


@pytest.mark.parametrize("accumulate", [False, True])
def test_large_gradients_leave_by_tma(accumulate):
    problem = Problem(1, 4096, 7168, 4096, families.FP8_BY_ROW, FP32, accumulate=accumulate)
    variant = planner.best_config(problem, H100, Settings()).variant
    assert (variant.block_m, variant.block_n, variant.tma_dtype) == (128, 128, FP32)


def test_the_estimate_is_never_under_the_floor_by_much():
    for m in (1, 128, 4096):
        problem = Problem(1, m, 7168, 16384, families.FP8, BF16)
        floor = max(7168 * 16384 / 3.35e6, 2 * m * 7168 * 16384 / 1979e6)
        assert floor < cost.estimate(problem, planner.best_config(problem, H100, Settings()), H100) < 1.6 * floor


def test_kernel_names_are_distinct():
    names = [program.name for program in catalogue.every_program()]
    assert len(set(names)) == len(names)


def test_structs_are_laid_out_as_in_c():
    structs = parse_structs(
        "struct A { int x, y; // note; here\n char* p; int z; }; struct B { int n; A a; TensorMap map; };"
    )
    assert (structs["A"].p.offset, ctypes.sizeof(structs["A"])) == (8, 24)
    assert (structs["B"].a.offset, structs["B"].map.offset, ctypes.sizeof(structs["B"])) == (8, 64, 192)
    assert [sources.type_code(dtype) for dtype in (BF16, FP16, FP32, torch.float8_e4m3fn)] == [0, 1, 2, 3]


def test_a_sweep_over_m_waits_for_the_compiler_twice(monkeypatch):
    compiled, waits = set(), []
    monkeypatch.setattr(sweeps, "_met", set()), monkeypatch.setattr(sweeps, "_waited", set())
    monkeypatch.setattr(cache, "usable_cores", lambda: 32)
    monkeypatch.setattr(cache, "read", lambda program: b"" if program.name in compiled else None)
    monkeypatch.setattr(cache, "cubin_of", lambda program: compiled.add(program.name))
    for m in *range(1, 300), *range(300, 16385, 29):
        problem = Problem(1, m, 2112, 7168, families.FP8, BF16)
        variant = planner.best_config(problem, H100, Settings()).variant
        before = len(compiled)
        sweeps.anticipate(variant, problem, H100, Settings())
        compiled.add(variant.name)
        waits += [len(compiled) - before] * (len(compiled) > before)
    assert len(waits) == 2
    assert waits[0] == 1 < waits[1]
    assert len(compiled) == len(sweeps._met)
