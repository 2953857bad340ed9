"""LAPACK's test matrices and ratios, which the tests of linalg share."""

import pytest
import torch
from support import routed, same_bits

import finegemm as fg
from finegemm.linalg import config
from finegemm.reference import residuals

ROUTINES = ["lu", "cholesky", "qr"]
DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]
KINDS = ["random", "diagonal", "upper", "lower", "cond 2", "cond middle", "cond worst", "tiny", "huge"]


def matrix(kind, rows, columns, dtype, device, definite=False):
    """With singular values that fall geometrically."""
    number, wide, steps = torch.finfo(dtype), torch.promote_types(dtype, torch.float64), min(rows, columns)
    condition = {"cond middle": (0.2 / number.eps) ** 0.5, "cond worst": 0.2 / number.eps}.get(kind, 2)
    values = condition ** -torch.linspace(0, 1, steps, dtype=torch.float64, device=device)
    x = torch.randn(rows, columns, dtype=wide, device=device)
    if kind == "diagonal":
        x.zero_().diagonal().copy_(values)
    elif kind in ("upper", "lower"):
        x = (x.triu(1) if kind == "upper" else x.tril(-1)) / max(rows, columns, 1)
        x.diagonal().copy_(values)
        x = x @ x.mH if definite else x
    elif kind != "random":
        left, right = (torch.linalg.qr(torch.randn(n, steps, dtype=wide, device=device)).Q for n in (rows, columns))
        x = left * values @ (left if definite else right).mH
    elif definite:
        x = x @ x.mH + torch.eye(rows, device=device)
    small = 0.25 * number.smallest_normal / number.eps
    x = (x + x.mH) / 2 if definite else x
    return (x * {"tiny": small, "huge": 1 / small}.get(kind, 1)).to(dtype)


def definite(a):
    return a @ a.mH + torch.eye(a.shape[-1], device=a.device)


def draws(side):
    """A tiny matrix's ratio is the luck of a few roundings, so there the worst of several counts."""
    return range(24 if side == 1 else 10 if side <= 12 else 1)


def assert_as_good_as_torch(ours, torchs):
    assert ours < residuals.LAPACK_BOUND
    assert ours <= 3 * max(torchs, 0.01)


def assert_same_error(ours, torchs):
    with pytest.raises((RuntimeError, TypeError)) as expected:
        torchs()
    with pytest.raises(expected.type) as found:
        ours()
    assert str(found.value) == str(expected.value)


def on(device, parts):
    """Keywords that bring a small matrix to our algorithm."""
    return {"devices": [device] * parts} if parts > 1 else {"emulate": "always"}


def halve_early(monkeypatch):
    """Lets small matrices reach the recursion on triangles."""
    monkeypatch.setattr(config, "LEAF_TRIANGLE", 16)
    monkeypatch.setattr(config, "SOLVED_TRIANGLE", 16)
    monkeypatch.setattr(config, "STAIR", 8)


def ratios(name, a, library, **where):
    if name == "lu":
        return [residuals.lu_ratio(a, *library.lu_factor(a, **where))]
    if name == "cholesky":
        return [residuals.cholesky_ratio(a, library.cholesky(a, **where))]
    return residuals.qr_ratios(a, *library.qr(a, **where))


def check(name, *matrices, **where):
    """Gives the monitor's first row."""
    before = [a.clone() for a in matrices]
    found, rows = routed(lambda: [ratios(name, a, fg.linalg, **where) for a in matrices])
    assert all(row.kernel.startswith("blocks") for row in rows)
    assert all(map(same_bits, matrices, before))
    both = torch.tensor([found, [ratios(name, a, torch.linalg) for a in matrices]])
    for ours, torchs in both.amax(1).mT.tolist():
        assert_as_good_as_torch(ours, torchs)
    return rows[0]
