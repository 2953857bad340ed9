"""The one algorithm of LU, Cholesky and QR: right-looking, over block-cyclic columns, looking one panel ahead.

Each part has two lanes. In the urgent one the next panel is updated, factored and sent, while the bulk of the update
runs in the other. Messages take turns in two buffers.
"""

from typing import TypeVar

import torch
from torch import Tensor

from finegemm.base.options import Settings
from finegemm.linalg import plan
from finegemm.linalg.lanes import current_lane, side_lane
from finegemm.linalg.methods import Message, Worker, sizes_of
from finegemm.linalg.spread import Run, Spread
from finegemm.linalg.teams import Team

Chosen = TypeVar("Chosen", bound=Worker)


def _message(worker: Worker, run: Run, in_place: bool, buffer: Tensor) -> tuple[Tensor, Message]:
    """Its bytes, and its tensors."""
    outline = worker.outline(worker.matrix.rows - run.first, run.width)
    sizes = sizes_of(outline, in_place)
    used = buffer[: sum(sizes)]
    return used, [
        part.view(dtype).view(shape) if len(part) else worker.matrix.view(run)[run.first :]
        for part, (shape, dtype) in zip(used.split(sizes), outline, strict=True)
    ]


def factor(team: Team, matrix: Spread, method: type[Chosen], settings: Settings) -> Chosen:
    """In place. Gives the home part's worker, which knows the rest of the result."""
    dealing = matrix.dealing
    workers = {part: method(matrix, part, settings, team.sharers(device)) for part, device in team.devices.items()}
    home = next(iter(workers.values()))
    runs = plan.panels(method.METHOD, matrix.rows, dealing)
    in_place = team.size == 1 and method.SENDS_THE_PANEL  # a lone part's panel needs no copy
    room = sum(sizes_of(home.outline(matrix.rows, runs[0].width), in_place)) if runs else 0
    buffers = [{p: torch.empty(room, dtype=torch.uint8, device=d) for p, d in team.devices.items()} for _ in range(2)]
    urgent, bulk = ({p: side_lane(d, p, first) for p, d in team.devices.items()} for first in (True, False))
    sides = [(lanes[part], current_lane(device)) for lanes in (urgent, bulk) for part, device in team.devices.items()]

    def step(run: Run, following: Run | None, buffer: dict[int, Tensor]) -> None:
        messages = {part: _message(worker, run, in_place, buffer[part]) for part, worker in workers.items()}
        if run.owner in workers:
            with urgent[run.owner].active():
                panel, message = matrix.view(run)[run.first :], messages[run.owner][1]
                workers[run.owner].factor(panel, message)
                if method.SENDS_THE_PANEL and not in_place:
                    message[0].copy_(panel)
        team.broadcast(run.owner, {part: message[0] for part, message in messages.items()}, urgent)

        for part in sorted(workers, key=lambda part: not following or part != following.owner):
            worker, message, rest = workers[part], messages[part][1], run.end
            urgent[part].follow(bulk[part])  # the last step's updates are done, and its buffer is free
            bulk[part].follow(urgent[part])  # the message is there
            if following and following.owner == part:
                with urgent[part].active():
                    worker.update(run, message, rest, following.end)
                rest = following.end
            with bulk[part].active():
                if dealing.before(part, rest) < dealing.share(part):
                    worker.update(run, message, rest, dealing.columns)
                worker.finish(run, message)

    for side, current in sides:
        side.follow(current)
    try:
        for index, run in enumerate(runs):
            step(run, runs[index + 1] if index + 1 < len(runs) else None, buffers[index % 2])
    finally:  # also after an error, or memory would be reused while the lanes still write it
        for side, current in sides:
            current.follow(side)
    return home


def diagonal_of(team: Team, matrix: Spread) -> Tensor:
    """On the home device of every process."""
    if team.size == 1:
        return matrix.shares[0].diagonal()
    dealing, diagonals = matrix.dealing._replace(columns=min(matrix.rows, matrix.dealing.columns)), {}
    for part, share in matrix.shares.items():
        owned = dealing.owned(part, share.device)
        diagonals[part] = share[owned, torch.arange(len(owned), device=share.device)]
    return team.joined(dealing, diagonals)
