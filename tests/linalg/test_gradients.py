"""The routines' gradients: that they are torch's, and that our products and solves compute them."""

import gc
import threading
import weakref

import pytest
import torch
from lapack import definite, halve_early, matrix, on
from support import FP64, routed
from torch.utils.checkpoint import checkpoint

import finegemm as fg
from finegemm.linalg.updates import Updates


class Torch:
    """torch's functions, under the names that fg.linalg has."""

    def __getattr__(self, name):
        return getattr(torch.linalg, name, None) or getattr(torch, name)


def recombined(u, values, vh):
    """A function of a decomposition that does not depend on its vectors' signs."""
    return u[:, : len(values)] * values.sin() @ vh[: len(values)]


def eigh(library, a, b, **where):
    values, vectors = library.eigh(a + a.mH, **where)
    return recombined(vectors, values, vectors.mH)


def factor(a):
    return torch.linalg.cholesky(definite(a))


DIFFERENTIABLE = {
    "lu_factor": lambda library, a, b, **where: library.lu_factor(a, **where)[0],
    "cholesky": lambda library, a, b, **where: library.cholesky(definite(a), **where),
    "cholesky above": lambda library, a, b, **where: library.cholesky(definite(a), upper=True, **where),
    "qr": lambda library, a, b, **where: torch.cat(library.qr(a, **where)),
    "solve": lambda library, a, b, **where: library.solve(a, b, **where),
    "solve a vector": lambda library, a, b, **where: library.solve(a, b[:, 0], **where),
    "solve from the right": lambda library, a, b, **where: library.solve(a, b.mT, left=False, **where),
    "lu_solve": lambda library, a, b, **where: library.lu_solve(*torch.linalg.lu_factor(a), b, **where),
    "solve_triangular": lambda library, a, b, **where: library.solve_triangular(definite(a), b, upper=True, **where),
    "cholesky_solve": lambda library, a, b, **where: library.cholesky_solve(b, factor(a), **where),
    "cholesky_solve above": lambda library, a, b, **where: library.cholesky_solve(
        b[:, :1], factor(a).mH, True, **where
    ),
    "ormqr": lambda library, a, b, **where: library.ormqr(a, b[:, 0], b, **where),
    "inv": lambda library, a, b, **where: library.inv(a, **where),
    "cholesky_inverse": lambda library, a, b, **where: library.cholesky_inverse(factor(a), **where),
    "slogdet": lambda library, a, b, **where: torch.mul(*library.slogdet(a, **where)),
    "lstsq": lambda library, a, b, **where: torch.vstack(library.lstsq(a[:, 1:], b, driver="gels", **where)[:2]),
    "lstsq wide": lambda library, a, b, **where: library.lstsq(a[1:], b[1:, 0], driver="gels", **where)[0],
    "eigh": eigh,
    "eigvalsh": lambda library, a, b, **where: library.eigvalsh(a + a.mH, **where),
    "svd": lambda library, a, b, **where: recombined(*library.svd(a[1:], **where)),
    "svdvals": lambda library, a, b, **where: library.svdvals(a[:, 1:], **where),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("dtype", [FP64, torch.complex128])
def test_first_and_second_derivatives_and_tangents(device, name, dtype):
    inputs = [matrix("cond 2", 4, n, dtype, device).requires_grad_() for n in (4, 2)]

    def function(a, b):
        return DIFFERENTIABLE[name](fg.linalg, a, b, **on(device, 2))

    has_tangents = name not in ("ormqr", "cholesky_inverse")  # torch has none for one, and wrong ones for the other
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_forward_ad=has_tangents)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, FP64) for name in DIFFERENTIABLE] + [("cholesky", torch.complex128), ("inv", torch.complex128)],
)
def test_one_device_gives_torchs_gradients_by_emulated_products(device, monkeypatch, name, dtype):
    """On another thread, which has none of the call's settings."""
    halve_early(monkeypatch)
    side = 6 if name == "ormqr" else 30  # torch's formula takes a reflector at a time
    inputs, found = [matrix("cond 2", side, n, dtype, device).requires_grad_() for n in (side, 18)], []
    ours, torchs = DIFFERENTIABLE[name](fg.linalg, *inputs, emulate="always"), DIFFERENTIABLE[name](Torch(), *inputs)
    given = torch.randn_like(torchs)
    thread = threading.Thread(
        target=lambda: found.extend(torch.autograd.grad(ours, inputs, given, materialize_grads=True))
    )
    _, rows = routed(lambda: (thread.start(), thread.join()))
    torch.testing.assert_close(
        found, torch.autograd.grad(torchs, inputs, given, materialize_grads=True), rtol=1e-10, atol=1e-10
    )
    assert any(row.moduli for row in rows)


@pytest.mark.parametrize("name", ["eigh", "svd", "inv", "qr", "cholesky"])
def test_second_derivatives_of_a_graph_that_another_thread_recorded(device, name):
    """As on a GPU. Autograd ranks nodes by each thread's own count, so only the graph's edges order them."""
    a, found = matrix("cond 2", 4, 4, FP64, device).requires_grad_(), []

    def first(loss):
        found.extend(torch.autograd.grad(loss, a, create_graph=True))

    for library, where in (fg.linalg, on(device, 2)), (Torch(), {}):
        loss = DIFFERENTIABLE[name](library, a, a, **where).cos().sum()
        (thread := threading.Thread(target=first, args=[loss])).start()
        thread.join()
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), a) for x in found))


def test_choleskys_gradient_is_as_accurate_as_torchs_on_a_kernel_matrix(device, monkeypatch):
    halve_early(monkeypatch)
    points, y = torch.rand(100, 2, device=device), torch.randn(100, 1, device=device)
    a = torch.cdist(points, points).square().mul(-4).exp() + 1e-3 * torch.eye(100, device=device)

    def gradient(library, a, **where):
        lower = library.cholesky(a := (a + a.mT).requires_grad_(), **where)
        fit = torch.linalg.solve_triangular(lower, y.to(a.dtype), upper=False).square().sum()
        return torch.autograd.grad(fit + lower.diagonal().log().sum(), a)[0]

    exact = gradient(torch.linalg, a.double())
    ours, torchs = ((x - exact).norm() for x in (gradient(fg.linalg, a, emulate="always"), gradient(torch.linalg, a)))
    assert ours <= 3 * torchs


def test_cholesky_solves_gradient_multiplies_no_two_squares(device, monkeypatch):
    lower, terms = factor(matrix("random", 40, 40, FP64, device)).requires_grad_(), []
    monkeypatch.setattr(Updates, "product", lambda self, a, b: terms.append(a.numel() * b.shape[1]) or a @ b)
    for upper in False, True:
        fg.linalg.cholesky_solve(lower[:, :1].detach(), lower, upper, emulate="always").sum().backward()
    assert terms == [2 * 40 * 40] * 4


@pytest.mark.parametrize("name", ["cholesky", "inv", "solve", "slogdet"])
def test_autograds_other_ways(device, name):
    a = matrix("cond 2", 5, 5, FP64, device).requires_grad_()

    def ours(a):
        return DIFFERENTIABLE[name](fg.linalg, a, a.mT.sin(), emulate="always").square().sum(0)

    def torchs(a):
        return DIFFERENTIABLE[name](torch.linalg, a, a.mT.sin()).square().sum(0)

    for derivative in (
        lambda function: torch.autograd.functional.jacobian(function, a, vectorize=True),
        lambda function: torch.autograd.functional.hvp(lambda a: function(a).sum(), a, a)[1],
        lambda function: torch.autograd.grad(checkpoint(function, a, use_reentrant=False).sum(), a),
    ):
        torch.testing.assert_close(derivative(ours), derivative(torchs))


def test_the_backward_pass_frees_what_it_kept_and_notices_changes(device):
    a = matrix("cond 2", 5, 5, FP64, device, definite=True).requires_grad_()
    gc.disable()
    try:
        lower = fg.linalg.cholesky(copy := a.clone(), emulate="always")
        loss, memory = lower.sum(), weakref.ref(lower.untyped_storage())
        copy.zero_()  # torch's formula does not need it either
        del lower
        assert memory()
        loss.backward()
        assert memory() is None
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fg.linalg.cholesky(a, emulate="always").mul_(2).sum().backward()
