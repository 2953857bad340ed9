"""What uses the factors: the solves, ormqr, refinement, gradients and `accelerate`."""

import itertools
import math

import pytest
import torch
from lapack import DTYPES, KINDS, assert_as_good_as_torch, draws, matrix, on
from support import EXAMPLES, FP64, output_of, routed, same_bits, start_python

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


def definite(a):
    return a @ a.mH + torch.eye(len(a), device=a.device)


DIFFERENTIABLE = {
    "lu_factor": lambda library, a, b, **where: library.lu_factor(a, **where)[0],
    "cholesky": lambda library, a, b, **where: library.cholesky(definite(a), upper=True, **where),
    "qr": lambda library, a, b, **where: tuple(library.qr(a, **where)),
    "solve": lambda library, a, b, **where: library.solve(a, b, **where),
    "solve a vector": lambda library, a, b, **where: library.solve(a, b[:, 0], **where),
    "solve from the right": lambda library, a, b, **where: library.solve(a, b.mT, left=False, **where),
    "lu_solve": lambda library, a, b, **where: library.lu_solve(*torch.linalg.lu_factor(a), b, **where),
    "solve_triangular": lambda library, a, b, **where: library.solve_triangular(definite(a), b, upper=True, **where),
    "cholesky_solve": lambda library, a, b, **where: library.cholesky_solve(b, definite(a).tril(), **where),
    "ormqr": lambda library, a, b, **where: library.ormqr(a, b[:, 0], b, **where),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("dtype", [FP64, torch.complex128])
def test_gradients(device, name, dtype):
    inputs = [matrix("cond 2", 4, n, dtype, device).requires_grad_() for n in (4, 2)]

    def function(a, b):
        return DIFFERENTIABLE[name](fg.linalg, a, b, **on(device, 2))

    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_forward_ad=name != "ormqr")
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("name", list(DIFFERENTIABLE)[:6])
def test_accelerate_routes_factorizations_with_their_gradients(device, name):
    inputs = [matrix("cond 2", 130, n, FP64, device).requires_grad_() for n in (130, 2)]

    def both_ways():
        result = DIFFERENTIABLE[name](torch.linalg, *inputs)
        result = torch.cat(result) if name == "qr" else result
        return result, *torch.autograd.grad(result.sin().sum(), inputs, materialize_grads=True)

    expected = both_ways()
    with fg.accelerate():
        assert not routed(both_ways)[1]
    with fg.accelerate(emulate="always"):
        found, rows = routed(both_ways)
    assert [row.calls for row in rows if row.operation == name.split()[0] and row.kernel.startswith("blocks")] == [1]
    torch.testing.assert_close(found, expected)


def test_accelerate_routes_geqrf_and_keeps_torchs_errors(device):
    a = matrix("random", 130, 130, FP64, device)
    with fg.accelerate(emulate="always"):
        found, (row,) = routed(a.geqrf)
        with pytest.raises(torch.linalg.LinAlgError, match="order 1 is"):
            torch.linalg.cholesky(-definite(a))
    assert row.kernel.startswith("blocks")
    torch.testing.assert_close(found, torch.geqrf(a))


def test_under_torch_compile_it_is_torchs_own(device):
    a = definite(matrix("random", 8, 8, FP64, device))
    function = torch.compile(
        lambda a: fg.linalg.solve(fg.linalg.cholesky(a), a[0]), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(function(a), torch.linalg.solve(torch.linalg.cholesky(a), a[0]))


def test_the_gaussian_process_example_gives_the_same_answer_both_ways():
    example = EXAMPLES / "gaussian_process.py"
    code = f"import runpy, sys; sys.argv[1:] = ['600']; runpy.run_path({str(example)!r}, run_name='__main__')"
    plain, accelerated = (
        line.partition("error")[2] for line in output_of(start_python(code, FINEGEMM_EMULATE="always")).splitlines()
    )
    assert plain == accelerated
    assert float(plain.split(",")[0]) < 0.1
