"""torch's factorizations, solves and decompositions under `accelerate`, and whole programs that call them."""

import runpy
import sys

import pytest
import torch
from lapack import assert_same_error, definite, matrix
from support import EXAMPLES, FP64, routed

import finegemm as fg
from finegemm.acceleration import factorizations
from finegemm.base.options import Settings
from finegemm.linalg import config, routing, table
from finegemm.linalg.calls import Call
from finegemm.linalg.updates import Updates

SIDE = 40
linalg = torch.linalg


@pytest.fixture
def everything_is_large(monkeypatch):
    """Small matrices then take our routines. Their products stay native, as emulating is slow on a CPU."""
    monkeypatch.setattr(factorizations, "SMALLEST_SIDE", 16)
    monkeypatch.setattr(config, "SMALLEST_LOOPED", 16)
    monkeypatch.setattr(Updates, "_pieces", lambda *arguments: None)


def squares(*results):
    """They do not depend on the vectors' signs."""
    return [x.abs().square() for x in results]


def lower(a):
    return a.tril() + 3 * torch.eye(SIDE, device=a.device)


def pivots(a):
    return torch.arange(SIDE, 0, -1, dtype=torch.int32, device=a.device).expand(a.shape[:-1])


# The first word is the routine that must run.
CALLS = {
    "lu_factor": lambda a, b: linalg.lu_factor(a),
    "lu_factor ex": lambda a, b: linalg.lu_factor_ex(a, check_errors=True),
    "lu": lambda a, b: linalg.lu(a[..., 1:, :]),
    "cholesky": lambda a, b: linalg.cholesky(definite(a), upper=True),
    "cholesky ex": lambda a, b: linalg.cholesky_ex(definite(a)),
    "geqrf": lambda a, b: a.detach().geqrf(),
    "qr": lambda a, b: linalg.qr(a),
    "qr without Q": lambda a, b: linalg.qr(a.detach(), "r"),
    "solve": lambda a, b: linalg.solve(a, b.mT, left=False),
    "solve ex": lambda a, b: linalg.solve_ex(a, b[..., 0]),
    "lu_solve": lambda a, b: linalg.lu_solve(lower(a), pivots(a), b, adjoint=True),
    "cholesky_solve": lambda a, b: torch.cholesky_solve(b, lower(a)),
    "cholesky_solve method": lambda a, b: b.cholesky_solve(lower(a).mT, upper=True),
    "solve_triangular": lambda a, b: linalg.solve_triangular(lower(a), b, upper=False),
    "inv": lambda a, b: linalg.inv(a),
    "inv ex": lambda a, b: linalg.inv_ex(a),
    "inv method": lambda a, b: a.inverse(),
    "cholesky_inverse": lambda a, b: torch.cholesky_inverse(lower(a)),
    "slogdet": lambda a, b: linalg.slogdet(a),
    "slogdet method": lambda a, b: a.slogdet(),
    "lstsq": lambda a, b: linalg.lstsq(a[..., 3:], b, driver="gels"),
    "eigh": lambda a, b: squares(*linalg.eigh(a + a.mT, UPLO="U")),
    "eigvalsh": lambda a, b: linalg.eigvalsh(a + a.mT),
    "svd": lambda a, b: squares(*linalg.svd(a[..., 3:], full_matrices=False)),
    "svdvals": lambda a, b: linalg.svdvals(a),
}


def test_every_stand_in_has_a_case(everything_is_large, monkeypatch):
    met, a = set(), matrix("cond 2", SIDE, SIDE, FP64, "cpu")
    monkeypatch.setattr(factorizations, "_routed", lambda routine, *_, **__: met.add(routine.torchs))
    with fg.accelerate():
        for call in CALLS.values():
            call(a, a)
    replaced = {functions[0] for functions in factorizations.REPLACED.values()}
    assert met == (replaced - {linalg.svdvals}) | {table.SVDVALS.torchs}  # that one picks torch's driver first


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("count", [0, 2])
def test_calls_and_batches_are_ours_with_their_gradients(device, everything_is_large, name, count):
    inputs = [torch.stack([matrix("cond 2", SIDE, n, FP64, device) for _ in range(2)]) for n in (SIDE, 3)]
    inputs = [(x if count else x[0]).requires_grad_() for x in inputs]

    def gradients(results):
        terms = [x.sin().sum() for x in ([results] if torch.is_tensor(results) else results) if x.requires_grad]
        return terms and torch.autograd.grad(sum(terms), inputs, materialize_grads=True)

    expected = CALLS[name](*inputs)
    with fg.accelerate(emulate="always"):
        found, rows = routed(lambda: CALLS[name](*inputs))
    assert sum(row.calls for row in rows if row.operation == name.split()[0] and "torch" not in row.kernel) == (
        count or 1
    )
    assert type(found) is type(expected)
    torch.testing.assert_close(found, expected)
    ours, rows = routed(lambda: gradients(found))
    assert sum(row.calls for row in rows if row.operation.endswith("backward")) == ((count or 1) if ours else 0)
    torch.testing.assert_close(ours, gradients(expected))


@pytest.mark.parametrize("name", ["lu_factor_ex", "cholesky_ex", "solve_ex", "inv_ex"])
def test_the_ex_forms_give_the_info_or_torchs_error(device, everything_is_large, name):
    a = torch.eye(SIDE, dtype=FP64, device=device).repeat(2, 1, 1)
    a[1, 20, 20] = 0
    function = getattr(linalg, name)
    ours = fg.accelerate(emulate="always")(function)
    for tensors in ([x] * (1 + (name == "solve_ex")) for x in (a, a[1])):
        expected = function(*tensors)
        torch.testing.assert_close(ours(*tensors).info, expected.info)
        out = tuple(x.new_empty(0) for x in expected)
        assert ours(*tensors, out=out).info is out[-1]
        assert torch.equal(out[-1], expected.info)
        assert_same_error(lambda: ours(*tensors, check_errors=True), lambda: function(*tensors, check_errors=True))  # noqa: B023


def test_the_monitor_lists_large_calls_that_stay_torchs(device, monkeypatch):
    a = definite(matrix("random", 130, 130, FP64, device))

    def reason(call, **settings):
        with fg.accelerate(**settings):
            return [row.kernel.removeprefix("left to torch ") for row in routed(call)[1]]

    assert not reason(lambda: linalg.cholesky(a))
    monkeypatch.setattr(factorizations, "SMALLEST_LISTED", 130)
    assert reason(lambda: linalg.cholesky(a)) == ["(ours would be no faster)"]
    assert reason(lambda: linalg.solve(a, a.expand(2, -1, -1)), emulate="always") == ["(the matrix is broadcast)"]
    assert reason(lambda: linalg.cholesky(a.mT.as_subclass(type("Own", (torch.Tensor,), {}))), emulate="always") == [
        "(ours does not take these arguments)"
    ]
    monkeypatch.setitem(config.SMALLEST, "cholesky", 130)
    assert reason(lambda: linalg.cholesky(a), backend="torch") == ["(ours is faster only on Hopper)"]


@pytest.mark.parametrize(
    ("routine", "shapes", "dtype", "options", "pays"),
    [
        (table.EIGH, [(8192, 8192)], FP64, {}, True),
        (table.EIGH, [(4096, 4096)], torch.complex128, {}, True),
        (table.EIGH, [(4096, 4096)], torch.complex64, {}, False),
        (table.SVD, [(3, 9000, 2048)], torch.complex128, {}, True),
        (table.SVDVALS, [(1536, 1536)], FP64, {}, True),
        (table.CHOLESKY_INVERSE, [(4096, 4096)], FP64, {}, True),
        (table.CHOLESKY_SOLVE, [(8192, 4096), (8192, 8192)], FP64, {}, True),
        (table.CHOLESKY_SOLVE, [(8192, 1), (8192, 8192)], FP64, {}, False),
        (table.LU_SOLVE, [(8192, 8192), (8192,), (8192, 5)], FP64, {"left": True}, False),
        (table.SOLVE_TRIANGULAR, [(8192, 8192), (5, 8192)], FP64, {"left": False}, False),
        (table.SOLVE_TRIANGULAR, [(8192, 8192), (4096, 8192)], FP64, {"left": False}, True),
    ],
)
def test_which_shapes_pay(routine, shapes, dtype, options, pays):
    call = Call(routine, tuple(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes), options)
    assert ("Hopper" if pays else "no faster") in routing.places_for(call, None, Settings())


@pytest.mark.parametrize(("dtype", "pays"), [(FP64, True), (torch.complex128, False)])
def test_only_a_real_factors_gradient_pays_for_one_right_hand_side(dtype, pays):
    assert config.pays("cholesky_solve", 4096, 1, dtype, has_gradient=True) == pays


def test_the_example_learns_the_same_parameters_both_ways(everything_is_large, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "120"])
    with fg.settings(emulate="always"):
        _, rows = routed(lambda: runpy.run_path(str(EXAMPLES / "gaussian_process.py"), run_name="__main__"))
    plain, accelerated = (line.partition(":")[2] for line in capsys.readouterr().out.splitlines())
    assert plain == accelerated
    _, noise, error = (float(part.split()[1]) for part in plain.split(","))
    assert 0.08 < noise < 0.12
    assert error < 0.1
    assert {"cholesky", "cholesky backward", "cholesky_solve"} <= {row.operation for row in rows}


def test_gpytorch_trains_and_predicts(device, everything_is_large):
    gpytorch = pytest.importorskip("gpytorch")
    x = torch.rand(90, 2, dtype=FP64, device=device)
    y = (6 * x).sin().prod(1) + 0.1 * torch.randn_like(x[:, 0])

    class Model(gpytorch.models.ExactGP):
        def __init__(self):
            super().__init__(x[:70], y[:70], gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel())

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[:, 0]), self.kernel(x))

    def trained():
        model = Model().to(device, FP64)
        likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        optimizer = torch.optim.SGD(model.parameters(), lr=1, maximize=True)
        for _ in range(3):
            optimizer.zero_grad()
            likelihood(model(x[:70]), y[:70]).backward()
            optimizer.step()
        prediction = model.eval()(x[70:])
        return *model.parameters(), prediction.mean, prediction.variance

    expected = trained()
    with fg.accelerate(emulate="always"):
        found, rows = routed(trained)
    torch.testing.assert_close(found, expected)
    assert {"cholesky", "cholesky backward", "solve_triangular"} <= {row.operation for row in rows}
