"""A back end's triangular solves and the steps of its eigensolver, by themselves."""

import itertools
import math

import pytest
import torch
from lapack import DTYPES
from spectra import matrix
from support import FP64, same_bits

from finegemm import backends
from finegemm.backends.panels import BANDWIDTH
from finegemm.base import options
from finegemm.reference import residuals


def kernels_for(dtype, device, **changes):
    settings = options.current(changes)
    return backends.choose(settings.backend, device).panel_kernels(dtype, device, settings)


def band_of(a):
    return torch.stack([torch.cat([a.diagonal(-d), a.new_zeros(min(d, len(a)))]) for d in range(BANDWIDTH + 1)], 1)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("side", "count"), [(1, 1), (65, 3), (256, 70), (5, 0)])
def test_a_triangular_solve_in_any_strides(device, dtype, side, count):
    a = torch.randn(side, side, dtype=dtype) / side + 2 * torch.randn(side, dtype=dtype).sgn().diag()
    for upper, unit, adjoint in itertools.product((False, True), repeat=3):
        half, whole = a.triu() if upper != adjoint else a.tril(), torch.randn(side, count + 3, dtype=dtype)
        given, found = half.where(half != 0, math.nan).to(device), whole.to(device, copy=True)
        kernels_for(dtype, device).solve(given.mH if adjoint else given, upper, unit, found[:, 1:-2])
        expected, triangle = whole.to(torch.complex128, copy=True), (half.mH if adjoint else half).to(torch.complex128)
        expected[:, 1:-2] = torch.linalg.solve_triangular(triangle, expected[:, 1:-2], upper=upper, unitriangular=unit)
        assert (found.cpu() - expected).abs().max() <= 20 * torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("side", [1, 2, 3, 64, 66, 131, 300])
def test_a_bands_eigenvalues(device, dtype, side):
    a = matrix("random", side, side, dtype, "cpu", hermitian=True).tril().triu(-BANDWIDTH)
    found = kernels_for(dtype, device).band_eigenvalues(band_of(a).to(device)).cpu()
    assert found.dtype == dtype.to_real()
    assert (found.diff() >= 0).all()
    assert residuals.values_ratio(found, torch.linalg.eigvalsh(a.to(torch.complex128))) < 2


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [FP64, torch.complex128])
@pytest.mark.parametrize("side", [3, 66, 200])
def test_the_chases_reflectors_make_the_band_tridiagonal(device, dtype, side):
    a = matrix("random", side, side, dtype, "cpu", hermitian=True).tril(BANDWIDTH).triu(-BANDWIDTH)
    reflectors = a.new_zeros(side, side + BANDWIDTH, device=device)
    diagonal, beside = kernels_for(dtype, device).chase_bulges(band_of(a).to(device), reflectors).cpu().unbind(1)
    for sweep, row in enumerate(reflectors.cpu()):
        for first in range(0, side - sweep - 1, BANDWIDTH):
            rows = slice(sweep + 1 + first, sweep + 1 + first + BANDWIDTH)
            tau, v = row[first], torch.cat([a.new_ones(1), row[first + 1 :]])[: len(a[rows]), None]
            a[rows] -= tau.conj() * v @ (v.mH @ a[rows])
            a[:, rows] -= tau * a[:, rows] @ v @ v.mH
    expected = diagonal.diag() + beside[:-1].diag(-1) + beside[:-1].conj().diag(1)
    torch.testing.assert_close(a, expected, rtol=0, atol=1e-12)


@pytest.mark.memcheck
@pytest.mark.parametrize("side", [1, 2, 37])
def test_secular_roots_are_the_updated_matrixs_eigenvalues(device, side):
    """With equal poles, and weights of any size."""
    poles = torch.randn(3, side, dtype=FP64).mul(4).round().sort().values
    z = 2 ** -(60 * torch.rand(3, side, dtype=FP64) ** 3)
    offsets = kernels_for(FP64, device).secular_roots(poles.to(device), z.square().to(device)).cpu()
    found = poles.gather(1, torch.arange(side) + (offsets < 0)) + offsets
    expected = torch.linalg.eigvalsh(poles.diag_embed() + z[:, None] * z[..., None])
    assert (offsets != 0).all()
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize(("dtype", "side"), [(FP64, 5001), (torch.complex128, 2050)])
def test_a_long_band_has_the_same_bits_however_many_sweeps_run_at_once(hopper, dtype, side):
    band = band_of(matrix("random", side, side, dtype, hopper, hermitian=True))
    found = [kernels_for(dtype, hopper, num_sms=sms).band_eigenvalues(band) for sms in (0, 0, 7)]
    assert all(same_bits(x, found[0]) for x in found[1:])
    assert residuals.values_ratio(found[0], kernels_for(dtype, hopper, backend="torch").band_eigenvalues(band)) < 0.1
