"""The factorizations entry by entry: forward errors and componentwise backward errors against torch's."""

import pytest
import torch
from support import FP32, FP64, routed
from systems import SCALINGS, STRUCTURES, assert_as_accurate_as_torch, assert_weighted_rows_fit_as_with_torch, system

import finegemm as fg
from finegemm import backends
from finegemm.base import options
from finegemm.linalg import config, methods
from finegemm.linalg.routines import Solver
from finegemm.linalg.system import System
from finegemm.linalg.teams import Team

ROUTINES_AND_SCALINGS = [
    *((name, scaling) for name in ("solve", "lu", "qr") for scaling in SCALINGS),
    ("cholesky", "none"),
    ("cholesky", "both"),
]


@pytest.mark.parametrize("dtype", [FP32, FP64])
@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize(("name", "scaling"), ROUTINES_AND_SCALINGS)
def test_small_entries_keep_their_accuracy(device, name, scaling, structure, dtype):
    case = system(structure, scaling, 121, dtype, device, name)
    assert_as_accurate_as_torch(name, case, devices=[device] * 2, emulate="always")


@pytest.mark.parametrize("dtype", [FP32, FP64])
def test_solve_does_not_mind_the_units_of_the_columns(device, dtype):
    case = system("dominant", "columns", 576, dtype, device, "solve")
    assert assert_as_accurate_as_torch("solve", case, emulate="always").moduli


@pytest.mark.parametrize("dtype", [FP32, FP64])
def test_weighted_least_squares(device, dtype):
    assert_weighted_rows_fit_as_with_torch((576, 400), dtype, device, emulate="always")


@pytest.mark.parametrize("name", ["solve", "cholesky"])
@pytest.mark.parametrize(("emulate", "parts"), [("always", 1), ("never", 2), ("auto", 2)])
def test_a_point_source_gives_a_positive_solution(device, name, emulate, parts):
    case = system("poisson", "none", 576, FP64, device, name)
    row = assert_as_accurate_as_torch(name, case, devices=[device] * parts, emulate=emulate)
    assert ("stalled; backward error" in row.kernel) == (name == "solve" and emulate != "never")
    assert emulate != "always" or "refused by the guard" in row.kernel


def test_never_also_means_no_factors_in_fp32(device):
    a = system("dominant", "none", 64, FP64, device, "solve").a
    for emulate, refines in ("auto", True), ("never", False):
        (row,) = routed(lambda: fg.linalg.solve(a, a[:, 0] + 1, devices=[device] * 2, emulate=emulate))[1]  # noqa: B023
        assert ("FP32" in row.kernel) == refines


def test_solve_factors_in_fp64_if_the_guard_refuses_the_updates_of_fp32_factors(device, monkeypatch):
    monkeypatch.setattr(Solver, "_method_to_refine", lambda *_: methods.EmulatedLu)  # as on a GPU with fast FP64
    a, x = (torch.randn(200, n, dtype=FP64, device=device) for n in (200, 1))
    a.diagonal().add_(100)
    a[::2, 1::2] *= 2.0**-60
    a[1::2, ::2] *= 2.0**-60
    found, (row,) = routed(lambda: fg.linalg.solve(a, a @ x, devices=[device] * 2, emulate="always"))
    torch.testing.assert_close(found, x, rtol=0, atol=1e-13)
    assert "after the guard refused FP32" in row.kernel


def test_the_solution_after_a_stall_is_refined(device):
    """With partial pivoting, this matrix's last column doubles at every step."""
    a = torch.eye(50, dtype=FP64, device=device) - torch.ones(50, 50, device=device).tril(-1)
    a[:, -1] = 1
    a = torch.block_diag(a, torch.tensor([[1, 1], [1, 1 + 2.0**-30]], dtype=FP64, device=device))
    b = torch.randn(52, 1, dtype=FP64, device=device)
    x, (row,) = routed(lambda: fg.linalg.solve(a, b, emulate="always"))
    ours, torchs = (((a @ y - b).abs() / (a.abs() @ y.abs() + b.abs())).max() for y in (x, torch.linalg.solve(a, b)))
    assert "stalled" in row.kernel
    assert ours < 1e-15 < 1e-8 < torchs


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [FP32, FP64, torch.complex64, torch.complex128])
def test_a_product_and_its_bound_in_any_strides(device, monkeypatch, dtype):
    monkeypatch.setattr("finegemm.backends.plain.panels.MAGNITUDE_BYTES", 4000)
    settings, whole = options.current(), torch.randn(77, 600, dtype=dtype, device=device)
    kernels = backends.choose(settings.backend, device).panel_kernels(dtype, device, settings)
    for count, a in enumerate([whole, whole.mH, whole[::2, 1::3], whole[:, :0], whole[:0], torch._neg_view(whole)], 1):
        x = torch.randn(a.shape[1], count, dtype=dtype, device=device).conj()
        exact_a, exact_x = a.to(torch.complex128), x.to(torch.complex128)
        bound = exact_a.abs() @ exact_x.abs()
        errors = kernels.product_and_bound(a, x) - torch.cat([exact_a @ exact_x, bound], 1)
        assert (errors.abs() <= 25 * torch.finfo(dtype).eps * bound.repeat(1, 2)).all()


@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize("parts", [1, 3])
def test_the_backward_error_is_lapacks(device, adjoint, parts):
    a, x, b = (torch.randn(40, n, dtype=torch.complex128, device=device) for n in (40, 2, 2))
    a[3], a[:, 3], b[3] = 0, 0, 0  # an equation that says nothing has no error
    team, used = Team(dict(enumerate([device] * parts)), parts), a.mH if adjoint else a
    errors = System(team, team.lend(a, 8), adjoint, options.current()).refined(x, b, lambda *_: None, 0)[1]
    torch.testing.assert_close(errors, ((b - used @ x).abs() / (used.abs() @ x.abs() + b.abs())).nan_to_num().amax(0))


@pytest.mark.parametrize(
    ("name", "structure", "scaling", "dtype"),
    [
        *((name, "dominant", "columns", dtype) for name in ("solve", "qr") for dtype in (FP32, FP64)),
        *((name, "dominant", "both", FP64) for name in ("lu", "cholesky")),
        *((name, structure, "none", FP64) for name in ("solve", "cholesky") for structure in STRUCTURES[1:]),
        ("lu", "graded", "rows", FP32),
        ("qr", "banded", "columns", FP64),
    ],
)
def test_with_the_default_settings_at_a_size_that_emulates(hopper, name, structure, scaling, dtype):
    row = assert_as_accurate_as_torch(name, system(structure, scaling, 111**2, dtype, hopper, name))
    assert row.moduli if structure == "dominant" else row.moduli or "refused" in row.kernel


@pytest.mark.parametrize(("structure", "scaling"), [("dominant", "columns"), ("poisson", "none"), ("dense M", "none")])
def test_with_the_default_settings_at_a_size_that_refines(hopper, structure, scaling):
    assert config.SMALLEST_REFINED[0] <= 142**2
    row = assert_as_accurate_as_torch("solve", system(structure, scaling, 142**2, FP64, hopper, "solve"))
    assert ("stalled" if structure == "poisson" else "GMRES") in row.kernel


@pytest.mark.parametrize("dtype", [FP32, FP64])
def test_weighted_least_squares_at_a_size_that_emulates(hopper, dtype):
    assert_weighted_rows_fit_as_with_torch((18432, 12288), dtype, hopper)
