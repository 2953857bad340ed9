"""What uses the factors: the solves, ormqr, refinement, inverses, determinants and least squares."""

import contextlib
import itertools
import math

import pytest
import torch
from lapack import DTYPES, KINDS, assert_as_good_as_torch, assert_same_error, definite, draws, halve_early, matrix, on
from support import FP64, routed, same_bits
from torch.fx.experimental.proxy_tensor import make_fx

import finegemm as fg
from finegemm.reference import residuals

SWITCH = False, True


def assert_close(ours, torchs):
    torch.testing.assert_close(ours, torchs, rtol=0, atol=300 * torch.finfo(torchs.dtype).eps * torchs.abs().max())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("parts", "count"), [(1, 2), (1, 20), (3, 1), (4, 18)])
def test_solves_with_factors_agree_with_torchs(device, dtype, parts, count):
    a, where = matrix("cond 2", 70, 70, dtype, device), on(device, parts)
    sides = {left: matrix("random", *(70, count)[:: 1 if left else -1], dtype, device) for left in SWITCH}
    before = [x.clone() for x in (a, *sides.values())]
    factors, packed = fg.linalg.lu_factor(a, **where), fg.linalg.geqrf(a[:, :50], **where)
    for (left, b), flag in itertools.product(sides.items(), SWITCH):
        expected = torch.linalg.solve(a.mH if flag else a, b, left=left)
        assert_close(fg.linalg.lu_solve(*factors, b, left=left, adjoint=flag, **where), expected)
        assert_close(torch.linalg.lu_solve(*factors, b, left=left, adjoint=flag), expected)
        assert_close(fg.linalg.solve(a.mH if flag else a, b, left=left, **where), expected)
        expected = torch.ormqr(*torch.geqrf(a[:, :50]), b, left, flag)
        assert_close(fg.linalg.ormqr(*packed, b, left, flag, **where), expected)
        assert_close(torch.ormqr(*packed, b, left, flag), expected)
        for unit in SWITCH:
            options, triangle = (
                {"upper": flag, "left": left, "unitriangular": unit},
                a + 2 * torch.eye(70, device=device),
            )
            assert_close(
                fg.linalg.solve_triangular(triangle, b, **options, **where),
                torch.linalg.solve_triangular(triangle, b, **options),
            )
    for upper in SWITCH:
        factor = fg.linalg.cholesky(a @ a.mH, upper=upper, **where)
        assert_close(
            fg.linalg.cholesky_solve(sides[True], factor, upper, **where), torch.linalg.solve(a @ a.mH, sides[True])
        )
    assert all(map(same_bits, (a, *sides.values()), before))


def test_pivots_out_of_range_are_refused(device):
    a = torch.eye(3, device=device)
    with pytest.raises(RuntimeError, match="from 1 to"):
        fg.linalg.lu_solve(a, torch.arange(3, dtype=torch.int32, device=device), a, **on(device, 2))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_solve_on_lapacks_matrices(device, dtype, kind):
    def ratios(side, parts):
        a, truth = matrix(kind, side, side, dtype, device), matrix("random", side, 3, dtype, device)
        x = fg.linalg.solve(a, b := a @ truth, **on(device, parts))
        condition = torch.linalg.cond(a.to(torch.complex128) / a.abs().max(), 1)
        assert (x - truth).norm(1) < residuals.LAPACK_BOUND * truth.norm(1) * condition * torch.finfo(dtype).eps / 2
        return [residuals.solve_ratio(a, found, b) for found in (x, torch.linalg.solve(a, b))]

    for parts, side in (1, 1), (2, 3), (1, 10), (4, 50), (1, 300):
        found, (row, *_) = routed(lambda: [ratios(side, parts) for _ in draws(side)])  # noqa: B023
        assert_as_good_as_torch(*torch.tensor(found).amax(0).tolist())
        if dtype.to_real() == FP64 and side == 300 and kind != "cond middle":
            assert ("stalled" if kind == "cond worst" else "GMRES") in row.kernel


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("left", SWITCH)
@pytest.mark.parametrize("reach", [10, 200])
def test_refinement_is_as_accurate_on_badly_scaled_systems(device, axis, left, reach):
    scales = 2.0 ** torch.linspace(-reach, reach, 200, dtype=FP64, device=device).round()
    plain, truth = matrix("cond 2", 200, 200, FP64, device), matrix("random", 200, 1, FP64, device)
    a = plain * scales.unsqueeze(1 - axis)
    b = plain @ truth * (scales[:, None] if axis == 0 else 1)
    x = fg.linalg.solve(*((a, b) if left else (a.mT, b.mT)), left=left, **on(device, 1)).view(-1, 1)
    assert (x * (scales[:, None] if axis == 1 else 1) - truth).abs().max() < 1e-12


def test_each_right_hand_side_is_refined_in_its_own_scale(device):
    a, b = matrix("random", 100, 100, FP64, device), matrix("random", 100, 4, FP64, device)
    b *= torch.tensor([0, 1e-290, 1, 1e290], dtype=FP64, device=device)
    x, (row,) = routed(lambda: fg.linalg.solve(a, b, **on(device, 2)))
    assert "GMRES" in row.kernel
    assert not x[:, 0].any()
    assert residuals.solve_ratio(a, x, b) < 2
    b[5, 2] = math.nan
    assert fg.linalg.solve(a, b, **on(device, 2)).isnan().any(0).tolist() == [False, False, True, False]


def test_many_right_hand_sides_are_not_refined(device):
    a = matrix("random", 60, 60, FP64, device)
    assert routed(lambda: fg.linalg.solve(a, a, **on(device, 1)))[1][0].kernel == "blocks of 512"


@pytest.mark.parametrize("dtype", [FP64, torch.complex64])
@pytest.mark.parametrize("upper", SWITCH)
def test_halved_triangles_read_only_their_own_half(device, monkeypatch, dtype, upper):
    halve_early(monkeypatch)
    a, b, where = matrix("cond 2", 45, 45, dtype, device), matrix("random", 45, 20, dtype, device), on(device, 1)
    factor, factors = torch.linalg.cholesky(a @ a.mH, upper=upper), torch.linalg.lu_factor(a)
    half = factor.where(factor != 0, math.nan)
    for left, unit in (True, False), (False, True):
        options, sides = {"upper": upper, "left": left, "unitriangular": unit}, b if left else b.mT
        x, (row,) = routed(lambda: fg.linalg.solve_triangular(half, sides, **options, **where))  # noqa: B023
        assert row.moduli
        assert_close(x, torch.linalg.solve_triangular(factor, sides, **options))
    assert_close(fg.linalg.cholesky_solve(b, half, upper, **where), torch.cholesky_solve(b, factor, upper))
    assert_close(fg.linalg.cholesky_inverse(half, upper, **where), torch.cholesky_inverse(factor, upper))
    assert_close(fg.linalg.lu_solve(*factors, b, adjoint=upper, **where), torch.linalg.solve(a.mH if upper else a, b))


@pytest.mark.rotating(every=4)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("parts", [1, 3])
def test_inverses_determinants_and_least_squares_on_lapacks_matrices(device, monkeypatch, dtype, kind, parts):
    halve_early(monkeypatch)
    a, where = matrix(kind, 50, 50, dtype, device), on(device, parts)
    assert_as_good_as_torch(*(residuals.inverse_ratio(a, x) for x in (fg.linalg.inv(a, **where), a.inverse())))

    square = matrix(kind, 50, 50, dtype, device, definite=True)
    square.diagonal().mul_(1 + 100 * torch.finfo(dtype).eps)  # the worst would be indefinite after rounding
    factor = torch.linalg.cholesky(square)
    inverses = fg.linalg.cholesky_inverse(factor, **where), torch.cholesky_inverse(factor)
    assert torch.equal(inverses[0], inverses[0].mH)
    assert_as_good_as_torch(*(residuals.inverse_ratio(square, x) for x in inverses))

    wide = a.to(torch.promote_types(dtype, FP64))
    error = 30 * torch.finfo(dtype).eps * torch.linalg.cond(wide / wide.abs().max(), 1).item()
    found, expected = fg.linalg.slogdet(a, **where), torch.linalg.slogdet(wide)
    torch.testing.assert_close(found, expected, rtol=10 * torch.finfo(dtype).eps, atol=error, check_dtype=False)

    for shape in (70, 40), (40, 70):
        a = matrix(kind, *shape, dtype, device)
        b = a @ matrix("random", shape[1], 3, dtype, device)
        solutions = fg.linalg.lstsq(a, b, driver="gels", **where)[0], torch.linalg.lstsq(a, b, driver="gels")[0]
        assert_as_good_as_torch(*(residuals.solve_ratio(a, x, b) / max(shape) for x in solutions))


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("shape", [(30, 20), (20, 20), (20, 30), (3, 0), (0, 3)])
@pytest.mark.parametrize("count", [(), (0,), (2,), (19,)])
def test_lstsq_has_all_of_torchs_results(device, parts, shape, count):
    a = matrix("cond 2", *shape, torch.complex128, device)
    b = torch.randn(shape[0], *count, dtype=a.dtype, device=device)
    found, (row,) = routed(lambda: fg.linalg.lstsq(a, b, driver="gels", **on(device, parts)))
    expected = torch.linalg.lstsq(a, b, driver="gels")
    assert row.kernel.startswith("blocks")
    assert type(found) is type(expected)
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
    if a.numel():  # or torch leaves them undefined
        torch.testing.assert_close(found, expected)


def test_lstsq_leaves_the_drivers_for_any_rank_to_torch():
    a, b = torch.ones(30, 20, dtype=FP64), torch.ones(30, dtype=FP64)
    for driver in None, "gelsd":
        assert fg.linalg.lstsq(a, b, driver=driver, devices=["cpu"] * 2).rank == 1


@pytest.mark.parametrize("parts", [1, 3])
def test_singular_matrices_have_no_inverse_and_a_determinant_of_zero(device, parts):
    a, where = torch.eye(40, dtype=FP64, device=device), on(device, parts)
    a[25, 25] = 0
    assert_same_error(lambda: fg.linalg.inv(a, **where), lambda: torch.linalg.inv(a))
    assert_same_error(lambda: fg.linalg.cholesky_inverse(a, **where), lambda: torch.cholesky_inverse(a.cpu()))
    assert_same_error(
        lambda: fg.linalg.lstsq(a, a, driver="gels", **where),
        lambda: torch.linalg.lstsq(a.cpu(), a.cpu(), driver="gels"),
    )
    assert [x.item() for x in fg.linalg.slogdet(a, **where)] == [0, -math.inf]
    assert [x.item() for x in fg.linalg.slogdet(a[:0, :0], **where)] == [1, 0]
    assert fg.linalg.inv(a[:0, :0], **where).shape == fg.linalg.cholesky_inverse(a[:0, :0], **where).shape == (0, 0)


def test_under_torch_compile_it_is_torchs_own(device):
    a = definite(matrix("random", 8, 8, FP64, device))
    function = torch.compile(
        lambda a: fg.linalg.solve(fg.linalg.cholesky(a), a[0]), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(function(a), torch.linalg.solve(torch.linalg.cholesky(a), a[0]))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: lambda a: torch.vmap(f)(a[None]),
        lambda f: torch.func.grad(lambda a: f(a).sum()),
        lambda f: lambda a: torch.func.jvp(f, (a,), (a,)),
        torch.func.functionalize,
        lambda f: lambda a: make_fx(f, tracing_mode="symbolic")(a)(a[:5, :5]),
        lambda f: lambda a: f(torch.nn.Parameter(a)),
    ],
)
@pytest.mark.parametrize("context", [contextlib.nullcontext, fg.accelerate])
def test_a_small_call_is_torchs_own_under_its_transforms(device, transform, context):
    a = definite(matrix("random", 8, 8, FP64, device))
    expected = transform(lambda a: torch.linalg.inv(torch.linalg.cholesky(a)))(a)
    with context():
        found = transform(lambda a: torch.linalg.inv(fg.linalg.cholesky(a)))(a)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
