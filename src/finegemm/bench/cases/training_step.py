"""A whole training step of one of transformers' own models, eager and with AdamW, beside the same in BF16.

A kind is "step", the model and a recipe; or "lora", the model and the format of its frozen weights. A shape is the
decoder layers, the sequences and their tokens.
"""

import statistics
import time
from functools import partial
from typing import Any

import torch
from torch import Tensor

import finegemm as fg
from finegemm.base.optional import need
from finegemm.bench.cases import model as models
from finegemm.bench.cases.training import BF16, relative_error
from finegemm.bench.ceilings import ceilings
from finegemm.bench.contenders import fault
from finegemm.bench.results import OURS, Result
from finegemm.bench.suites import Case

WORKS = "step", "lora"
STEPS = 5  # that are timed
LORA_RANK = 16
TOLERANCE = 0.5  # of the gradients' norm. The roundings of eight random layers come to about half of that


def _model(case: Case, device: torch.device, converts: bool) -> Any:
    work, name, choice = case.kind.split()
    model = models.random_model(name, device, num_hidden_layers=case.shape[0], use_cache=False)
    if work == "step":
        return (fg.convert(model, training=True, recipe=choice) if converts else model).train()
    model, peft = fg.convert(model, format=choice) if converts else model, need("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear")).train()


def _fuse_norms(model: Any) -> None:
    """As `convert` does, so that this peer shows what FP8 alone gains."""

    def forward(norm: Any, x: Tensor) -> Tensor:
        return norm.weight * torch.rms_norm(x, x.shape[-1:], None, norm.variance_epsilon)

    for module in model.modules():
        if hasattr(module, "variance_epsilon"):
            module.forward = partial(forward, module)


def _flops_and_bytes(model: Any, tokens: int) -> tuple[int, int]:
    """Of the converted layers' products, and of the FP8 weights that those read."""
    layers = [x for x in model.modules() if isinstance(x, fg.nn.Linear)]
    values = sum((2 + x.trainable) * x.in_features * x.out_features for x in layers)
    return 2 * tokens * values, values


class _Run:
    def __init__(self, model: Any, shape: tuple[int, ...]) -> None:
        tokens = torch.randint(model.config.vocab_size, shape[1:], generator=torch.Generator().manual_seed(0))
        self.model, self.tokens = model, tokens.to(model.device)
        self.learning = {name: x for name, x in model.named_parameters() if x.requires_grad}
        self.optimizer = torch.optim.AdamW(self.learning.values(), 1e-5, fused=True)

    def _backward(self) -> None:
        self.optimizer.zero_grad()
        self.model(input_ids=self.tokens, labels=self.tokens).loss.backward()

    def first_gradients(self) -> Tensor:
        """Of the first decoder layer, which every product leads to."""
        self._backward()
        return torch.cat([x.grad.flatten().cpu() for name, x in self.learning.items() if ".layers.0." in name])

    def seconds(self) -> float:
        wait = torch.cuda.synchronize if self.tokens.is_cuda else torch.cpu.synchronize
        wait(self.tokens.device)
        start = time.perf_counter()
        self._backward()
        self.optimizer.step()
        wait(self.tokens.device)
        return time.perf_counter() - start

    def measured(self) -> tuple[float, int]:
        """A step's microseconds, and the most bytes that a GPU held."""
        self.seconds()  # it makes the optimiser's state
        if self.tokens.is_cuda:
            torch.cuda.reset_peak_memory_stats(self.tokens.device)
        us = round(statistics.median(self.seconds() for _ in range(STEPS)) * 1e6, 3)
        return us, torch.cuda.max_memory_allocated(self.tokens.device) if self.tokens.is_cuda else 0


def measure(case: Case, device: torch.device) -> Result:
    """One model after the other, since both might not fit."""
    run = _Run(_model(case, device, converts=False), case.shape)
    expected, found = run.first_gradients(), {BF16: run.measured()}
    _fuse_norms(run.model)
    found[f"{BF16}, fused norms"] = run.measured()
    del run
    models.free_the_last_model()

    run = _Run(_model(case, device, converts=True), case.shape)
    flops, size = _flops_and_bytes(run.model, run.tokens.numel())
    gradients = run.first_gradients()
    if not (reason := fault(OURS, lambda: relative_error([gradients], [expected], TOLERANCE))):
        found[OURS] = run.measured()
    del run
    models.free_the_last_model()

    floor_us = round(ceilings(device, size).floor(case.kind, flops, size) * 1e6, 3)
    us, peaks = {name: {"plain": x[0]} for name, x in found.items()}, {name: x[1] for name, x in found.items() if x[1]}
    left_out = {OURS: reason} if reason else {}
    return Result(case.suite, case.kind, list(case.shape), "model.forward", flops, size, floor_us, us, left_out, peaks)
