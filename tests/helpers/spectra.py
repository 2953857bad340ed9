"""Matrices for the eigenvalue and SVD drivers: LAPACK's types, and spectra that are hard to split."""

import torch
from lapack import assert_as_good_as_torch
from support import FP64, routed, same_bits

import finegemm as fg
from finegemm.reference import residuals


def _line(count):
    return torch.linspace(0, 1, count, dtype=FP64)


# From the count and ulp. LAPACK's test the first three with random signs.
SPECTRA = {
    "even": lambda n, ulp: 1 - (1 - ulp) * _line(n),
    "geometric": lambda n, ulp: ulp ** _line(n),
    "clustered": lambda n, ulp: torch.where(_line(n) == 0, 1, ulp * torch.ones(n, dtype=FP64)),
    "repeated": lambda n, ulp: (3 * _line(n)).floor().clamp(max=2) + 1,
    "two clusters": lambda n, ulp: _line(n).round() + 100 * ulp * _line(n),
    "cluster in the middle": lambda n, ulp: (_line(n) - 0.5).where((_line(n) - 0.5).abs() > 0.3, 0) + 1,
    "half rank": lambda n, ulp: (2 * _line(n) - 1).clamp(min=0),
    "outlier": lambda n, ulp: _line(n).where(_line(n) < 1, 1000),
}
SIGNED = "even", "geometric", "clustered"
KINDS = [
    *SPECTRA,
    *(f"diagonal {name}" for name in SIGNED),
    *(f"{size} {name}" for size in ("tiny", "huge") for name in ("even", "random")),
    *("zero", "identity", "ones", "random", "banded", "graded", "wilkinson", "zero columns"),
]


def matrix(kind, rows, columns, dtype, device, hermitian=False):
    number, wide, side = torch.finfo(dtype), torch.promote_types(dtype, FP64), min(rows, columns)
    first, _, rest = kind.partition(" ")
    x = torch.randn(rows, columns, dtype=wide, device=device)
    if first in ("tiny", "huge"):  # whose squares leave the range
        size = number.smallest_normal / number.eps
        return matrix(rest, rows, columns, dtype, device, hermitian) * (size if first == "tiny" else 1 / size)
    if kind in SPECTRA or first == "diagonal":
        name = rest if first == "diagonal" else kind
        signs = torch.randn(side).sign() if name in SIGNED else 1
        values = (SPECTRA[name](side, number.eps) * signs).to(device)
        if first == "diagonal":
            x.zero_().diagonal().copy_(values)
        else:
            left, right = (torch.linalg.qr(torch.randn(n, side, dtype=wide, device=device)).Q for n in (rows, columns))
            x = left * values @ (left if hermitian else right).mH
    elif kind in ("zero", "ones", "identity"):
        x.fill_(kind == "ones").diagonal().fill_(kind != "zero")
    elif kind == "banded":
        x = x.tril(3).triu(-3)
    elif kind == "graded":
        x *= (number.eps ** (_line(rows)[:, None] + _line(columns))).to(device)
    elif kind == "wilkinson":
        x = torch.ones_like(x).tril(1).triu(-1)
        x.diagonal().copy_((_line(side) - 0.5).abs() * (side - 1))
    elif kind == "zero columns":
        x[::3], x[:, ::3] = 0, 0
    return ((x + x.mH) / 2 if hermitian else x).to(dtype)


def ratios(name, a, library, **where):
    found = getattr(library, name)(a, **where)
    if library is fg.linalg:  # cuSOLVER's may be out of order by a rounding
        assert (found.eigenvalues.diff() >= 0).all() if name == "eigh" else (found.S.diff() <= 0).all()
        assert name == "eigh" or (found.S >= 0).all()
    return (residuals.eigh_ratios if name == "eigh" else residuals.svd_ratios)(a, *found)


def check(name, a, **where):
    """Gives the monitor's row."""
    before = a.clone()
    found, (row,) = routed(lambda: ratios(name, a, fg.linalg, **where))
    assert same_bits(a, before)
    for ours, torchs in zip(found, ratios(name, a, torch.linalg), strict=True):
        assert_as_good_as_torch(ours, torchs)
    return row


def sharp_eigenvalues(a):
    """eigh's values, corrected by their residuals. A cluster's vectors are mixed, so it is solved again as a whole."""
    wide = a.to(torch.promote_types(a.dtype, FP64))
    scale = 2.0 ** wide.abs().max().frexp().exponent.item()
    values, vectors = torch.linalg.eigh(wide := wide / scale)
    values, order = values.sort()
    vectors = vectors[:, order]
    errors = (vectors.mH @ (wide @ vectors - vectors * values)).cpu()
    values, found = values.cpu(), []
    for cluster in torch.arange(len(a)).tensor_split((values.diff() > 1e-9).nonzero()[:, 0] + 1):
        first, block = values[cluster[0]], errors[cluster][:, cluster]
        found.append(first + torch.linalg.eigvalsh((values[cluster] - first).diag() + (block + block.mH) / 2))
    return torch.cat(found).to(a.device) * scale


def check_values(a, **where):
    """Of eigvalsh. Gives the monitor's row."""
    before, exact = a.clone(), sharp_eigenvalues(a)
    found, (row,) = routed(lambda: fg.linalg.eigvalsh(a, **where))
    assert same_bits(a, before)
    assert (found.diff() >= 0).all()
    assert_as_good_as_torch(*(residuals.values_ratio(x, exact) for x in (found, torch.linalg.eigvalsh(a))))
    return row
