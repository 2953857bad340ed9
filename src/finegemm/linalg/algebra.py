"""Products, solves and QR on whole spread matrices, for the algorithms that are made of those.

Matrices with as many columns are spread alike, so their shares can be combined element by element.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from finegemm.linalg import config, sweeps, triangles
from finegemm.linalg.job import Job
from finegemm.linalg.lookahead import diagonal_of
from finegemm.linalg.methods import Cholesky, Qr
from finegemm.linalg.spread import BlockCyclic, Spread

SEED = 0x5EED_F1E6


def together(*matrices: Spread) -> Iterator[tuple[Tensor, ...]]:
    """Each part's shares of them."""
    return zip(*(matrix.shares.values() for matrix in matrices), strict=True)


def scale(matrix: Spread, factor: float) -> None:
    for share in matrix.shares.values():
        share.mul_(factor)


def add(target: Spread, term: Spread, factor: float = 1) -> Spread:
    """In place."""
    for share, other in together(target, term):
        share.add_(other, alpha=factor)
    return target


class Algebra:
    def __init__(self, job: Job) -> None:
        self.job, self.team = job, job.team
        self._generators: dict[int, torch.Generator] = {}

    def cyclic(self, columns: int) -> BlockCyclic:
        return BlockCyclic(columns, config.block_for("qr", columns, columns, self.team.size), self.team.size)

    def blank(self, rows: int, columns: int) -> Spread:
        return self.team.blank(rows, self.cyclic(columns), self.job.dtype)

    def identity(self, rows: int, columns: int) -> Spread:
        self.add_to_diagonal(eye := self.blank(rows, columns).map(Tensor.zero_), 1)
        return eye

    def _generator(self, part: int) -> torch.Generator:
        """Each call draws the same numbers, and leaves torch's own generators alone."""
        if part not in self._generators:
            self._generators[part] = torch.Generator(self.team.devices[part]).manual_seed(SEED + part)
        return self._generators[part]

    def random(self, rows: int, columns: int) -> Spread:
        matrix = self.blank(rows, columns)
        for part, share in matrix.shares.items():
            share.normal_(generator=self._generator(part))
        return matrix

    def probes(self, rows: int, count: int) -> Tensor:
        """Random vectors on the home device, the same in every process."""
        team, generator = self.team, self._generator(next(iter(self.team.devices)))
        return team.agreed(torch.randn(rows, count, dtype=self.job.dtype, device=team.home, generator=generator))

    def spread(self, x: Tensor, adjoint: bool = False) -> Spread:
        """A copy of an argument, or of its adjoint."""
        return self.team.spread(x, self.cyclic(x.shape[not adjoint]).block, adjoint)

    def lend(self, x: Tensor) -> Spread:
        """An argument, only to be read."""
        return self.team.lend(x, self.cyclic(x.shape[1]).block)

    def gathered(self, matrix: Spread) -> Tensor:
        """All of it, on every process's home device."""
        return self.team.joined(matrix.cyclic, {part: share.mT for part, share in matrix.shares.items()}).mT

    def scattered(self, x: Tensor) -> Spread:
        """The first process's x."""
        x, cyclic = self.team.agreed(x), self.cyclic(x.shape[1])
        if self.team.size == 1:
            return Spread(len(x), cyclic, x.dtype, {0: x})
        shares = {part: x[:, cyclic.owned(part, x.device)].to(d) for part, d in self.team.devices.items()}
        return Spread(len(x), cyclic, x.dtype, shares)

    def adjoint(self, matrix: Spread) -> Spread:
        """Only to be read, since a lone part gets a view."""
        cyclic = self.cyclic(matrix.rows)
        if self.team.size == 1:
            return Spread(matrix.cyclic.columns, cyclic, matrix.dtype, {0: matrix.shares[0].mH})
        return self.team.redistributed(matrix, cyclic, adjoint=True)

    def columns(self, sources: list[Spread], picks: Tensor) -> Spread:
        """Those columns of the sources side by side, whose numbers are on the host."""
        if self.team.size == len(sources) == 1:
            picked = sources[0].shares[0].index_select(1, picks.to(self.team.home))
            return sources[0]._replace(cyclic=self.cyclic(len(picks)), shares={0: picked})
        result, start = self.blank(sources[0].rows, len(picks)), 0
        wanted = {part: picks[result.cyclic.owned(part, picks.device)] for part in result.shares}
        for source in sources:
            for span in source.cyclic.spans():
                first, end = start + span.first, start + span.end
                if ((first <= picks) & (picks < end)).any():
                    for part, panel in self.team.fetched(source, span).items():
                        (places,) = ((first <= wanted[part]) & (wanted[part] < end)).nonzero(as_tuple=True)
                        result.shares[part][:, places] = panel[:, wanted[part][places] - first]
            start += source.cyclic.columns
        return result

    def side_by_side(self, left: Spread, right: Spread) -> Spread:
        count = left.cyclic.columns + right.cyclic.columns
        if self.team.size == 1:
            return left._replace(cyclic=self.cyclic(count), shares={0: torch.cat([left.shares[0], right.shares[0]], 1)})
        return self.columns([left, right], torch.arange(count, device="cpu"))

    def norms(self, matrix: Spread, order: float = 2) -> Tensor:
        """Of the columns, on the host."""
        norms = {part: torch.linalg.vector_norm(share, order, 0) for part, share in matrix.shares.items()}
        return self.team.joined(matrix.cyclic, norms).cpu()

    def diagonal(self, matrix: Spread) -> Tensor:
        """On the host."""
        return diagonal_of(self.team, matrix).to("cpu", copy=True)

    def is_diagonal(self, matrix: Spread) -> bool:
        return bool((self.norms(matrix, 0) == (self.diagonal(matrix) != 0)).all())

    def add_to_diagonal(self, matrix: Spread, value: float | Tensor) -> None:
        for span in matrix.cyclic.spans(min(matrix.rows, matrix.cyclic.columns)):
            if span.owner in matrix.shares:
                own = matrix.view(span).diagonal(-span.first)
                own.add_(value[span.first : span.end].to(own.device) if isinstance(value, Tensor) else value)

    def mirror(self, matrix: Spread) -> None:
        """Makes it Hermitian, from its lower triangle."""
        cyclic = matrix.cyclic
        for span in cyclic.spans():
            for part, below in self.team.fetched(matrix, span, slice(span.end, None)).items():
                start = cyclic.before(part, span.end)
                facing = below if cyclic.parts == 1 else below[cyclic.owned(part, below.device)[start:] - span.end]
                matrix.shares[part][span.first : span.end, start:] = facing.mH
            if span.owner in matrix.shares:
                square = matrix.view(span)[span.first : span.end].tril_()
                square.add_(square.tril(-1).mH)
                if square.is_complex():
                    square.diagonal().imag.zero_()

    def symmetrize(self, matrix: Spread) -> None:
        """Keeps its Hermitian part."""
        for share, flipped in together(matrix, self.adjoint(matrix)):
            torch.div(share + flipped, 2, out=share)

    def inner(self, a: Spread, b: Spread) -> Spread:
        """a.mH @ b."""
        if self.team.size == 1:
            product = self.job.updates[0].product(a.shares[0].mH, b.shares[0])
            return b._replace(rows=len(product), shares={0: product})
        result = self.team.blank(a.cyclic.columns, b.cyclic, b.dtype)
        for span in a.cyclic.spans():
            for part, panel in self.team.fetched(a, span).items():
                result.shares[part][span.first : span.end] = self.job.updates[part].product(panel.mH, b.shares[part])
        return result

    def subtract_lower_inner(self, result: Spread, a: Spread, b: Spread) -> None:
        """result -= a.mH @ b, in about half the time. Above the diagonal it may get anything."""
        if self.team.size == 1:
            triangles.subtract_lower_part(self.job.updates[0], a.shares[0].mH, b.shares[0], result.shares[0])
            return
        for span in a.cyclic.spans():
            for part, panel in self.team.fetched(a, span).items():
                rows = result.columns(part, 0, span.end)[span.first : span.end]
                self.job.updates[part].subtract(rows, panel.mH, b.columns(part, 0, span.end))

    def hermitian_inner(self, a: Spread, b: Spread) -> Spread:
        """a.mH @ b, which is known to be Hermitian."""
        result = self.team.blank(a.cyclic.columns, b.cyclic, b.dtype).map(Tensor.zero_)
        self.subtract_lower_inner(result, a, b)
        self.mirror(result.map(Tensor.neg_))
        return result

    def gram_of_lower(self, lower: Spread) -> Spread:
        """lower.mH @ lower, which has zeros above its diagonal, and is changed for a while.

        The diagonal's terms come last, since every term after a dominant one would round at its size.
        """
        diagonal = diagonal_of(self.team, lower).clone()
        self.add_to_diagonal(lower, -diagonal)
        if self.team.size > 1:
            result = self.hermitian_inner(lower, lower)
        else:
            result = self.blank(lower.rows, lower.rows).map(Tensor.zero_)
            triangles.subtract_gram(self.job.updates[0], lower.shares[0], result.shares[0])
            result.map(Tensor.neg_)
        self.add_to_diagonal(lower, diagonal)
        for share, terms in together(result, lower):
            share.addcmul_(diagonal.conj().to(share.device)[:, None], terms)
        self.mirror(result)
        return result

    def times(self, a: Spread, b: Spread) -> Spread:
        return self.inner(self.adjoint(a), b)

    def cholesky(self, matrix: Spread) -> None:
        """In place."""
        self.job.factor_in_place(matrix, Cholesky)

    def substitute(
        self, matrix: Spread, sides: Spread, adjoint: bool = False, upper: bool = False, unit: bool = False
    ) -> None:
        """In place, with a triangle of the matrix or with its adjoint."""
        block = min(matrix.cyclic.block, config.WIDEST_SENT)
        sweeps.substitute(self.team, matrix, sides, block, upper, adjoint, unit, self.job.updates)

    def triangle_inverse(self, matrix: Spread, upper: bool, unit: bool) -> Spread:
        """The X for which triangle @ X - I is small."""
        x = self.identity(matrix.rows, matrix.rows)
        if self.team.size == 1:
            triangles.solve_for_triangle(self.job.updates[0], matrix.shares[0], upper, unit, x.shares[0])
        else:
            self.substitute(matrix, x, upper=upper, unit=unit)
        return x

    def substitute_to_hermitian(self, lower: Spread, sides: Spread) -> None:
        """With the adjoint of a well-conditioned triangle, for a solution that is known to be Hermitian."""
        if self.team.size == 1:
            triangles.solve_lower_part(self.job.updates[0], lower.shares[0].mH, sides.shares[0])
        else:
            self.substitute(lower, sides, adjoint=True)
        self.mirror(sides)

    def geqrf(self, matrix: Spread) -> Tensor:
        """In place. Gives tau."""
        return self.job.factor_in_place(matrix, Qr).tau

    def reflect(self, packed: Spread, tau: Tensor, sides: Spread, eye: bool = False) -> None:
        """Multiplies by Q, in place."""
        sweeps.reflect(self.team, packed, tau, sides, packed.cyclic.block, False, self.job.updates, eye)

    def q_of(self, packed: Spread, tau: Tensor, columns: int) -> Spread:
        self.reflect(packed, tau, q := self.identity(packed.rows, columns), eye=True)
        return q

    def r_of(self, packed: Spread, rows: int) -> Spread:
        """It may take over the memory."""
        r = packed.map(lambda share: share[:rows].clone()) if rows < packed.rows else packed
        for span in r.cyclic.spans():
            if span.owner in r.shares:
                r.view(span).triu_(-span.first)
        return r._replace(rows=rows)
