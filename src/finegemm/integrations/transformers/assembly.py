"""Makes a layer's matrices from pieces of a checkpoint's, without changing a bit of quantised ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from finegemm.base.formats import WHOLE, Format
from finegemm.integrations.transformers.routing import Piece
from finegemm.nn.weight import Weight

Matrix = list[Piece]  # one below the other


def _format_of(matrix: Matrix) -> Format | None:
    """None if its pieces cannot keep their scales in one matrix."""
    sources = [piece.source for piece in matrix]
    if (format := sources[0].format) is None or any(source.format != format for source in sources):
        return None
    if 1 < (height := format.block[0]) < WHOLE:
        starts = [x.rows.start if isinstance(x.rows, range) and x.rows.step == 1 else 1 for x in matrix]
        return None if any(edge % height for edge in (*starts, *(len(x.rows) for x in matrix[:-1]))) else format
    if len({(piece.source.name, piece.place) for piece in matrix}) == 1:
        return format
    if any(source.has_order for source in sources):
        return None
    if format.global_scale:
        parts = (source.parts.get("divisor") or source.parts["multiplier"] for source in sources)
        return format if len({x for part in parts for x in part.read().flatten().tolist()}) == 1 else None
    return format.in_blocks((1, format.block[1]))  # a scale for each tensor becomes one for each row


def common_format(matrices: Sequence[Matrix]) -> Format | None:
    formats = set(map(_format_of, matrices))
    return formats.pop() if len(formats) == 1 else None


def _rows(weight: Weight, rows: range | Tensor, format: Format) -> Weight:
    index = slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
    data, scales, height = weight.data[index], weight.scales, weight.format.block[0]
    if scales is None:
        return Weight(data)
    if height == WHOLE:
        scales = scales if format.block[0] == WHOLE else scales.expand(len(data), -1)
    elif isinstance(rows, range) and height > 1:
        scales = scales[rows.start // height : -(-rows.stop // height)]
    else:
        scales = scales[index]
    zero_points = None if weight.zero_points is None else weight.zero_points[index]
    return weight._replace(data=data, scales=scales, zero_points=zero_points, format=format)


def _below(weights: list[Weight]) -> Weight:
    parts = {name: [getattr(x, name) for x in weights] for name in ("data", "scales", "zero_points")}
    joined: dict[str, Any] = {name: torch.cat(x) for name, x in parts.items() if x[0] is not None}
    return weights[0]._replace(**joined)


def assembled(outline: Weight, matrices: Sequence[Matrix], dtype: torch.dtype, device: Any) -> Weight:
    """A matrix or a stack like the outline. Floats are cast to `dtype`, and quantised one matrix at a time."""
    last: dict[str, Weight] = {}  # a stack serves many matrices

    def read(piece: Piece) -> Weight:
        source, transposed, index, rows = piece
        if source.format is None:  # a view of the file, of which only these rows are then read
            weight = source.weight("cpu", transposed)
        else:
            if source.name not in last:
                last.clear()
                last[source.name] = source.weight(device, transposed)
            weight = last[source.name]
        return _rows(weight if index is None else weight.select(index), rows, outline.format)

    result = outline.map(lambda x: torch.empty(x.shape, dtype=x.dtype, device=device))
    for i, matrix in enumerate(matrices):
        weight = _below([read(piece) for piece in matrix]) if len(matrix) > 1 else read(matrix[0])
        weight = Weight(weight.data.to(device).to(dtype)) if weight.scales is None else weight
        (result.select(i) if result.data.ndim == 3 else result).fill(weight)
    return result
