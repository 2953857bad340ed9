"""The one algorithm of LU, Cholesky and QR: right-looking, over block-cyclic columns, looking one panel ahead.

Each part has two streams. In the urgent one the next panel is updated, factored and sent, while the bulk of the
trailing update runs in the other. The panels' messages are double-buffered.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from finegemm.base.options import Settings
from finegemm.linalg import config
from finegemm.linalg.methods import Message, Worker, sizes_of
from finegemm.linalg.spread import Span, Spread
from finegemm.linalg.streams import current_stream, side_stream
from finegemm.linalg.teams import Team

Chosen = TypeVar("Chosen", bound=Worker)
Listener = Callable[[Worker, Span, Message], None]  # gets each panel on each part, in the bulk stream


def _message(worker: Worker, span: Span, in_place: bool, buffer: Tensor) -> tuple[Tensor, Message]:
    """Its bytes, and its tensors."""
    outline = worker.outline(worker.matrix.rows - span.first, span.width)
    sizes = sizes_of(outline, in_place)
    used = buffer[: sum(sizes)]
    return used, [
        part.view(dtype).view(shape) if len(part) else worker.matrix.view(span)[span.first :]
        for part, (shape, dtype) in zip(used.split(sizes), outline, strict=True)
    ]


def factor(
    team: Team, matrix: Spread, method: type[Chosen], settings: Settings, listener: Listener | None = None
) -> Chosen:
    """In place. Gives the home part's worker, which knows the rest of the result."""
    cyclic = matrix.cyclic
    workers = {part: method(matrix, part, settings, team.colocated(device)) for part, device in team.devices.items()}
    home = next(iter(workers.values()))
    spans = config.panels(method.METHOD, matrix.rows, cyclic)
    in_place = team.size == 1 and method.SENDS_THE_PANEL  # a lone part's panel needs no copy
    room = sum(sizes_of(home.outline(matrix.rows, spans[0].width), in_place)) if spans else 0
    buffers = [{p: torch.empty(room, dtype=torch.uint8, device=d) for p, d in team.devices.items()} for _ in range(2)]
    urgent, bulk = ({p: side_stream(d, p, first) for p, d in team.devices.items()} for first in (True, False))
    forks = [(streams[p], current_stream(d)) for streams in (urgent, bulk) for p, d in team.devices.items()]

    def step(span: Span, following: Span | None, buffer: dict[int, Tensor]) -> None:
        messages = {part: _message(worker, span, in_place, buffer[part]) for part, worker in workers.items()}
        if span.owner in workers:
            with urgent[span.owner].active():
                panel, message = matrix.view(span)[span.first :], messages[span.owner][1]
                workers[span.owner].factor(panel, message)
                if method.SENDS_THE_PANEL and not in_place:
                    message[0].copy_(panel)
        team.broadcast(span.owner, {part: message[0] for part, message in messages.items()}, urgent)

        for part in sorted(workers, key=lambda part: not following or part != following.owner):
            worker, message, rest = workers[part], messages[part][1], span.end
            urgent[part].wait_for(bulk[part])  # the last step's updates are done, and its buffer is free
            bulk[part].wait_for(urgent[part])  # the message is there
            if following and following.owner == part:
                with urgent[part].active():
                    worker.update(span, message, rest, following.end)
                rest = following.end
            with bulk[part].active():
                if cyclic.before(part, rest) < cyclic.share(part):
                    worker.update(span, message, rest, cyclic.columns)
                worker.finish(span, message)
                if listener:
                    listener(worker, span, message)

    for side, current in forks:
        side.wait_for(current)
    try:
        for index, span in enumerate(spans):
            step(span, spans[index + 1] if index + 1 < len(spans) else None, buffers[index % 2])
    finally:  # also after an error, or memory would be reused while the streams still write it
        for side, current in forks:
            current.wait_for(side)
    return home


def diagonal_of(team: Team, matrix: Spread) -> Tensor:
    """On the home device of every process."""
    if team.size == 1:
        return matrix.shares[0].diagonal()
    cyclic, diagonals = matrix.cyclic._replace(columns=min(matrix.rows, matrix.cyclic.columns)), {}
    for part, share in matrix.shares.items():
        owned = cyclic.owned(part, share.device)
        diagonals[part] = share[owned, torch.arange(len(owned), device=share.device)]
    return team.joined(cyclic, diagonals)


def first_of(failures: Tensor) -> Tensor:
    """LAPACK's info: the first index, counted from 1, or 0."""
    index = failures.nonzero()[0, 0].item() + 1 if failures.any() else 0
    return torch.tensor(index, dtype=torch.int32, device="cpu")


def first_zero(team: Team, matrix: Spread) -> Tensor:
    return first_of(diagonal_of(team, matrix) == 0)
