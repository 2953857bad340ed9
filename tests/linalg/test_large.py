"""The factorizations at sizes where a Hopper GPU takes our algorithm by itself."""

import pytest
import spectra
import torch
import xdist
from lapack import ROUTINES, assert_as_good_as_torch, check, matrix
from support import FP32, FP64, routed, same_bits

import finegemm as fg
from finegemm.linalg import config, methods
from finegemm.reference import residuals

FUNCTIONS = {
    "lu": fg.linalg.lu_factor,
    "cholesky": lambda *a, **k: [fg.linalg.cholesky(*a, **k)],
    "qr": fg.linalg.geqrf,
}


@pytest.mark.parametrize("name", ROUTINES)
@pytest.mark.parametrize(
    ("kind", "dtype", "side"),
    [("random", FP64, 11001), ("random", FP32, 11001), ("cond worst", FP64, 8200), ("random", torch.complex64, 8200)],
)
def test_residuals_are_as_small_as_torchs(hopper, name, kind, dtype, side):
    a = matrix(kind, side, side, dtype, hopper, name == "cholesky")
    if name == "cholesky" and kind == "cond worst":
        a.diagonal().add_(1e-14)
    check(name, a)
    assert check(name, a, devices=[hopper] * 4, emulate="always").moduli


@pytest.mark.parametrize("name", ["lu", "qr"])
@pytest.mark.parametrize("rows", [33000, 70000, 140000])
def test_high_panels(hopper, name, rows):
    check(name, matrix("random", rows, 300, FP64, hopper), emulate="always")


def test_a_kernel_matrix_keeps_its_definiteness(hopper):
    points = torch.rand(9000, 3, dtype=FP64, device=hopper)
    a = torch.cdist(points, points).square().mul(-2).exp()
    a = (a + a.mT) / 2 + 1e-10 * torch.eye(9000, dtype=FP64, device=hopper)
    assert check("cholesky", a, emulate="always").moduli


@pytest.mark.parametrize("count", [1, 300])
def test_solve(hopper, count):
    a, b = matrix("random", 20100, 20100, FP64, hopper), matrix("random", 20100, count, FP64, hopper)
    x, (row,) = routed(lambda: fg.linalg.solve(a, b))
    assert ("GMRES" in row.kernel) == (count == 1)
    ours, torchs = (residuals.solve_ratio(a, found, b) for found in (x, torch.linalg.solve(a, b)))
    assert ours < (2 if count == 1 else 3 * torchs)


@pytest.mark.parametrize("name", ROUTINES)
@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("delayed", ["factor", "update", "finish"])
def test_a_delayed_stream_changes_no_bit(hopper, monkeypatch, name, parts, delayed):
    a, where = matrix("random", 2500, 2500, FP64, hopper, definite=True), {"devices": [hopper] * parts}
    expected = FUNCTIONS[name](a, **where, emulate="always")
    method = {"lu": methods.Lu, "cholesky": methods.Cholesky, "qr": methods.Qr}[name]
    prompt = getattr(method, delayed)

    def late(worker, *arguments):
        torch.cuda._sleep(5_000_000 * (1 + worker.part % 2))
        prompt(worker, *arguments)

    monkeypatch.setattr(method, delayed, late)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        torch.cuda._sleep(50_000_000)
        assert all(map(same_bits, FUNCTIONS[name](a.clone(), **where, emulate="always"), expected))


@pytest.mark.parametrize("name", ROUTINES)
def test_a_host_matrix_goes_to_mixed_devices_and_comes_back(hopper, name):
    a = matrix("random", 700, 700, FP64, "cpu", definite=True)
    with fg.settings(backend="auto"):
        check(name, a, devices=[hopper, "cpu", hopper])
        assert all(x.device == a.device for x in FUNCTIONS[name](a, devices=[hopper]))
        b = matrix("random", 700, 2, FP64, "cpu")
        x = fg.linalg.solve(a, b, devices=["cpu", hopper])
    assert_as_good_as_torch(*(residuals.solve_ratio(a, found, b) for found in (x, torch.linalg.solve(a, b))))


@pytest.mark.parametrize("name", ROUTINES)
def test_each_part_holds_its_share_two_panels_and_the_workspace(hopper, name):
    side, parts, workspace = 12288, 4, 1 << 28
    a, where = torch.eye(side, dtype=FP64), {"devices": [hopper] * parts, "workspace_bytes": workspace}
    FUNCTIONS[name](a[:2000, :2000], **where)  # cuBLAS takes memory for each stream
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    FUNCTIONS[name](a, **where)
    panel = side * config.block_for(name, side, side, parts) * a.itemsize
    assert a.nbytes < torch.cuda.max_memory_allocated() - before < a.nbytes + 2 * parts * panel + workspace


@pytest.mark.parametrize(
    ("name", "kind", "dtype", "shape"),
    [
        ("eigh", "random", FP64, (13001, 13001)),
        ("eigh", "even", FP32, (8200, 8200)),
        ("eigh", "repeated", FP64, (8200, 8200)),
        ("eigh", "wilkinson", FP64, (8200, 8200)),
        ("eigh", "geometric", FP64, (6200, 6200)),
        ("eigh", "ones", FP64, (6200, 6200)),
        ("eigh", "ones", FP64, (8200, 8200)),
        ("svd", "ones", FP64, (4100, 4100)),
        ("eigh", "half rank", torch.complex128, (6200, 6200)),
        ("svd", "random", FP64, (8200, 8200)),
        ("svd", "half rank", FP64, (5000, 4100)),
        ("svd", "geometric", torch.complex64, (2100, 3000)),
    ],
)
def test_eigenvalues_and_singular_values(hopper, name, kind, dtype, shape):
    row = spectra.check(name, spectra.matrix(kind, *shape, dtype, hopper, name == "eigh"))
    assert ("polar steps" if name == "svd" else "a band") in row.kernel
    assert kind != "random" or "refined" not in row.kernel


def test_eigh_on_two_parts_deflates_enough(hopper):
    a = spectra.matrix("random", 9001, 9001, FP64, hopper, hermitian=True)
    splits, leaves = spectra.check("eigh", a, devices=[hopper] * 2).kernel.split(", ")[:2]
    assert splits == "1 split"
    assert int(leaves.split()[-1]) < 6000


@pytest.mark.parametrize(
    ("kind", "dtype", "side"),
    [("random", FP64, 8201), ("geometric", FP64, 6200), ("even", FP32, 6200), ("random", torch.complex64, 6200)],
)
def test_eigenvalues_alone(hopper, kind, dtype, side):
    assert "band" in spectra.check_values(spectra.matrix(kind, side, side, dtype, hopper, hermitian=True)).kernel


@pytest.mark.parametrize("dtype", [FP32, FP64])
@pytest.mark.parametrize(("name", "side"), [("eigvalsh", 8200), ("svdvals", 2100)])
def test_values_of_a_matrix_of_ones(hopper, name, side, dtype):
    a, exact = torch.ones(side, side, dtype=dtype, device=hopper), torch.zeros(side, dtype=FP64, device=hopper)
    exact[-1] = side
    found = (getattr(library, name)(a).sort().values for library in (fg.linalg, torch.linalg))
    assert_as_good_as_torch(*(residuals.values_ratio(values, exact) for values in found))


@pytest.mark.parametrize("side", [16384, 32768])
def test_eigh_holds_five_matrices_and_the_workspace(hopper, side, request):
    if side == 32768 and xdist.is_xdist_worker(request):
        pytest.skip("would leave the other workers too little memory; run it without -n")
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 7 * side**2 * FP64.itemsize:
        pytest.skip("needs free memory for seven such matrices")
    a, workspace = spectra.matrix("random", side, side, FP64, hopper, hermitian=True), 1 << 30
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found, (row,) = routed(lambda: fg.linalg.eigh(a, workspace_bytes=workspace))
    assert "a band" in row.kernel
    assert torch.cuda.max_memory_allocated() - before < 5 * a.nbytes + workspace
    assert max(residuals.eigh_ratios(a, *found)) < residuals.LAPACK_BOUND


def test_inverses_and_solves_with_many_sides(hopper):
    a, b = (matrix("random", 9000, 9000, FP64, hopper) for _ in range(2))
    x, (row,) = routed(lambda: fg.linalg.inv(a))
    assert row.moduli
    assert_as_good_as_torch(*(residuals.inverse_ratio(a, found) for found in (x, a.inverse())))
    a = matrix("cond 2", 9000, 9000, FP64, hopper, definite=True)
    factor = torch.linalg.cholesky(a)
    x, (row,) = routed(lambda: fg.linalg.cholesky_solve(b, factor))
    assert row.backend == "hopper"
    assert residuals.solve_ratio(a, x, b) <= 3 * residuals.solve_ratio(a, torch.cholesky_solve(b, factor), b)


def test_choleskys_gradient_on_the_backward_thread(hopper):
    a = matrix("cond 2", 9000, 9000, FP64, hopper, definite=True).requires_grad_()
    with fg.accelerate():
        loss = 2 * torch.linalg.cholesky(a).diagonal().log().sum()
    (gradient,), (row,) = routed(lambda: torch.autograd.grad(loss, a))
    assert (row.operation, row.backend) == ("cholesky backward", "hopper")
    assert_as_good_as_torch(*(residuals.inverse_ratio(a.detach(), x) for x in (gradient, a.detach().inverse())))
