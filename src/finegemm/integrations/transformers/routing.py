"""Where a checkpoint's tensors go in a model, by transformers' own renamings and conversions.

A conversion may stack, join, cut, transpose or permute. Scales cannot simply go through it too, as they have other
shapes. So it runs on probes, which number each tensor's rows and have few columns, and its result tells which rows
make each of the model's matrices.
"""

import bisect
import copy
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from finegemm.checkpoints.packings import Stored
from finegemm.nn.fused import FUSED, PROJECTIONS, joined, layout_of
from finegemm.nn.obstacles import is_conv1d

PROBE_COLUMNS = 4  # with two, interleaving them would not show
_SINGLE_EXPERT = re.compile(r"(.+)\.(\d+)\.(gate_proj|up_proj|down_proj)\.(weight|bias)")


def is_transposed(module: Module) -> bool:
    """Whether its float matrices are [K, N]."""
    return is_conv1d(module) or layout_of(module)[0]


def stand_in(model: Any, parameter: Callable[[str], Any], **others: Any) -> Any:
    """All that conversions ask of a model. They want to see its float parameters, which our layers have replaced."""
    return SimpleNamespace(config=model.config, get_parameter=parameter, **others)


class Piece(NamedTuple):
    """Some rows of a matrix in the checkpoint."""

    source: Stored
    transposed: bool
    place: int | None  # in a stack
    rows: range | Tensor


class Group:
    """Tensors of a checkpoint that together become one of the model's, or a few."""

    def __init__(self, target: str, converter: Any) -> None:
        self.target, self.converter = target, converter  # the first of the model's tensors
        self.sources: list[Stored] = []
        self.patterns: list[str] = []

    @property
    def is_renaming(self) -> bool:
        return self.converter is None and type(self) is Group

    @property
    def is_quantized(self) -> bool:
        return any(source.format for source in self.sources)

    @property
    def needs_us(self) -> bool:
        """transformers could not load it."""
        return self.is_quantized or type(self) is not Group

    def convert(self, tensors: Iterable[Tensor], model: Any) -> dict[str, Tensor]:
        """From a tensor for each source."""
        if self.converter is None:
            return {self.target: next(iter(tensors))}
        converter = copy.deepcopy(self.converter)
        for source, pattern, tensor in zip(self.sources, self.patterns, tensors, strict=True):
            converter.add_tensor(self.target, source.name, pattern, tensor)
        found = converter.convert(self.target, model=model, config=model.config)
        return {key: x[0] if isinstance(x, list) else x for key, x in found.items()}

    def fault(self, experts: int) -> str:
        """The likeliest reason why its tensors do not make the model's, which has at least so many experts."""
        numbered = [re.fullmatch(r"(.*\.)(\d+)(\.\D+)", source.name) for source in self.sources]
        if not self.is_renaming and all(numbered):
            kinds = dict.fromkeys((match[1], match[3]) for match in numbered if match)
            names = {source.name for source in self.sources}
            for number in range(max(experts, *(int(match[2]) + 1 for match in numbered if match))):
                for name in (f"{start}{number}{end}" for start, end in kinds):
                    if name not in names:
                        return f"{self.sources[0].parts['data'].file.parent}: no safetensors file has {name}"
        shapes = [source.shape for source in self.sources]
        odd = min(self.sources, key=lambda source: shapes.count(source.shape))
        return f"{odd} has shape {odd.shape}" + f", and comes with {len(shapes) - 1} more" * (len(shapes) > 1)


class SingleExperts(Group):
    """Experts that were stored one by one for a model whose own checkpoints have them in stacks, or under other names.

    llm-compressor writes Llama 4's so, and finegemm's first release wrote all so.
    """

    def __init__(self, target: str, experts: Module) -> None:
        super().__init__(target, None)
        self.transposed, self.interleaved = layout_of(experts)

    def convert(self, tensors: Iterable[Tensor], model: Any) -> dict[str, Tensor]:
        given = list(zip(self.patterns, tensors, strict=True))
        names = PROJECTIONS[:2] if FUSED[0] in self.target.rpartition(".")[2] else PROJECTIONS[2:]
        stacks = [torch.stack([x for pattern, x in given if pattern == name]) for name in names]
        stack = joined(stacks[0], stacks[1], self.interleaved) if len(stacks) == 2 else stacks[0]
        return {self.target: stack.mT if self.transposed and stack.ndim == 3 else stack}


def groups_of(
    stored: Mapping[str, Stored], model: Any, state: dict[str, Any], transforms: list[Any]
) -> tuple[dict[str, Group], list[Stored]]:
    """The groups by their targets, and the tensors that the model has no place for. `state` has its float tensors."""
    renamings = [x for x in transforms if isinstance(x, WeightRenaming)]
    converters = [x for x in transforms if isinstance(x, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    def place(name: str, converters: list[Any]) -> tuple[str | None, Any]:
        for chosen in (renamings, converters), ([], []):
            key, pattern = rename_source_key(name, *chosen, model.base_model_prefix, state)
            if key in state:
                return key, pattern
        return None, None

    groups: dict[str, Group] = {}
    unused = []
    for name in sorted(stored, key=dot_natural_key):
        (key, pattern), source, single = place(name, converters), stored[name], _SINGLE_EXPERT.fullmatch(name)
        if key:
            group = groups.setdefault(key, Group(key, by_pattern.get(pattern)))
            if source.is_upright and pattern is None and is_transposed(model.get_submodule(key.rpartition(".")[0])):
                source = source.for_transposed_floats()
        elif single:
            stack = f"{single[1]}.{FUSED[single[3] == 'down_proj']}{'_bias' * (single[4] == 'bias')}"
            if key := place(stack, [])[0]:
                group = groups.setdefault(key, SingleExperts(key, model.get_submodule(key.rpartition(".")[0])))
                pattern = single[3]
        if key:
            group.sources.append(source)
            group.patterns.append(pattern)
        else:
            unused.append(source)
    return groups, unused


def _upright(shape: Iterable[int], transposed: bool) -> tuple[int, ...]:
    *batch, rows, columns = shape
    return (*batch, columns, rows) if transposed else (*batch, rows, columns)


class Trace:
    """The rows of a group's sources, numbered one after the other."""

    def __init__(self, group: Group, transposed: bool) -> None:
        self.group, self.transposed = group, transposed
        self.shapes = [_upright(source.shape, transposed) for source in group.sources]
        self.starts = [0, *itertools.accumulate(math.prod(shape[:-1]) for shape in self.shapes)]

    def rows_of_results(self, model: Any) -> dict[str, Tensor] | None:
        """For each of the model's tensors, the numbers of its rows, [..., N]. None if they are not rows of ours."""

        def is_turned(key: str) -> bool:
            return is_transposed(model.get_submodule(key.rpartition(".")[0]))

        def outline(key: str) -> Any:
            rows = _upright(model.get_parameter(key).shape, is_turned(key))[:-1]
            shape = torch.Size(_upright((*rows, PROBE_COLUMNS), is_turned(key)))
            return SimpleNamespace(shape=shape, dtype=torch.int64)

        numbers = torch.arange(self.starts[-1] * PROBE_COLUMNS, device="cpu").view(-1, PROBE_COLUMNS)
        probes = (numbers[start:end] for start, end in itertools.pairwise(self.starts))
        probes = (x.view(*shape[:-1], PROBE_COLUMNS) for x, shape in zip(probes, self.shapes, strict=True))
        try:
            results = self.group.convert((x.mT if self.transposed else x for x in probes), stand_in(model, outline))
            found = {key: x.mT if is_turned(key) else x for key, x in results.items()}
            shapes = {key: _upright(model.get_parameter(key).shape, is_turned(key)) for key in found}
        except Exception:  # a conversion that needs the columns raises all kinds
            return None
        rows = {key: x[..., 0] // PROBE_COLUMNS for key, x in found.items()}
        for key, (*sides, columns) in shapes.items():
            is_whole = list(rows[key].shape) == sides and {shape[-1] for shape in self.shapes} == {columns}
            if not is_whole or not torch.equal(found[key], numbers[rows[key]]):
                return None
        return rows

    def pieces(self, numbers: Tensor) -> list[Piece]:
        """Of one matrix, from the numbers of its rows."""
        found = []
        while len(numbers):
            which = bisect.bisect_right(self.starts, first := int(numbers[0])) - 1
            *batch, height, _ = self.shapes[which]
            index = (first - self.starts[which]) // height
            rows = numbers - (self.starts[which] + index * height)
            count = int(((rows >= 0) & (rows < height)).cumprod(0).sum())
            rows, numbers = rows[:count], numbers[count:]
            step = max(int(rows[1] - rows[0]), 1) if count > 1 else 1
            run = range(int(rows[0]), int(rows[0]) + count * step, step)
            is_run = torch.equal(rows, torch.arange(run.start, run.stop, step, device="cpu"))
            source = self.group.sources[which]
            found.append(Piece(source, self.transposed, index if batch else None, run if is_run else rows))
        return found


def traced(group: Group, model: Any) -> tuple[Trace, dict[str, Tensor]] | None:
    """With the model's float modules in place."""
    if all(len(source.shape) in (2, 3) and 0 not in source.shape for source in group.sources):
        for transposed in False, True:
            if all(transposed in source.layouts for source in group.sources):
                trace = Trace(group, transposed)
                if rows := trace.rows_of_results(model):
                    return trace, rows
    return None
