"""Groups of the kinds that have broken other libraries."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    BF16,
    FP8,
    FP32,
    assert_grouped_right,
    assert_right,
    assert_surroundings_untouched,
    blank,
    captured,
    ends_of,
    grouped_case,
    laid_out,
    operand,
    operands,
    same_bits,
)

import finegemm as fg
from finegemm.backends.hopper.gemm import grouped
from finegemm.jit import driver

pytestmark = pytest.mark.kernels

FORMS = ["rows", "masked", "summed"]


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    return device


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize(("m", "n", "sizes"), [(1408, 1408, [384, 256]), (192, 3072, [128, 256])])
def test_ragged_gradient_tiles(device, kind, m, n, sizes):
    a, b, sizes, shape = grouped_case("summed", kind, sizes, m, n, device, spare=0)
    old = torch.randn(shape, device=device)
    assert_grouped_right(fg.grouped_mm(a, b, **sizes, out=old.clone(), accumulate=True), a, b, sizes, old=old)


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.memcheck
def test_an_empty_group_and_an_unused_tail_give_zeros_in_dirty_memory(device, kind):
    for form, zeros in ("rows", slice(300, None)), ("summed", 1):
        a, b, sizes, shape = grouped_case(form, kind, [100, 0, 200], 256, 256, device, spare=212)
        for _ in range(2):
            torch.full(shape, torch.nan, dtype=BF16, device=device)  # the allocator hands this memory out next
            result = fg.grouped_mm(a, b, **sizes)
            assert (result[zeros] == 0).all()
            assert_grouped_right(result, a, b, sizes)


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize("room", [8, 16, 33])
@pytest.mark.memcheck
def test_small_capacity(device, kind, room):
    a, b, sizes, shape = grouped_case("masked", kind, [room, 0, 1, room], 264, 256, device, spare=0)
    out = torch.full(shape, 7, dtype=BF16, device=device)
    fg.grouped_mm(a, b, **sizes, out=out)
    for g, count in enumerate([room, 0, 1, room]):
        assert_right(out[g, :count], a[g, :count], b[g])
        assert (out[g, count:] == 7).all()


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
def test_nan_in_one_group_reaches_no_other(device, kind):
    dy, x = operand((300, 136), BF16, device), operand((300, 144), BF16, device)
    offs = ends_of([70, 100, 130], device)
    clean = fg.grouped_mm(dy.mT, x, offs=offs, fp8=kind == "fp8")
    dy[70:170], x[70:170] = torch.nan, torch.inf
    result = fg.grouped_mm(dy.mT, x, offs=offs, fp8=kind == "fp8")
    assert same_bits(result[::2], clean[::2])
    assert result[1].isnan().all()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    "entries",
    [[200, 100, 250, 0], [-5, 40, -(2**31), 90], [10, 2**31 - 1, 20, 30], [301, 302, 303, 304], [-1, -1, -1, -1]],
    ids=str,
)
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.memcheck
def test_bad_offsets_and_counts_are_clamped(device, fp8, entries, dtype):
    entries = torch.tensor(entries, device=device, dtype=dtype)
    if dtype == torch.int64:
        entries[entries.abs() > 2**30] *= 2**20  # the low word alone would be another number
    x, batch, w = (operand(shape, BF16, device) for shape in ((300, 144), (4, 300, 144), (4, 144, 136)))
    summed = x.mT, batch[0]
    if fp8:
        dyq, xq = (fg.quantize(values, (128, 1), offs=entries) for values in (x, batch[0]))
        summed, x, batch, w = (
            (dyq.mT, xq),
            fg.quantize(x),
            fg.quantize(batch, counts=entries),
            fg.quantize(w, (128, 128)),
        )
    for (a, b), name in ((x, w), "offs"), ((batch, w), "counts"), (summed, "offs"):
        result = fg.grouped_mm(a, b, **{name: entries})
        assert_grouped_right(result, a, b, {name: entries})
        assert_surroundings_untouched(fg.grouped_mm(a, b, **{name: entries}, out=blank(result.shape, BF16, device)))


def test_one_graph_serves_every_routing(gpu):
    batch, w = operand((4, 512, 256), BF16, gpu), operand((4, 264, 256), (128, 128), gpu)
    x, counts = batch[0], torch.tensor([100, 200, 12, 200], device=gpu)

    def step():
        offs = counts.cumsum(0)
        xq = fg.quantize(x, (128, 1), offs=offs)
        rows, summed = fg.grouped_mm(x, w.mT, offs=offs), fg.grouped_mm(xq.mT, batch[1], offs=offs)
        return fg.grouped_mm(batch, w.mT, counts=counts), rows, summed

    step()
    replay = captured(step)
    for routing in [0, 511, 0, 1], [0, 0, 0, 0], [3, 300, 129, 7]:
        counts.copy_(torch.tensor(routing))
        masked, rows, summed = replay()
        offs = {"offs": counts.cumsum(0)}
        xq = fg.quantize(x, (128, 1), **offs)
        assert_grouped_right(masked, fg.quantize(batch), w.mT, {"counts": counts})
        assert_grouped_right(rows, fg.quantize(x), w.mT, offs)
        assert_grouped_right(summed, xq.mT, fg.quantize(batch[1], (128, 1), **offs), offs)


@pytest.mark.parametrize("form", FORMS)
def test_nothing_waits_for_the_gpu(gpu, form):
    a, b, sizes, _ = grouped_case(form, "bf16", [5, 0, 70], 72, 80, gpu)
    fg.grouped_mm(a, b, **sizes, fp8=True)
    torch.cuda._sleep(500_000_000)
    fg.grouped_mm(a, b, **sizes, fp8=True)
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize("form", FORMS)
def test_200_repeats_give_the_same_bits(hopper, form, kind):
    sizes = [700, 0, 3, 190, 64, 257, 1, 1100, 0, 33, 129, 320]
    a, b, sizes, _ = grouped_case(form, kind, sizes, 2056, 1536, hopper)
    first, differences = fg.grouped_mm(a, b, **sizes), 0
    assert_grouped_right(first, a, b, sizes)
    for _ in range(200):
        differences += (fg.grouped_mm(a, b, **sizes) != first).any()
    assert differences == 0


def test_streams_and_graphs_that_run_at_once_keep_their_tiles_apart(hopper):
    a, b, sizes, shape = grouped_case("rows", "fp8", [300, 20, 900, 129], 2048, 1024, hopper, spare=0)
    expected, outs = fg.grouped_mm(a, b, **sizes), torch.zeros(4, 30, *shape, dtype=BF16, device=hopper)

    def fill(results):
        for out in results:
            fg.grouped_mm(a, b, **sizes, out=out, num_sms=24)

    graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph, results in zip(graphs, outs, strict=False):
        with torch.cuda.graph(graph):  # both on one stream
            fill(results)
    torch.cuda.synchronize()

    def work(job):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            driver.api().cuCtxSetCurrent(None)
            job()
            torch.cuda.set_device(hopper)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [graphs[0].replay, graphs[1].replay, lambda: fill(outs[2]), lambda: fill(outs[3])]))
    torch.cuda.synchronize()
    assert (outs == expected).all()


def test_fixed_turns_once_the_counters_run_out(hopper, monkeypatch):
    a, b, sizes, _ = grouped_case("rows", "fp8", [300, 20, 900, 129], 2048, 256, hopper)
    monkeypatch.setattr(grouped, "COUNTERS", 0)
    assert grouped.counter_for(0) == -1
    assert_grouped_right(fg.grouped_mm(a, b, **sizes, num_sms=10), a, b, sizes)


def test_over_2_to_the_31_elements_of_weights(hopper):
    data = torch.zeros(40, 14336, 4096, dtype=torch.uint8, device=hopper).view(FP8)
    last = operand((14336, 4096), (128, 128), hopper)
    data[-1] = last.data
    w, x = fg.Quantized(data, last.scales.expand(40, -1, -1)), operand((9, 4096), (1, 128), hopper)
    result = fg.grouped_mm(x, w.mT, offs=ends_of([2] + [0] * 38 + [7], hopper))
    assert (result[:2] == 0).all()
    assert_right(result[2:], x[2:], last.mT)


def test_over_2_to_the_31_elements_of_results(hopper):
    a, b = operands("fp8", 524416, 4096, 128, hopper, (), (2,))
    assert_right(fg.grouped_mm(a, b, offs=ends_of([524300, 116], hopper))[-116:], a[-116:], b[1])
    dy, x = operand((9, 14336), BF16, hopper), operand((9, 4096), BF16, hopper)
    assert_right(fg.grouped_mm(dy.mT, x, offs=ends_of([2] + [0] * 38 + [7], hopper))[-1], dy[2:].mT, x[2:])


@pytest.mark.parametrize("layout", ["columns", "padded rows", "strided"])
def test_scales_in_other_layouts_give_the_same_bits(device, layout):
    a, b, sizes, _ = grouped_case("rows", "fp8", [3, 130, 0, 77], 264, 640, device)
    moved = (fg.Quantized(x.data, laid_out(x.scales, layout), x.block) for x in (a, b))
    assert same_bits(fg.grouped_mm(*moved, **sizes, out_dtype=FP32), fg.grouped_mm(a, b, **sizes, out_dtype=FP32))
