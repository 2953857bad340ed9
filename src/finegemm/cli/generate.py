"""`finegemm generate`."""

import sys
import time
from typing import Annotated, Any

import torch
import typer

from finegemm.base.optional import need
from finegemm.cli import models
from finegemm.cli.console import Backend, Device, fail, running_on
from finegemm.integrations.transformers.api import load


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource  # here, because Windows lacks it

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class _Timed:
    """A streamer that notes when each new token comes."""

    def __init__(self, streamer: Any) -> None:
        self.streamer, self.end = streamer, streamer.end
        self.times: list[float] = []  # the first is the prompt's

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.streamer.put(tokens)


def _tokens(tokenizer: Any, prompt: str, raw: bool) -> torch.Tensor:
    if raw or not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt")["input_ids"]
    messages = [{"role": "user", "content": prompt}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    return chat["input_ids"]


def generate(
    context: typer.Context,
    prompt: Annotated[str, typer.Argument(help="The text to answer or to continue.")],
    model: Annotated[str, typer.Option(help=models.SOURCE)],
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0,
    seed: Annotated[int, typer.Option(help="For a temperature above 0.")] = 0,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text, even if the model has a chat template.")
    ] = False,
    format: models.Format = None,
    block: models.Block = None,
    skip: models.Skip = None,
    device: Device = None,
    backend: Backend = None,
) -> None:
    """Stream text from a quantised language model, and report its speed and memory."""
    place = context.with_resource(running_on(device, backend))
    rounding = models.rounding(format, block, skip)
    with models.plain_messages():
        network = load(model, device=place, dtype=torch.bfloat16, **rounding)
    tokenizer = models.tokenizer_of(network, model)
    tokens = _tokens(tokenizer, prompt, raw).to(place)
    room = models.positions_of(network) - tokens.shape[1]
    if not tokens.numel() or room < 1:
        fail(f"the prompt has {tokens.shape[1]} tokens; expected at least one, and fewer than the model's positions")

    torch.manual_seed(seed)
    streamer = _Timed(need("transformers").TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    padding = network.generation_config.pad_token_id or tokenizer.eos_token_id
    limits = {"max_new_tokens": min(max_tokens, room), "pad_token_id": padding, "num_beams": 1}
    network.generate(tokens, attention_mask=torch.ones_like(tokens), streamer=streamer, **sampling, **limits)

    start, first, *later = streamer.times
    rate = f", then {len(later) / (later[-1] - first):.1f} tokens/s" if later else ""
    memory = f"weights {models.megabytes(network)}, peak memory {_peak_bytes(place) / 1e6:.0f} MB on {place}"
    typer.echo(f"{1 + len(later)} tokens: the first after {first - start:.2f} s{rate}; {memory}", err=True)
