"""`finegemm generate`, the examples with models, and a real model from the hub."""

import os
import re
import runpy
import sys

import pytest
import torch
from commands import invoke
from models import small_model
from support import EXAMPLES
from vocabulary import WORDS, with_tokenizer

import finegemm as fg
from finegemm.base import options


def generate(*arguments, status=0):
    return invoke("generate", *arguments, status=status)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3", "qwen3_moe", "bloom"])
def test_streams_what_the_converted_model_generates(device, tmp_path, kind):
    with_tokenizer(model := small_model(kind), tmp_path)
    tokens = fg.convert(model.to(device)).generate(torch.tensor([[5, 9]], device=device), max_new_tokens=4)[0, 2:]
    where = "--device", device, "--backend", options.current().backend
    output = generate("--model", tmp_path, "--max-tokens", 4, *where, "w5 w9")
    assert re.findall(r"w\d+", output) == [WORDS[token] for token in tokens if token]
    assert re.search(r"4 tokens: .* tokens/s; weights \d+ MB, peak memory \d+ MB", output)


def test_refusals(tmp_path):
    assert "there is no folder" in generate("--model", tmp_path / "absent", "w5", status=2)
    small_model("llama").save_pretrained(tmp_path)
    assert "has no tokenizer" in generate("--model", tmp_path, "w5", status=2)
    (tmp_path / "tokenizer.json").write_text("{")
    assert "does not open" in generate("--model", tmp_path, "w5", status=2)
    with_tokenizer(small_model("gpt2", n_positions=4), tmp_path)
    assert "the prompt has 0 tokens" in generate("--model", tmp_path, "", status=2)
    assert "the prompt has 4 tokens" in generate("--model", tmp_path, "w1 w2 w3 w4", status=2)
    assert "1 tokens:" in generate("--model", tmp_path, "--temperature", 1, "w1 w2 w3")


@pytest.mark.slow
@pytest.mark.skipif("HF_HUB_OFFLINE" in os.environ, reason="needs the hub")
def test_a_real_model_from_the_hub_answers():
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    assert "Paris" in generate("--model", name, "--max-tokens", 10, question)


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.slow
def test_the_serving_example(tmp_path, monkeypatch, capsys):
    with_tokenizer(small_model("qwen3_moe", num_hidden_layers=1), tmp_path)
    outputs = []
    for flags in ["--eager"], []:
        run_example("serve.py", monkeypatch, tmp_path, "w1 w2 w3", "w7", "--max-tokens", 5, *flags)
        outputs.append(re.findall(r"-> (w\d+ w\d+)", capsys.readouterr().out))
    assert len(outputs[0]) == 2
    assert outputs[0] == outputs[1]


@pytest.mark.slow
def test_the_training_example_learns(tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_text("the same words again and again. " * 200)
    small = "--steps", 10, "--width", 128, "--batch", 1
    run_example(
        "train.py", monkeypatch, tmp_path / "text", *small, "--save", tmp_path, "--plot", tmp_path / "losses.png"
    )
    losses = re.findall(r"loss (\S+) in BF16 and (\S+) in FP8", capsys.readouterr().out)
    assert len(losses) == 2
    assert all(abs(float(fp8) / float(bf16) - 1) < 0.02 and float(fp8) < 5 for bf16, fp8 in losses)
    assert isinstance(fg.load(tmp_path / "moe").model.layers[0].mlp.experts, fg.nn.Experts)
