"""Compares the tokens per second of `finegemm generate` on the CPU with plain transformers in each dtype.

Usage: python tools/generate_speed.py MODEL
"""

import statistics
import sys
import time

import torch
import transformers

import finegemm as fg

PROMPT, TOKENS, TURNS = "Write a long story about a lighthouse.", 48, 5


class Clock:
    """A streamer that notes when the prompt and each new token come."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def measure(model: transformers.PreTrainedModel, prompt: dict[str, torch.Tensor]) -> tuple[float, float]:
    """The seconds to the first token, and the tokens per second after it, as the command reports them."""
    clock = Clock()
    model.generate(**prompt, streamer=clock, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
    start, first, *later = clock.times
    return first - start, len(later) / (later[-1] - first)


def main(name: str) -> None:
    messages, tokenizer = [{"role": "user", "content": PROMPT}], transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    models = {"finegemm": fg.load(name, device="cpu", dtype=torch.bfloat16)}  # as the command loads it
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        models[f"transformers in {dtype}"] = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    _, *turns = ([measure(model, prompt) for model in models.values()] for _ in range(1 + TURNS))
    for label, own in zip(models, zip(*turns, strict=True), strict=True):
        first, rate = map(statistics.median, zip(*own, strict=True))
        print(f"{label}: the first token after {first:.3f} s, then {rate:.1f} tokens/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
