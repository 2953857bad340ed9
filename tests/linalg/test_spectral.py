"""Eigenvalues and singular values, against LAPACK's ratios and torch's results."""

import math
import weakref
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lapack import DTYPES, assert_same_error, halve_early, on
from spectra import KINDS, check, check_values, matrix
from support import FP32, FP64, routed, same_bits
from torch.utils._python_dispatch import TorchDispatchMode

import finegemm as fg
from finegemm.backends.plain.panels import PanelKernels
from finegemm.base import notices, options
from finegemm.base.options import Settings
from finegemm.linalg import band, config, eigensolver, placement, polar, polishing, spectral
from finegemm.linalg.algebra import Algebra
from finegemm.linalg.density import Density
from finegemm.linalg.job import Job
from finegemm.linalg.teams import Team
from finegemm.reference import residuals

NAMES = "eigh", "svd"
FUNCTIONS = "eigh", "eigvalsh", "svd", "svdvals"


def algebra_on(device, parts, dtype):
    return Algebra(Job(Team(dict.fromkeys(range(parts), device), parts), options.current(), dtype))


@pytest.mark.rotating(every=6)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_lapacks_matrices_and_hard_spectra(device, name, dtype, kind):
    a = matrix(kind, 100, 100, dtype, device, name == "eigh")
    row = check(name, a, **on(device, 2))
    assert ("diagonal" if torch.equal(a, a.diag().diag()) else "1 split") in row.kernel


@pytest.mark.parametrize(("name", "dtype"), [("eigh", FP64), ("eigh", torch.complex64), ("svd", FP32)])
def test_one_device_with_emulated_products(device, monkeypatch, name, dtype):
    halve_early(monkeypatch)
    row = check(name, matrix("random", 70, 70, dtype, device, name == "eigh"), emulate="always")
    assert row.moduli
    assert "a band" in row.kernel


@pytest.mark.parametrize("kind", ["random", "even", "outlier"])
def test_subproblems_are_split_in_turn(device, monkeypatch, kind):
    monkeypatch.setattr(config, "LARGEST_LEAF", 140)
    row = check("eigh", matrix(kind, 400, 400, FP64, device, hermitian=True), **on(device, 2))
    splits, leaves = row.kernel.split(", ")[:2]
    assert 3 <= int(splits.split()[0]) <= 5
    assert int(leaves.split()[-1]) <= 140


@pytest.mark.rotating(every=4)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_one_device_reduces_to_a_band(device, dtype, kind):
    row = check("eigh", a := matrix(kind, 200, 200, dtype, device, hermitian=True), emulate="always")
    assert ("diagonal" if torch.equal(a, a.diag().diag()) else "a band of 64") in row.kernel


@pytest.mark.parametrize("dtype", [FP32, torch.complex128])
@pytest.mark.parametrize("side", [32, 33, 64, 65, 66, 128, 129, 130, 257, 321])
def test_eigenvectors_at_the_edges_of_the_band_need_no_refinement(device, monkeypatch, dtype, side):
    """Without a workspace, the merges take their columns in pieces."""
    monkeypatch.setattr(config, "POLISHED_RATIO", math.inf)
    check("eigh", matrix("random", side, side, dtype, device, hermitian=True), emulate="always", workspace_bytes=0)


def test_a_leafs_eigenvalues_are_sorted(device, monkeypatch):
    torchs = torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda a: [x.flip(-1) for x in torchs(a)])
    found = fg.linalg.eigh(a := matrix("random", 20, 20, FP64, device, hermitian=True), emulate="always")
    assert (found.eigenvalues.diff() > 0).all()
    assert max(residuals.eigh_ratios(a, *found)) < 3


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("kind", "is_refined"), [("random", False), ("wilkinson", True)])
def test_only_a_high_residual_is_refined(device, monkeypatch, name, kind, is_refined):
    monkeypatch.setattr(config, "POLISHED_RATIO", 0.3)  # ratios fall as the side grows
    row = check(name, matrix(kind, 100, 100, FP64, device, name == "eigh"), **on(device, 3))
    assert ("refined" in row.kernel) == is_refined


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("parts", [1, 2])
def test_refining_measures_orthogonality_far_below_an_ulp(device, dtype, parts):
    """Every sum for this reflector has like terms, whose roundings add up to several ulp."""
    side, phase = 23, 0.6 + 0.8j if dtype.is_complex else 1
    basis = ((torch.eye(side, dtype=FP64) - 2 / side) * phase).to(device, dtype)
    algebra = algebra_on(device, parts, dtype)
    found = algebra.gathered(polishing._defect(algebra, spread := algebra.spread(basis)))
    assert torch.equal(algebra.gathered(spread), basis)
    real, imag = (np.vectorize(Fraction)(part(basis.tolist())) for part in (np.real, np.imag))
    exact = np.eye(side, dtype=int) - real.T @ real - imag.T @ imag, imag.T @ real - real.T @ imag
    error = np.array(found.tolist()) - exact[0].astype(float) - 1j * exact[1].astype(float)
    assert abs(error).max() < torch.finfo(dtype).eps / 100


def test_refining_spares_a_dominant_vector_the_rounding_of_the_others(device):
    dominant = fg.linalg.eigh(torch.ones(400, 400, dtype=FP64, device=device), emulate="always").eigenvectors[:, -1]
    assert (dominant / dominant[0] - 1).abs().max() <= 2 * torch.finfo(FP64).eps


@pytest.mark.parametrize("width", [0.5, 3])
def test_a_bad_estimate_of_the_spectrum_costs_no_accuracy(device, monkeypatch, width):
    right = eigensolver.density_of
    monkeypatch.setattr(eigensolver, "density_of", lambda *x: Density(width * (d := right(*x)).nodes, d.weights))
    check("eigh", matrix("random", 100, 100, FP64, device, hermitian=True), **on(device, 2))


@settings(max_examples=12)
@given(st.integers(1, 70), st.integers(1, 70), st.integers(2, 4), st.sampled_from(DTYPES), st.booleans())
def test_any_rectangle_on_any_parts(device, rows, columns, parts, dtype, full):
    torch.manual_seed(rows * columns)
    a = matrix("random", rows, columns, dtype, device)
    found, expected = fg.linalg.svd(a, full, **on(device, parts)), torch.linalg.svd(a, full)
    assert type(found) is type(expected)
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
    assert max(residuals.svd_ratios(a, *found)) < residuals.LAPACK_BOUND / 5


@pytest.mark.parametrize("shape", [(40, 60), (60, 40)])
def test_values_alone_are_the_known_ones(device, shape):
    values = torch.linspace(1, 0, 40, dtype=FP64, device=device)
    left, right = (torch.linalg.qr(matrix("random", n, 40, torch.complex128, device)).Q for n in shape)
    found = fg.linalg.svdvals(left * values @ right.mH, **on(device, 3))
    assert residuals.values_ratio(found, values) < 1
    values = torch.cat([-values[:30], values.new_zeros(len(left) - 40), values[:10].flip(0)])
    vectors = torch.linalg.qr(matrix("random", len(left), len(left), FP64, device)).Q
    assert residuals.values_ratio(fg.linalg.eigvalsh(vectors * values @ vectors.mT, **on(device, 3)), values) < 1


@pytest.mark.rotating(every=4)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_eigvalsh_on_lapacks_matrices_and_hard_spectra(device, dtype, kind):
    check_values(matrix(kind, 200, 200, dtype, device, hermitian=True), **on(device, 2))


@pytest.mark.parametrize("dtype", [FP32, FP64])
@pytest.mark.parametrize(("apart", "alike"), [(0, 260), (0, 600), (100, 300)])
def test_like_entries_do_not_bias_the_eigenvalues(device, dtype, apart, alike):
    a = torch.block_diag(torch.eye(apart), torch.ones(alike, alike)).to(device, dtype)
    check_values(a, **on(device, 2))


def test_dithering_spares_small_and_sparse_rows(device):
    dense, sparse = (matrix(kind, 70, 70, FP64, device, hermitian=True) for kind in ("random", "banded"))
    a, algebra = torch.block_diag(1e-3 * dense, sparse, dense), algebra_on(device, 2, FP64)
    band._dither(algebra, spread := algebra.spread(a))
    changed = algebra.gathered(spread) != a
    assert changed[140:, 140:].all()
    assert changed.sum() == 70 * 70


@pytest.mark.parametrize("dtype", [FP32, torch.complex128])
@pytest.mark.parametrize(("side", "parts"), [(2, 3), (64, 2), (65, 1), (66, 4), (128, 2), (129, 1), (193, 3)])
def test_eigvalsh_at_the_edges_of_the_band(device, dtype, side, parts):
    a = matrix("random", side, side, dtype, device, hermitian=True)
    found, (row,) = routed(lambda: fg.linalg.eigvalsh(a.triu(), "U", **on(device, parts)))
    assert row.kernel.startswith("a band of 64")
    assert residuals.values_ratio(found, torch.linalg.eigvalsh(a.to(torch.complex128))) < 2


@pytest.mark.parametrize("triangle", ["L", "U", "u"])
def test_eigh_reads_one_triangle_and_the_real_diagonal(device, triangle):
    a = matrix("random", 40, 40, torch.complex128, device, hermitian=True)
    half = (a.tril() if triangle == "L" else a.triu()) + 1j * torch.eye(40, device=device)
    half[half == 0] = math.nan
    found = fg.linalg.eigh(half, triangle, **on(device, 2))
    assert type(found) is type(torch.linalg.eigh(a))
    assert max(residuals.eigh_ratios(a, *found)) < 3


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_run_has_the_same_bits_and_draws_none_of_torchs_numbers(device, name):
    a, function = matrix("half rank", 40, 40, FP32, device, hermitian=True), getattr(fg.linalg, name)
    state, first = torch.get_rng_state(), function(a, **on(device, 2))
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(1)
    assert all(map(same_bits, first, function(a.mT.contiguous().mT, **on(device, 2))))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("exponent", [-1050, 1019])
def test_the_ends_of_the_range(device, name, exponent):
    a = matrix("random", 40, 40, FP64, device, hermitian=True).mul(256).round() / 256
    powers, function = (2.0 ** (exponent // 2), 2.0 ** (exponent - exponent // 2)), getattr(fg.linalg, name)
    plain, scaled = (list(function(x, **on(device, 2))) for x in (a, a * powers[0] * powers[1]))
    plain[name == "svd"] = plain[name == "svd"] * powers[0] * powers[1]
    assert all(map(torch.equal, plain, scaled))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("parts", [1, 3])
def test_nan_and_inf_get_torchs_error(device, name, parts):
    a = matrix("random", 40, 40, FP64, device, hermitian=True)
    for value in math.nan, -math.inf:
        a[30, 5] = value
        with pytest.raises(torch.linalg.LinAlgError, match=rf"linalg\.{name[:3]}h?: The algorithm failed to converge"):
            getattr(fg.linalg, name)(a, **on(device, parts))


def test_a_polar_iteration_that_does_not_converge_ends(device, monkeypatch):
    monkeypatch.setattr(polar, "halley_step", lambda *arguments: None)
    with pytest.raises(torch.linalg.LinAlgError, match="failed to converge because the input matrix is ill-cond"):
        fg.linalg.svd(matrix("random", 40, 40, FP64, device), **on(device, 2))


@pytest.mark.parametrize(
    "call",
    [
        lambda library, a, **where: library.eigh(a[:3], **where),
        lambda library, a, **where: library.eigh(a, "lower", **where),
        lambda library, a, **where: library.eigvalsh(a.long(), **where),
        lambda library, a, **where: library.svd(a[0], **where),
        lambda library, a, **where: library.svd(a, driver="quick", **where),
        lambda library, a, **where: library.svdvals(a, out=a.long(), **where),
        lambda library, a, **where: library.inv(a[:3], **where),
        lambda library, a, **where: library.slogdet(a[:3], **where),
        lambda library, a, **where: library.lstsq(a, a[:3], driver="gels", **where),
        lambda library, a, **where: library.lstsq(a.expand(2, 4, 4), a[0], driver="gels", **where),
    ],
)
def test_bad_arguments_get_torchs_errors(device, call):
    a = torch.eye(4, device=device)
    assert_same_error(lambda: call(fg.linalg, a, **on(device, 2)), lambda: call(torch.linalg, a))


@pytest.mark.parametrize(
    ("shape", "dtype", "driver"),
    [
        ((300, 16), FP32, "gesvd"),
        ((128, 128), FP64, None),
        ((128, 128), torch.complex128, "gesvd"),
        ((2, 16, 16), FP64, None),
        ((0, 3), FP64, None),
    ],
)
def test_small_svdvals_takes_torchs_faster_driver(device, shape, dtype, driver):
    a = torch.randn(shape, dtype=dtype, device=device)
    assert torch.equal(fg.linalg.svdvals(a), torch.linalg.svdvals(a, driver=driver if a.is_cuda else None))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_empty_matrices_batches_and_out(device, name):
    ours, torchs, where = getattr(fg.linalg, name), getattr(torch.linalg, name), on(device, 2)
    for shape in [(0, 0), (0, 3, 3), *[(3, 0), (0, 3)] * ("svd" in name)]:
        empty = torch.empty(shape, device=device)
        assert [x.shape for x in ours(empty, **where)] == [x.shape for x in torchs(empty)]
    batch = torch.randn(3, 1, 5, 5, dtype=torch.complex64, device=device)
    torch.testing.assert_close(ours(batch, **where), torchs(batch))
    a = matrix("random", 33, 33, torch.complex64, device)
    expected = ours(a, **where)
    out = tuple(x.new_empty(0) for x in expected) if isinstance(expected, tuple) else expected.new_empty(0)
    ours(a, out=out, **where)
    assert all(map(same_bits, out, expected))


def test_num_gpus_spreads_them(monkeypatch):
    monkeypatch.setattr(placement, "first_gpus", lambda count, start: [start] * count)
    monkeypatch.setattr(config, "SMALLEST_SPREAD", 40)
    for name in NAMES:
        assert check(name, matrix("random", 40, 40, FP64, "cpu", hermitian=True), num_gpus=3).kernel.endswith("3 parts")


def test_without_memory_the_call_goes_to_torch_with_one_warning(device, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Algebra, "random", full)
    monkeypatch.setattr(notices, "_given", set())
    a = matrix("random", 40, 40, FP64, device, hermitian=True)
    with pytest.warns(fg.SlowPathWarning, match="eigh is left to torch for lack of memory") as caught:
        found, (row,) = routed(lambda: [fg.linalg.eigh(a, **on(device, 2)) for _ in range(2)])
    assert (len(caught), row.kernel) == (1, "torch.linalg")
    assert all(map(same_bits, found[1], torch.linalg.eigh(a)))


class PeakMemory(TorchDispatchMode):
    """Of the tensors that operators give."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.alive |= {
            x.untyped_storage() for x in (result if type(result) is tuple else [result]) if torch.is_tensor(x)
        }
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


def test_eigh_holds_under_five_matrices_besides_its_input(monkeypatch):
    """With blocks that are as wide in proportion as those of n = 8192. Hopper's two kernels take no matrix."""
    monkeypatch.setattr(config, "BLOCKS", {method: [(0, 32)] for method in config.BLOCKS})
    monkeypatch.setattr(config, "LEAF_TRIANGLE", 32)
    monkeypatch.setattr(config, "SOLVED_TRIANGLE", 8)
    monkeypatch.setitem(config.SMALLEST, "eigh", 32)
    monkeypatch.setattr(PanelKernels, "chase_bulges", lambda self, band, reflectors: band[:, :2])
    monkeypatch.setattr(PanelKernels, "secular_roots", lambda self, poles, weights: weights)
    monkeypatch.setattr(config, "POLISHED_RATIO", 0)
    a = matrix("random", 1024, 1024, FP64, "cpu", hermitian=True)
    with PeakMemory() as memory:
        spectral.eigh(job := Job(Team({0: a.device}, 1), Settings(workspace_bytes=0), a.dtype), a, "L")
    assert job.route == "a band of 64, refined"
    assert 3 * a.nbytes < memory.peak - a.nbytes < 4.75 * a.nbytes
