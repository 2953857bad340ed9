"""Trains a small byte-level language model on a text, in BF16 and in FP8 from the same start, and compares the losses.

Usage: python examples/train.py BOOK.txt [--model dense|moe] [--steps 300] [--seeds 3] [--plot FILE] [--save FOLDER]
"""

import argparse
import copy
import itertools
from pathlib import Path

import torch
import transformers

import finegemm as fg

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MODELS, RECIPES = ("dense", "moe"), ("deepseek", "square_inputs")


def new_model(kind: str, width: int, seed: int) -> torch.nn.Module:
    sizes = {"vocab_size": 256, "hidden_size": width, "num_hidden_layers": width // 128, "head_dim": 64}
    sizes |= {"num_attention_heads": width // 64, "num_key_value_heads": width // 64, "use_cache": False}
    torch.manual_seed(seed)
    if kind == "dense":
        return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(intermediate_size=3 * width, **sizes))
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": width, "norm_topk_prob": True}
    config = transformers.Qwen3MoeConfig(experts_implementation="eager", **experts, **sizes)
    return transformers.Qwen3MoeForCausalLM(config)


def loss_of(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    with torch.autocast(DEVICE.type, torch.bfloat16):
        return model(tokens, labels=tokens).loss


def train(model: torch.nn.Module, batches: torch.Tensor) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.95), fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    losses = []
    for tokens in batches:
        loss = loss_of(model, tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def plot(curves: dict[str, dict[str, list[float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5 * len(curves), 3.5), layout="constrained")
    for axes, (kind, by_precision) in zip(
        figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True
    ):
        for precision, losses in by_precision.items():
            axes.plot(losses, label=precision, linewidth=1)
        axes.set(title=kind, xlabel="step", ylabel="loss, nats per byte", ylim=(None, 3.5))
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", choices=["dense", "moe"], action="append", help="the default is both")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--width", type=int, default=512, help="a multiple of 128")
    parser.add_argument("--batch", type=int, default=32, help="sequences of 256 bytes")
    parser.add_argument("--seeds", type=int, default=1, help="runs, each with its own weights and batches")
    parser.add_argument("--plot", type=Path, help="of the last run")
    parser.add_argument("--save", type=Path, help="a folder for the FP8 checkpoints")
    options = parser.parse_args()

    text = torch.frombuffer(bytearray(options.text.read_bytes()), dtype=torch.uint8).long()
    sequences = text[: len(text) // 256 * 256].view(-1, 256).to(DEVICE)
    held_out, rest = sequences[::20][: 8 * options.batch], sequences[torch.arange(len(sequences)) % 20 > 0]

    curves: dict[str, dict[str, list[float]]] = {}
    for kind, seed in itertools.product(options.model or MODELS, range(options.seeds)):
        chance = torch.Generator().manual_seed(seed)
        batches = rest[torch.randint(len(rest), (options.steps, options.batch), generator=chance)]
        models = {"BF16": (plain := new_model(kind, options.width, seed).to(DEVICE))}
        for recipe in RECIPES:  # the head stays in BF16, as in DeepSeek-V3
            models[f"FP8 by {recipe}"] = fg.convert(copy.deepcopy(plain), training=True, skip="lm_head", recipe=recipe)
        curves[kind] = {precision: train(model, batches) for precision, model in models.items()}
        with torch.no_grad():
            bf16, *others = (loss_of(model, held_out).item() for model in models.values())
        for recipe, fp8 in zip(RECIPES, others, strict=True):
            losses = f"{bf16:.4f} in BF16 and {fp8:.4f} in FP8 ({fp8 / bf16 - 1:+.2%})"
            print(f"{kind}, seed {seed}, {recipe}: held-out loss {losses}", flush=True)
        if options.save:
            fg.save(models["FP8 by deepseek"], options.save / kind)
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
