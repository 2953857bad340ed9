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
from finegemm.cli import generate as command
from finegemm.integrations.transformers import generation


def generate(*arguments, **keywords):
    """Inductor would take seconds for each model on a GPU."""
    return invoke("generate", "--no-compile", *arguments, **keywords)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3", "qwen3_moe", "bloom"])
def test_streams_what_the_converted_model_generates(device, tmp_path, kind):
    with_tokenizer(model := small_model(kind), tmp_path)
    prompt = torch.tensor([[5, 9]], device=device)
    tokens = fg.generate(fg.convert(model.to(device)), prompt, max_new_tokens=4, disable_compile=True)[0, 2:]
    where = "--device", device, "--backend", options.current().backend
    output = generate("--model", tmp_path, "--max-tokens", 4, *where, "w5 w9")
    assert re.findall(r"w\d+", output) == [WORDS[token] for token in tokens if token]
    assert re.search(r"4 tokens: .* tokens/s; weights \d+ MB, peak memory \d+ MB", output)


@pytest.fixture
def prompts(monkeypatch):
    """Has the tokens of each prompt that the command generates from."""
    found, run = [], generation.generate
    monkeypatch.setattr(generation, "generate", lambda m, x, **k: found.append(x[0].tolist()) or run(m, x, **k))
    return found


def test_standard_input_as_editors_save_it(tmp_path, prompts):
    arguments = "--model", with_tokenizer(small_model("qwen3"), tmp_path), "--max-tokens", 2, "--format", "int8"
    assert "2 tokens:" in generate(*arguments, input=b"\xef\xbb\xbfw5\r\nw9\r\n")
    assert prompts == [[5, 9]]
    assert "there is no prompt" in generate(*arguments, input=b"\n", status=2)
    assert "standard input is not UTF-8" in generate(*arguments, input="w5".encode("utf-16"), status=2)


def test_a_chat_keeps_as_many_turns_as_fit(tmp_path, prompts, monkeypatch):
    monkeypatch.setattr(command, "_is_typed", lambda: True)
    with_tokenizer(small_model("qwen3", max_position_embeddings=12), tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{% for x in messages %}w1 {{ x.content }} {% endfor %}")
    arguments = "--model", tmp_path, "--max-tokens", 2
    output = generate(*arguments, input=f"w5\n\n{'w9 ' * 11}\nw6\nw7\n")
    first, second, _ = ([*map(int, x)] for x in re.findall(r"w(\d+) w(\d+)\n", output))
    assert prompts == [[1, 5], [1, 5, 1, *first, 1, 6], [1, 6, 1, *second, 1, 7]]
    assert "the prompt has 12 tokens; expected fewer than the model's 12 positions" in output
    assert output.count("forgets the oldest turn") == 1
    generate(*arguments, "--raw", input="w5\nw6\n")
    assert prompts[3:] == [[5], [6]]


def test_a_terminal_shows_progress_until_the_first_token(tmp_path, monkeypatch):
    arguments = "--model", with_tokenizer(small_model("qwen3"), tmp_path), "--max-tokens", 2, "w5"
    assert "compiling" not in generate(*arguments)
    monkeypatch.setenv("FORCE_COLOR", "1"), monkeypatch.setenv("TERM", "xterm")
    assert re.search(r"w\d+ w\d+", generate(*arguments).rsplit("compiling", 1)[1])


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
    assert len(losses) == 4
    assert all(abs(float(fp8) / float(bf16) - 1) < 0.02 and float(fp8) < 5 for bf16, fp8 in losses)
    assert isinstance(fg.load(tmp_path / "moe").model.layers[0].mlp.experts, fg.nn.Experts)
