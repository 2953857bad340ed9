"""A whole model of Qwen3's architecture with random weights, converted or left in BF16. Each layer is compiled."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

import finegemm as fg
from finegemm.bench.cases.training import BF16, relative_error
from finegemm.bench.contenders import Contender, in_each_mode
from finegemm.bench.results import OURS
from finegemm.bench.suites import Case
from finegemm.bench.timing import Call

# Qwen3-8B.
LAYERS, HIDDEN, INNER, HEADS, KEY_HEADS, HEAD_SIZE, VOCABULARY = 36, 4096, 12288, 32, 8, 128, 151936
# Of the logits' norm. Random weights pass the errors of all layers on.
TOLERANCE = 0.4


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * angles[0] + torch.cat((-second, first), -1) * angles[1]


class DecoderLayer(nn.Module):
    """Its projections are separate, as in transformers. Its cache ends with the new tokens."""

    keys: Tensor
    values: Tensor

    def __init__(self, batch: int, length: int, **kind: Any) -> None:
        super().__init__()
        self.q, self.k, self.v = (
            nn.Linear(HIDDEN, n * HEAD_SIZE, False, **kind) for n in (HEADS, KEY_HEADS, KEY_HEADS)
        )
        self.o, self.down = (nn.Linear(size, HIDDEN, False, **kind) for size in (HEADS * HEAD_SIZE, INNER))
        self.gate, self.up = (nn.Linear(HIDDEN, INNER, False, **kind) for _ in range(2))
        self.norms = nn.ModuleList(nn.RMSNorm(size, 1e-6, **kind) for size in (HIDDEN, HEAD_SIZE, HEAD_SIZE, HIDDEN))
        for name in "keys", "values":
            self.register_buffer(name, torch.randn(batch, KEY_HEADS, length, HEAD_SIZE, **kind))

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        normed, tokens = self.norms[0](x), x.shape[1]
        q, k, v = (layer(normed).unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        self.keys[:, :, -tokens:], self.values[:, :, -tokens:] = _rotated(self.norms[2](k), angles), v
        q = _rotated(self.norms[1](q), angles)
        attended = scaled_dot_product_attention(q, self.keys, self.values, is_causal=tokens > 1, enable_gqa=True)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        normed = self.norms[3](x)
        return x + self.down(silu(self.gate(normed)) * self.up(normed))


class Model(nn.Module):
    def __init__(self, batch: int, length: int, **kind: Any) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(VOCABULARY, HIDDEN, **kind), nn.RMSNorm(HIDDEN, 1e-6, **kind)
        self.layers = nn.ModuleList(DecoderLayer(batch, length, **kind) for _ in range(LAYERS))
        self.head = nn.Linear(HIDDEN, VOCABULARY, False, **kind)

    def forward(self, tokens: Tensor, angles: Tensor) -> Tensor:
        """The last token's logits."""
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, angles)
        return self.head(self.norm(x[:, -1]))


class Workload:
    """Sequences, their new tokens, and the tokens in their caches before those."""

    copies = 1

    def __init__(self, case: Case, device: torch.device, seconds: float) -> None:
        batch, tokens, cached = case.shape
        torch.manual_seed(0)
        plain = Model(batch, cached + tokens, device=device, dtype=torch.bfloat16).requires_grad_(False)
        # The copy shares the tensors, which conversion replaces but never changes.
        converted = fg.convert(copy.deepcopy(plain, {id(x): x for x in (*plain.parameters(), *plain.buffers())}))
        self.converted, self.plain = converted, plain
        if device.type == "cuda":
            torch.compiler.reset()
            for layer in *converted.layers, *plain.layers:
                layer.compile(fullgraph=True, dynamic=False)
        turns = torch.arange(cached, cached + tokens)[:, None] * 1e6 ** -torch.linspace(0, 1, HEAD_SIZE // 2).repeat(2)
        self.inputs = (
            torch.randint(VOCABULARY, (batch, tokens), device=device),
            torch.stack((turns.cos(), turns.sin())).to(device, torch.bfloat16),
        )
        in_layers = sum(x.numel() for x in plain.layers.parameters())
        self.flops = 2 * batch * (tokens * in_layers + HIDDEN * VOCABULARY)
        self.bytes = sum(x.nbytes for x in converted.buffers())


def contenders(work: Workload) -> list[Contender]:
    expected = work.plain(*work.inputs)

    def check(call: Call) -> float:
        return relative_error([call(0)], [expected], TOLERANCE)

    ours = in_each_mode(OURS, lambda i: work.converted(*work.inputs), check, expected.device)
    return [*ours, Contender(BF16, "plain", lambda i: work.plain(*work.inputs), check)]
