"""Eigenvalues alone, by a two-stage reduction: here to a band, in products, and by the back end from there on."""

import torch
from torch import Tensor

from finegemm.backends.panels import BANDWIDTH
from finegemm.linalg.job import Job
from finegemm.linalg.methods import Qr
from finegemm.linalg.spread import BlockCyclic, Spread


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
    three = torch.cat([v, w, v], 1)
    for part, rest in rests.items():
        facing = own = three.to(rest.device)
        if team.size > 1:
            facing = own[cyclic.owned(part, own.device)[cyclic.before(part, first) :] - first]
        job.updates[part].subtract(rest, own[:, : 2 * BANDWIDTH], facing[:, BANDWIDTH:].mH)


def _to_band(job: Job, a: Spread) -> Tensor:
    """Overwrites the matrix. Row j of the result has the band's column j, from the diagonal down."""
    team, side, width = job.team, a.rows, BANDWIDTH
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
        band[first : first + width] = columns.as_strided((width, width + 1), (width + 1, width))
    return band[:side]


def eigenvalues(job: Job, a: Spread) -> Tensor:
    """In rising order, on the home device. It overwrites the matrix, which is Hermitian with entries up to about 1."""
    job.route = f"a band of {BANDWIDTH}"
    return job.team.agreed(next(iter(job.updates.values())).kernels.band_eigenvalues(_to_band(job, a)))
