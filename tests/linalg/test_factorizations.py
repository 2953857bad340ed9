"""The factorizations against LAPACK's ratios and torch's results, on one to four parts of a device."""

import gc
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lapack import DTYPES, KINDS, ROUTINES, assert_same_error, check, draws, matrix, on, ratios
from support import FP32, FP64, LAYOUTS, laid_out, routed, same_bits

import finegemm as fg
from finegemm.linalg import config, placement, updates
from finegemm.linalg.spread import BlockCyclic
from finegemm.ops.emulation.cost import Shape
from finegemm.ops.emulation.devices import H100


@pytest.mark.parametrize("name", ROUTINES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_lapacks_matrices(device, name, dtype, kind):
    for parts, side in (1, 1), (2, 2), (3, 3), (4, 5), (1, 10), (4, 50), (2, 150):
        check(
            name,
            *(matrix(kind, side, side, dtype, device, name == "cholesky") for _ in draws(side)),
            **on(device, parts),
        )


@pytest.mark.memcheck
@pytest.mark.parametrize("name", ROUTINES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("side", "parts"), [(63, 1), (65, 1), (257, 1), (579, 1), (320, 3)])
def test_edges_of_subpanels_and_blocks_with_emulated_updates(device, name, dtype, side, parts):
    a = matrix("random", side, side, dtype, device, name == "cholesky")
    row = check(name, a, devices=[device] * parts, emulate="always")
    assert side <= 256 or row.moduli >= (15 if dtype.to_real() == FP64 else 7)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_triangles_of_reflectors_in_strips(device, dtype, monkeypatch):
    monkeypatch.setattr(config, "STRIP", 24)
    monkeypatch.setitem(config.BLOCKS, "qr", [(0, 64)])
    check("qr", matrix("random", 190, 150, dtype, device), emulate="always")


@pytest.mark.parametrize("columns", [4096, 4200, 6144, 9000])
def test_an_update_is_emulated_whatever_its_last_piece_would_hold(columns):
    pieces = updates.pieces_for(Shape(4608, columns, 4392, 8), 15, 6 << 30, H100, updates.MOST_COLUMNS)
    assert -columns % pieces.columns < 512


@pytest.mark.parametrize("name", ROUTINES)
@pytest.mark.parametrize("parts", [1, 2])
def test_a_small_workspace_cuts_the_updates_into_stretches(device, name, parts):
    a = matrix("random", 900, 900, FP64, device, name == "cholesky")
    check(name, a, **on(device, parts), workspace_bytes=1)


@pytest.mark.parametrize("name", ["lu", "qr"])
@given(st.integers(1, 140), st.integers(1, 140), st.integers(1, 4), st.sampled_from(DTYPES))
def test_any_rectangle_on_any_parts(device, name, rows, columns, parts, dtype):
    torch.manual_seed(rows * columns)
    check(
        name, *(matrix("random", rows, columns, dtype, device) for _ in draws(min(rows, columns))), **on(device, parts)
    )


@pytest.mark.parametrize("name", ["lu", "qr"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "num_sms"), [(700, 0), (700, 7), (700, 4), (700, 2), (2000, 3), (3000, 1)])
@pytest.mark.memcheck
def test_panels_too_high_for_the_widest_kernels(device, name, dtype, rows, num_sms):
    check(name, matrix("random", rows, 70, dtype, device), emulate="always", num_sms=num_sms)


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0)])
def test_empty_matrices(device, parts, shape):
    a, where = torch.empty(shape, device=device), on(device, parts)
    pairs = [(fg.linalg.lu_factor(a, **where), torch.linalg.lu_factor(a)), (fg.linalg.geqrf(a, **where), a.geqrf())]
    pairs += [(fg.linalg.qr(a, mode, **where), torch.linalg.qr(a, mode)) for mode in ("reduced", "complete", "r")]
    assert all(all(map(torch.equal, *pair)) for pair in pairs)
    assert fg.linalg.cholesky(a[:0, :0], **where).shape == (0, 0)
    assert fg.linalg.solve(torch.eye(len(a), device=device).double(), a.double(), **where).shape == shape


@pytest.mark.parametrize("dtype", [FP64, torch.complex128])
@pytest.mark.parametrize(("shape", "parts"), [((90, 90), 1), ((100, 70), 3), ((70, 100), 2)])
def test_results_are_torchs_up_to_rounding(device, dtype, shape, parts):
    a, where = matrix("random", *shape, dtype, device), on(device, parts)
    square = a @ a.mH + torch.eye(len(a), device=device)
    pairs = [(fg.linalg.lu_factor(a, **where), torch.linalg.lu_factor(a)), (fg.linalg.geqrf(a, **where), a.geqrf())]
    pairs += [(fg.linalg.qr(a, mode, **where), torch.linalg.qr(a, mode)) for mode in ("reduced", "complete", "r")]
    for upper in False, True:
        half = square.triu() if upper else square.tril()
        half[half == 0] = math.nan  # the other triangle is not read
        pairs.append(([fg.linalg.cholesky(half, upper=upper, **where)], [torch.linalg.cholesky(square, upper=upper)]))
    for ours, torchs in pairs:
        assert type(ours) is type(torchs)
        torch.testing.assert_close(list(ours), list(torchs), rtol=0, atol=1e-10)
        assert not any(x.is_conj() for x in ours)


def test_of_equal_pivots_the_first_is_taken(device):
    a = torch.tensor([[1.0, 2, 0], [-3, 0, 1], [3, 2, 1]], dtype=FP64, device=device).repeat(100, 1)
    assert fg.linalg.lu_factor(a, emulate="always").pivots.tolist() == torch.linalg.lu_factor(a.cpu()).pivots.tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_give_the_same_bits(device, layout):
    a = matrix("random", 70, 70, FP32, device, definite=True)
    for function in fg.linalg.cholesky, lambda *x, **where: fg.linalg.lu_factor(*x, **where).LU:
        assert same_bits(function(laid_out(a, layout), **on(device, 2)), function(a, **on(device, 2)))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [FP32, FP64])
def test_small_rows_and_columns_keep_their_accuracy_in_lu(device, dtype, axis):
    scales = (2.0 ** torch.linspace(-30, 30, 330, device=device).round()).to(dtype).unsqueeze(1 - axis)
    a = matrix("random", 330, 330, dtype, device) * scales

    def error(lu, pivots):
        permutation, lower, upper = (x.double() for x in torch.lu_unpack(lu, pivots))
        return ((permutation @ lower @ upper - a) / scales).abs().max()

    assert error(*fg.linalg.lu_factor(a, devices=[device] * 2, emulate="always")) < 3 * error(
        *torch.linalg.lu_factor(a)
    )


@pytest.mark.parametrize("parts", [1, 4])
@pytest.mark.parametrize("dtype", [FP32, torch.complex128])
@pytest.mark.parametrize("columns", [slice(1), slice(-1, None), slice(70, 71), slice(75, None)])
def test_singular_and_indefinite_matrices_get_torchs_error_and_index(device, parts, dtype, columns):
    a, where = matrix("random", 150, 150, dtype, device, definite=True), on(device, parts)
    a[:, columns], a[columns] = 0, 0
    assert_same_error(lambda: fg.linalg.lu_factor(a, **where), lambda: torch.linalg.lu_factor(a))
    assert_same_error(lambda: fg.linalg.solve(a, a[0], **where), lambda: torch.linalg.solve(a, a[0]))
    assert_same_error(lambda: fg.linalg.cholesky(a, **where), lambda: torch.linalg.cholesky(a))
    a.diagonal()[columns] = -1
    assert_same_error(lambda: fg.linalg.cholesky(a, **where), lambda: torch.linalg.cholesky(a))
    a.diagonal()[columns] = 0
    check("qr", a, **where)


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nan_ends_and_shows(device, parts, value):
    a, where = matrix("random", 300, 300, FP64, device, definite=True), on(device, parts)
    a[200, 100] = a[100, 200] = value
    for result in fg.linalg.lu_factor(a, **where)[0], fg.linalg.geqrf(a, **where)[0], fg.linalg.solve(a, a[0], **where):
        assert result.isnan().any() or value == math.inf
    with pytest.raises(torch.linalg.LinAlgError, match="order 201"):
        fg.linalg.cholesky(a, **where)


@pytest.mark.parametrize(
    "call",
    [
        lambda library, a, **where: library.lu_factor(a[0], **where),
        lambda library, a, **where: library.lu_factor(a.long(), **where),
        lambda library, a, **where: library.cholesky(a[:3], **where),
        lambda library, a, **where: library.cholesky(a, upper=1, **where),
        lambda library, a, **where: library.cholesky(a.tolist(), **where),
        lambda library, a, **where: library.cholesky(a, out=a.long(), **where),
        lambda library, a, **where: library.cholesky(torch.stack([a, a, -a]), **where),
        lambda library, a, **where: library.qr(a, "full", **where),
        lambda library, a, **where: library.solve(a, a[:3], **where),
        lambda library, a, **where: library.solve(a, a.double(), **where),
        lambda library, a, **where: library.solve(a, a[0], left=False, **where),
        lambda library, a, **where: library.lu_solve(a, a[0].long(), a, **where),
        lambda library, a, **where: library.solve_triangular(a, a[0], upper=True, **where),
    ],
)
def test_bad_arguments_get_torchs_errors(device, call):
    a = torch.eye(4, device=device)
    assert_same_error(lambda: call(fg.linalg, a, **on(device, 2)), lambda: call(torch.linalg, a))


@pytest.mark.parametrize(
    ("where", "error", "words"),
    [
        ({"num_gpus": 99}, ValueError, f"num_gpus is 99, but this process sees {torch.cuda.device_count()} GPU"),
        ({"devices": ["cpu", "cuda:99"]}, ValueError, f"'cuda:99', but this process sees {torch.cuda.device_count()}"),
        ({"devices": [99]}, ValueError, "'cuda:99', but"),
        ({"num_gpus": 0}, ValueError, "a positive integer"),
        ({"devices": []}, ValueError, "devices is empty"),
        ({"devices": "cpu"}, TypeError, "expected a list"),
        ({"devices": ["gpu"]}, ValueError, "devices has 'gpu'"),
        ({"devices": ["meta"]}, ValueError, "only CUDA devices and 'cpu'"),
        ({"device": "cpu"}, TypeError, "unexpected keyword argument 'device'"),
        ({"process_group": "world"}, TypeError, "expected a DTensor"),
    ],
)
def test_bad_places(where, error, words):
    with pytest.raises(error, match=words):
        fg.linalg.cholesky(torch.eye(3), **where)


def test_small_and_batched_problems_go_to_torch(device):
    a = torch.stack([matrix("random", 20, 20, FP64, device, definite=True) for _ in range(6)]).view(2, 3, 20, 20)
    for x, where in (a[0, 0], {}), (a, {"emulate": "always"}), (a, {"devices": [device] * 4}):
        (lu, pivots), (row,) = routed(lambda: fg.linalg.lu_factor(x, **where))  # noqa: B023
        assert row.kernel == "torch.linalg"
        torch.testing.assert_close((lu, pivots), tuple(torch.linalg.lu_factor(x)))
        for mode in "r", "reduced":
            torch.testing.assert_close(fg.linalg.qr(x, mode, **where), torch.linalg.qr(x, mode))
        for b in x[..., 0], a[0, 0, 0], a[0, 0], x:
            torch.testing.assert_close(fg.linalg.solve(x, b, **where), torch.linalg.solve(x, b))


def test_a_small_call_heeds_the_settings_without_a_monitor(device):
    a = matrix("random", 20, 20, FP64, device)
    assert not fg.linalg.lu_factor(a).LU.is_contiguous()  # only torch's factors are column-major
    with fg.settings(emulate="always"):
        assert fg.linalg.lu_factor(a).LU.is_contiguous()
    with fg.settings(num_gpus=99), pytest.raises(ValueError, match="num_gpus is 99"):
        fg.linalg.lu_factor(a)


def test_no_memory_waits_for_the_garbage_collector(device):
    a = matrix("random", 301, 301, FP64, device, definite=True)  # a side that no other test's garbage has

    def everything():
        for name in ROUTINES:
            ratios(name, a, fg.linalg, **on(device, 1))
        fg.linalg.solve(a, a[0], **on(device, 2))
        fg.matmul(a, a, emulate="always"), fg.matmul(a, a * math.nan, emulate="always")

    everything()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        everything()
        gc.collect()
        assert not any(type(x) is torch.Tensor and 301 in x.shape for x in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_num_gpus_spreads_only_large_factorizations(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert [gpu.index for gpu in placement.first_gpus(3, torch.device("cuda:2"))] == [2, 3, 0]
    monkeypatch.setattr(placement, "first_gpus", lambda count, start: [start] * count)
    monkeypatch.setattr(config, "SMALLEST_SPREAD", 100)
    with fg.settings(num_gpus=3):
        assert check("lu", matrix("random", 100, 100, FP64, "cpu")).kernel.endswith("3 parts")
        assert routed(lambda: fg.linalg.lu_factor(torch.eye(99)))[1][0].kernel == "torch.linalg"


def test_out(device):
    a, where = matrix("random", 40, 40, FP64, device, definite=True), on(device, 2)
    out = a.new_empty(0), torch.empty(40, dtype=torch.int32, device=device)
    assert all(x is y for x, y in zip(fg.linalg.lu_factor(a, out=out, **where), out, strict=True))
    torch.testing.assert_close(out, tuple(torch.linalg.lu_factor(a)))
    x = a.new_empty(0)
    with pytest.raises(RuntimeError, match="Incompatible shapes"):
        fg.linalg.solve(a, a[1:, 3], out=x, **where)
    assert x.shape == (0,)
    assert fg.linalg.solve(a, a[:, 3], out=x, **where) is x
    torch.testing.assert_close(x, torch.eye(40, dtype=FP64, device=device)[3])
    expected = torch.linalg.cholesky(a)
    torch.testing.assert_close(fg.linalg.cholesky(a, out=a, **where), expected)


def test_tf32_and_autocast_change_nothing(device, allow_tf32):
    a, where = matrix("random", 200, 200, FP32, device), on(device, 2)
    expected = fg.linalg.qr(a, **where)
    allow_tf32()
    with torch.autocast(device.type):
        assert all(map(same_bits, fg.linalg.qr(a, **where), expected))
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@given(st.integers(0, 300), st.integers(1, 40), st.integers(1, 5), st.integers(1, 50))
def test_every_column_has_one_owner_and_one_place(columns, block, parts, widest):
    cyclic = BlockCyclic(columns, block, parts)
    owned = [cyclic.owned(part, "cpu").tolist() for part in range(parts)]
    assert sorted(column for share in owned for column in share) == list(range(columns))
    spans = cyclic.spans(widest=widest)
    assert [column for span in spans for column in range(span.first, span.end)] == list(range(columns))
    for first, end, owner in spans:
        assert owned[owner][cyclic.before(owner, first) : cyclic.before(owner, end)] == list(range(first, end))


@given(st.sampled_from(ROUTINES), st.integers(64, 200_000), st.integers(2, 8))
def test_no_part_gets_much_more_than_its_share(method, side, parts):
    cyclic = BlockCyclic(side, config.block_for(method, side, side, parts), parts)
    assert cyclic.share(0) <= 1.5 * side / parts + 16
