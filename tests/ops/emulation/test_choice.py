"""What is decided about an emulated product: by pure functions anywhere, and in earnest on a Hopper GPU."""

import math
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FP32, FP64, H100, assert_promised, emulated, routed, same_bits

import finegemm as fg
from finegemm.backends.emulator import UNIT, WIDEST, Survey
from finegemm.backends.hopper.gemm.planning.config import Problem
from finegemm.backends.hopper.ozaki import programs
from finegemm.base import moduli
from finegemm.base.formats import BYTES
from finegemm.ops.emulation import choice, cost, devices, guard
from finegemm.ops.emulation.cost import Shape

SIDES = st.integers(1, 300) | st.integers(1, 2**22)
WEAK_FP64 = devices.H100._replace(byte_operations=280e12, fp64_flops=1e12)


def test_the_moduli_are_coprime_bytes():
    assert moduli.MODULI[:5] == (256, 255, 253, 251, 247)
    assert math.lcm(*moduli.MODULI) == moduli.period(22)
    assert [round(math.log2(moduli.period(count)), 1) for count in (7, 8, 14, 15)] == [55.7, 63.6, 110.2, 117.8]


def surveys(k):
    logs = st.integers(0, 30 * UNIT)
    return st.builds(Survey, logs, st.sampled_from([0, 1, k // 3, k - 1]), st.integers(0, 200 * UNIT), logs, logs, logs)


@given(st.data(), st.integers(2, 2**30), st.sampled_from([24, 53]))
def test_a_recipe_fits_its_moduli_and_treats_both_operands_alike(data, k, precision):
    a, b, tolerance = data.draw(surveys(k)), data.draw(surveys(k)), math.sqrt(k) * 2.0**-precision
    recipe, swapped = guard.recipe_for(a, b, k, tolerance), guard.recipe_for(b, a, k, tolerance)
    assert swapped == (recipe and (recipe.moduli, recipe.b_width, recipe.a_width))
    if recipe:
        widths = recipe.a_width, recipe.b_width
        norms = [2 ** (w / UNIT) + (w < x.exact) * math.sqrt(k) / 2 for w, x in zip(widths, (a, b), strict=True)]
        assert math.prod(norms) < 0.495 * moduli.period(recipe.moduli)
        assert max(widths) <= WIDEST


@given(SIDES, SIDES, SIDES, st.integers(1, 22), st.integers(10, 38))
def test_pieces_fit_the_workspace(m, n, k, count, power):
    pieces = cost.pieces_within(2**power, Shape(m, n, k, 8), count, devices.H100)
    if pieces is None:
        assert sum(cost.Pieces(min(m, 128), min(n, 128)).room(k, count)) > 2**power
    else:
        assert sum(pieces.room(k, count)) <= 2**power
        assert math.prod(pieces) <= 2**32
        assert all(side == whole or side % 128 == 0 for side, whole in zip(pieces, (m, n), strict=True))


@given(SIDES, SIDES, st.integers(1, 22), st.sampled_from([0, 1, 2, 7, 500]))
def test_the_gemm_keeps_to_num_sms(m, n, count, num_sms):
    config = programs.best_config(Problem(count, m, n, 128, BYTES, torch.uint8), H100, num_sms)
    assert 1 <= config.clusters * config.multicast_ctas <= min(num_sms or 132, 132)
    assert config.stages == 4


@pytest.mark.parametrize(
    ("shape", "dtype", "rates", "asks"),
    [
        ((4096, 4096, 4096), FP32, devices.H100, True),
        ((8192, 8192, 8192), FP64, devices.H100, True),
        ((32768, 32768, 32768), FP64, devices.H100, True),
        ((8192, 8192, 8192), torch.complex128, devices.H100, True),
        ((1024, 1024, 1024), FP64, devices.H100, False),
        ((16384, 64, 16384), FP32, devices.H100, False),
        ((16384, 16384, 256), FP64, devices.H100, False),
        ((1024, 1024, 1024), FP64, WEAK_FP64, True),
        ((8192, 8192, 8192), FP32, WEAK_FP64, False),
    ],
)
def test_auto_asks_the_guard_only_where_it_can_gain(shape, dtype, rates, asks):
    assert isinstance(choice.weigh(None, *shape, dtype, 16 << 30, rates, always=False), choice.Choice) == asks


def test_auto_gives_up_once_the_moduli_are_too_many():
    chosen = choice.weigh(None, 6144, 6144, 6144, FP64, 16 << 30, devices.H100._replace(fp64_flops=65e12), always=False)
    assert chosen.pieces(15) == (6144, 6144)
    with pytest.raises(choice.Refusal, match="faster than 22 moduli"):
        chosen.pieces(22)


def large(dtype, gpu):
    side = 4096 if dtype.to_real() == FP32 else 6144
    return torch.randn(2, side + 3, side + 3, dtype=dtype, device=gpu)


@pytest.mark.parametrize("dtype", [FP32, FP64, torch.complex64])
def test_auto_emulates_a_large_product_with_the_same_bits_every_time(hopper, dtype):
    a, b = large(dtype, hopper) if dtype.is_floating_point else torch.randn(2, 6000, 6000, dtype=dtype, device=hopper)
    result, (row,) = routed(lambda: fg.matmul(a, b))
    assert (row.backend, row.moduli) == ("hopper", {FP32: 7, FP64: 15}.get(dtype, 8))
    assert_promised(result[::1000, ::1500], a[::1000], b[:, ::1500])
    assert ((result - a @ b).abs() < 10 * torch.finfo(dtype).eps * (a.abs() @ b.abs())).all()
    for keywords in (
        {},
        {"num_sms": 7},
        {"overlap": False},
        {"workspace_bytes": 2**28 + 4 * a.nbytes * dtype.is_complex},
    ):
        assert same_bits(emulated(a, b, **keywords)[0], result)
    assert dtype.is_complex or same_bits(fg.matmul(b.mT, a.mT).mT, result)


def test_tf32_and_graph_capture_mean_native(hopper, allow_tf32):
    a, b = large(FP32, hopper)
    expected = a @ b
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result, row = emulated(a, b)
    graph.replay()
    assert (row.kernel, row.captured) == ("torch.matmul (in a CUDA graph)", 1)
    assert torch.allclose(result, expected, atol=1e-2)

    allow_tf32()
    assert routed(lambda: fg.matmul(a, b))[1][0].kernel == "torch.matmul (TF32 is allowed)"
    assert emulated(a, b)[1].moduli == 7


def test_the_workspace_is_bounded_and_its_lack_is_no_failure(hopper):
    a, b = large(FP64, hopper)
    out = torch.mm(a, b)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert emulated(a, b, out=out, workspace_bytes=400 << 20)[1].moduli == 15
    assert torch.cuda.max_memory_allocated() - before <= 403 << 20  # torch rounds each of three blocks up

    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**28) / devices.memory_of(hopper))
    try:
        result, (row,) = routed(lambda: fg.matmul(a, b, out=out))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert row.kernel == "torch.matmul (out of memory)"
    assert same_bits(result, a @ b)


def test_indices_past_32_bits(hopper):
    a, b = torch.randn(2**16 + 130, 8, device=hopper), torch.randn(8, 2**15 + 4, device=hopper)
    result, row = emulated(a, b, workspace_bytes=20 << 30)
    assert row.moduli
    assert_promised(result[-3:, -5:], a[-3:], b[:, -5:])
    assert torch.allclose(result[::97], a[::97] @ b, atol=1e-4)


def test_threads_on_their_own_streams(hopper):
    a, b = torch.randn(2, 700, 700, dtype=FP64, device=hopper)
    expected, same = emulated(a, b)[0], []
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            same.extend(same_bits(fg.matmul(a, b, emulate="always"), expected) for _ in range(20))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for act in threading.Thread.start, threading.Thread.join:
        list(map(act, threads))
    assert same == [True] * 60


def test_an_unknown_device_gets_its_rates_measured(hopper):
    assert all(1e9 < rate < 1e17 for rate in devices.measured_rates("hopper", hopper))
