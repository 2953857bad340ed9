"""Hermitian eigenproblems by a two-stage reduction: to a band in products, and on by the back end's bulge chasing."""

import torch
from torch import Tensor

from finegemm.backends.panels import BANDWIDTH, NEGLIGIBLE
from finegemm.base.integers import ceil_div
from finegemm.linalg import tridiagonal
from finegemm.linalg.algebra import Algebra
from finegemm.linalg.job import Job
from finegemm.linalg.methods import Qr
from finegemm.linalg.spread import BlockCyclic, Spread

BATCHES = 32  # in which the chase's reflectors are multiplied out; each takes under half a matrix of memory
DITHERED_SIZE = 1 / 16  # of the largest row's: the bias of smaller rows does not show, and a grading is kept


def _columns(job: Job, a: Spread, first: int, out: Tensor) -> None:
    """The next few, from the diagonal down. They are read as rows, of which every part has a piece."""
    rows = {part: share[first : first + BANDWIDTH].mH for part, share in a.shares.items()}
    columns = job.team.joined(a.cyclic, rows)[first:]
    out[: len(columns), : columns.shape[1]] = columns


def _reflect(job: Job, a: Spread, v: Tensor, t: Tensor) -> None:
    """The matrix's last len(v) rows and columns become Q^H A Q = A - V W^H - W V^H, for Q = I - V T V^H."""
    team, cyclic, first, vt = job.team, a.cyclic, a.rows - len(v), v @ t
    rests = {part: a.columns(part, first, a.rows)[first:] for part in a.shares}
    images = {part: job.updates[part].product(rest.mH, vt.to(rest.device)) for part, rest in rests.items()}
    if team.size == 1:
        image = images[0]
    else:
        padded = {part: torch.nn.functional.pad(x, (0, 0, cyclic.before(part, first), 0)) for part, x in images.items()}
        image = team.joined(cyclic, padded)[first:]
    w = image.addmm_(v, vt.mH @ image, alpha=-0.5)
    three, width = torch.cat([v, w, v], 1), len(t)
    for part, rest in rests.items():
        facing = own = three.to(rest.device)
        if team.size > 1:
            facing = own[cyclic.owned(part, own.device)[cyclic.before(part, first) :] - first]
        job.updates[part].subtract(rest, own[:, : 2 * width], facing[:, width:].mH)


def _to_band(job: Job, a: Spread, taus: Tensor | None = None) -> Tensor:
    """Overwrites the matrix. Row j of the result has the band's column j, from the diagonal down.

    With `taus`, a lone part keeps the reflectors below the band, as geqrf would.
    """
    team, side, width, job.route = job.team, a.rows, BANDWIDTH, f"a band of {BANDWIDTH}"
    columns = torch.empty(side + 2 * width, width, dtype=a.dtype, device=team.home)
    band = columns.new_empty(side + width, width + 1)
    qr = Qr(Spread(len(columns), BlockCyclic(width, width, 1), a.dtype, {0: columns}), 0, job.settings, 1)
    v, t, tau = (columns.new_empty(shape) for shape, _ in qr.outline(len(columns), width))
    for first in range(0, side, width):
        below = side - first - width
        if below < width:  # zeros make the last panels square
            columns[: 2 * width].zero_()
        _columns(job, a, first, columns)
        if below > 0:
            panel = columns[width : width + max(below, width)]
            qr.factor(panel, [v[: len(panel)], t, tau])
            _reflect(job, a, team.agreed(v[:below]), team.agreed(t))
            if taus is not None:
                a.shares[0][first + width :, first : first + width], taus[first : first + width] = v[:below], tau
        band[first : first + width] = columns.as_strided((width, width + 1), (width + 1, width))
    return band[:side]


def _dither(algebra: Algebra, a: Spread) -> None:
    """A random reflection of the large, dense rows and columns, after which none of their entries are alike.

    Long sums of like terms round with a bias, and without the vectors no refinement could undo that.
    """
    sizes = algebra.norms(a)
    if (mixed := (algebra.norms(a, 0) > BANDWIDTH) & (sizes > DITHERED_SIZE * sizes.max())).any():
        v = algebra.probes(a.rows, 1).mul_(mixed.to(algebra.team.home)[:, None])
        _reflect(algebra.job, a, v, 2 / (v.conj() * v).sum(0, keepdim=True))


def eigenvalues(algebra: Algebra, a: Spread) -> Tensor:
    """In rising order, on the home device. It overwrites the matrix, which is Hermitian with entries up to about 1."""
    _dither(algebra, a)
    kernels = next(iter(algebra.job.updates.values())).kernels
    return algebra.team.agreed(kernels.band_eigenvalues(_to_band(algebra.job, a)))


def _multiplied_out(packed: Tensor) -> Tensor:
    """The unitary matrices of blocks of reflectors, in which each starts one row below the one before."""
    count, width, _ = packed.shape
    vt = packed.new_zeros(count, width, 2 * width)
    vt.as_strided(packed.shape, (2 * width**2, 2 * width + 1, 1)).copy_(packed)[..., 0] = 1
    scaled = packed[..., :1] * vt.conj()
    weights = torch.linalg.solve_triangular(scaled @ vt.mT, scaled, upper=True, unitriangular=True)
    return torch.baddbmm(torch.eye(2 * width, dtype=vt.dtype, device=vt.device), vt.mT, weights, alpha=-1)


def _undo_chase(reflectors: Tensor, z: Tensor) -> Tensor:
    """Multiplies z by all of them. After its first row come strips of BANDWIDTH rows, the last of them zeros.

    Block (g, k) is step k of the g-th BANDWIDTH sweeps, and acts on the strips g + k and g + k + 1. It must follow the
    blocks (g, k - 1) and (g + 1, k). So the blocks with one g - k make a wavefront, which is one batched product.
    """
    width, strips, other = BANDWIDTH, len(reflectors) // BANDWIDTH, z.clone()
    blocks = reflectors.view(strips, width, strips, width).transpose(1, 2)
    for batch in torch.arange(1 - strips, strips, device="cpu").chunk(BATCHES):
        fronts = {i: blocks.diagonal(i).permute(2, 0, 1)[: ceil_div(strips - abs(i), 2)] for i in batch.tolist()}
        unitaries = _multiplied_out(torch.cat([*fronts.values()])).to(z.dtype).split([*map(len, fronts.values())])
        for i, unitary in zip(fronts, unitaries, strict=True):
            top = 1 + abs(i) * width
            source, target = (x[top:][: len(unitary) * 2 * width].unflatten(0, (-1, 2 * width)) for x in (z, other))
            torch.bmm(unitary, source, out=target)
            if i > 0:  # that strip is finished
                other[top - width : top] = z[top - width : top]
            z, other = other, z
    return z


def eigenpairs(algebra: Algebra, a: Spread) -> tuple[Tensor, Spread]:
    """As `eigenvalues`, for a lone part, with the values on the host."""
    job, side, room, whole = algebra.job, a.rows, ceil_div(a.rows, BANDWIDTH) * BANDWIDTH, a.shares[0]
    reflectors = whole.new_zeros(room, room, dtype=torch.promote_types(a.dtype, torch.float64))
    band = _to_band(job, a, taus := whole.new_empty(side))
    diagonal, beside = job.updates[0].kernels.chase_bulges(band, reflectors).unbind(1)
    values, real = tridiagonal.eigenpairs(job.updates[0], diagonal.real, beside.abs(), a.dtype.to_real())
    phases = beside.where(beside.abs() > NEGLIGIBLE, 1).sgn()[:-1].cumprod(0)  # that made `beside` positive
    z = whole.new_zeros(1 + room + BANDWIDTH, side)
    z[:side] = real
    z[1:side] *= phases.to(a.dtype)[:, None]
    del real
    z = _undo_chase(reflectors, z)[:side]
    if (count := side - BANDWIDTH) > 0:
        packed = Spread(count, algebra.cyclic(count), a.dtype, {0: whole[BANDWIDTH:, :count]})
        algebra.reflect(packed, taus[:count], a._replace(rows=count, shares={0: z[BANDWIDTH:]}))
    return values.to(a.dtype.to_real()).cpu(), a._replace(shares={0: z})
