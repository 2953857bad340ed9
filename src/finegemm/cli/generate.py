"""`finegemm generate`."""

import contextlib
import gc
import importlib
import sys
from functools import partial
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn
from torch import Tensor

from finegemm.base.optional import need
from finegemm.bench.timing import TokenClock
from finegemm.cli import models
from finegemm.cli.console import Backend, Device, fail, read_text, running_on
from finegemm.integrations.transformers import generation
from finegemm.integrations.transformers.api import load

Messages = list[dict[str, str]]


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource  # here, because Windows lacks it

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class _Printer(TokenClock):
    """A streamer that shows progress on a terminal until the first token, before which `generate` compiles."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__()
        self.text = need("transformers").TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        columns = SpinnerColumn(), "Reading the prompt, and compiling what is not cached", TimeElapsedColumn()
        stderr = Console(stderr=True)
        self.progress = Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal)
        self.progress.add_task("", total=None)

    def put(self, tokens: Tensor) -> None:
        if len(self.times) == 1 and self.progress.live.is_started:
            self.progress.stop()
        super().put(tokens)
        self.text.put(tokens)

    def end(self) -> None:
        self.text.end()


class _Speaker:
    def __init__(self, model: Any, tokenizer: Any, raw: bool, max_tokens: int, options: dict[str, Any]) -> None:
        self.model, self.tokenizer, self.max_tokens = model, tokenizer, max_tokens
        self.is_raw, self.positions = raw or not tokenizer.chat_template, generation.positions_of(model)
        padding = model.generation_config.pad_token_id or tokenizer.eos_token_id
        self.options = options | {"pad_token_id": padding, "num_beams": 1}

    def tokens(self, earlier: Messages, prompt: str) -> Tensor:
        if self.is_raw:
            return self.tokenizer(prompt, return_tensors="pt", verbose=False)["input_ids"]
        messages = [*earlier, {"role": "user", "content": prompt}]
        keywords = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": True}
        return self.tokenizer.apply_chat_template(messages, **keywords)["input_ids"]

    def misfit(self, tokens: Tensor) -> str | None:
        if 0 < (count := tokens.shape[1]) < self.positions:
            return None
        expected = f"fewer than the model's {self.positions} positions" if count else "at least one"
        return f"the prompt has {count} tokens; expected {expected}"

    def answer(self, tokens: Tensor) -> str:
        """Prints it too, and then the speed."""
        printer, device, length = _Printer(self.tokenizer), self.model.device, tokens.shape[1]
        options = self.options | {"max_new_tokens": min(self.max_tokens, self.positions - length), "streamer": printer}
        tokens = tokens.to(device)
        with models.plain_messages(), contextlib.nullcontext() if printer.progress.disable else printer.progress:
            new = generation.generate(self.model, tokens, attention_mask=torch.ones_like(tokens), **options)[0, length:]
        rate = f", then {1 / printer.seconds_each:.1f} tokens/s" if len(new) > 1 else ""
        memory = f"weights {models.megabytes(self.model)}, peak memory {_peak_bytes(device) / 1e6:.0f} MB on {device}"
        typer.echo(f"{len(new)} tokens: the first after {printer.seconds_to_first:.2f} s{rate}; {memory}", err=True)
        return self.tokenizer.decode(new, skip_special_tokens=True)

    def chat(self) -> None:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # which lets `input` edit lines
        typer.echo(f"Type a {'text to continue' if self.is_raw else 'message'}. Ctrl-D ends.", err=True)
        history: Messages = []
        while (prompt := _typed()) is not None:
            if misfit := self.misfit(self.tokens([], prompt)):
                typer.echo(f"finegemm: {misfit}", err=True)
                continue
            while (tokens := self.tokens(history, prompt)).shape[1] + self.max_tokens > self.positions and history:
                typer.echo("finegemm: the chat is too long for the model, so it forgets the oldest turn", err=True)
                del history[:2]
            turn = {"role": "user", "content": prompt}, {"role": "assistant", "content": self.answer(tokens)}
            history += () if self.is_raw else turn


def _typed() -> str | None:
    """The next line that is not blank."""
    try:
        while not (line := input("> ").strip()):
            pass
    except EOFError:
        typer.echo(err=True)
        return None
    return line


def _is_typed() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def _piped() -> str:
    if not (text := read_text("standard input", sys.stdin.buffer.read() if sys.stdin else b"")):
        fail("there is no prompt; pass one, or pipe it in")
    return text


def generate(
    context: typer.Context,
    model: Annotated[str, typer.Option(help=models.SOURCE)],
    prompt: Annotated[
        str | None,
        typer.Argument(help="The text to answer or to continue.", show_default="a chat, or standard input"),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0,
    seed: Annotated[int, typer.Option(help="For a temperature above 0.")] = 0,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text, even if the model has a chat template.")
    ] = False,
    no_compile: Annotated[
        bool, typer.Option("--no-compile", help="On a GPU, start sooner and decode more slowly.")
    ] = False,
    format: models.Format = None,
    block: models.Block = None,
    skip: models.Skip = None,
    device: Device = None,
    backend: Backend = None,
) -> None:
    """Stream text from a quantised language model, or chat with it, and report its speed and memory."""
    context.call_on_close(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(200_000)  # the objects that importing and compiling make would keep the collector busy for seconds
    place = context.with_resource(running_on(device, backend))
    rounding = models.rounding(format, block, skip)
    if prompt is None and not _is_typed():
        prompt = _piped()
    with models.plain_messages():
        network = load(model, device=place, dtype=torch.bfloat16, **rounding)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    options = sampling | {"disable_compile": no_compile}
    speaker = _Speaker(network, models.tokenizer_of(network, model), raw, max_tokens, options)
    torch.manual_seed(seed)
    if prompt is None:
        return speaker.chat()
    if misfit := speaker.misfit(tokens := speaker.tokens([], prompt)):
        fail(misfit)
    speaker.answer(tokens)
