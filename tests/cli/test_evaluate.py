"""`finegemm eval`."""

import copy
import math
import re

import pytest
import torch
from commands import invoke
from hypothesis import given, settings
from hypothesis import strategies as st
from models import small_model
from vocabulary import WORDS, tokenizer, with_tokenizer

import finegemm as fg
from finegemm.cli.evaluate import scores, windows_of

TOKENS = torch.arange(64) * 37 % 254 + 2
TEXT = "".join(f"w{token}" + " \n"[i % 5 == 4] for i, token in enumerate(TOKENS.tolist()))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    torch.manual_seed(0)
    model = small_model("qwen3", num_hidden_layers=1, initializer_range=0.1, max_position_embeddings=32)
    return model, with_tokenizer(model, tmp_path_factory.mktemp("original"))


@pytest.fixture
def evaluate(tmp_path):
    def run(*arguments, text=TEXT, status=0):
        (tmp_path / "text").write_bytes(text if isinstance(text, bytes) else text.encode())
        options = "--text", tmp_path / "text", "--tokens", 16, "--windows", 2, "--device", "cpu"
        return invoke("eval", *options, *arguments, status=status)

    return run


def figures(output):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", output.partition("Perplexity")[2])]


@torch.no_grad()
def test_the_figures_are_those_of_transformers_and_torch(original, evaluate):
    model, folder = original
    networks, windows = (fg.convert(copy.deepcopy(model), format="mxfp4"), model), TOKENS.view(4, 1, 16)[::2]
    ours, theirs = ([network(window, labels=window) for window in windows] for network in networks)
    after, before = (math.exp((first.loss + second.loss) / 2) for first, second in (ours, theirs))
    first, second = (float(a.loss - b.loss) for a, b in zip(ours, theirs, strict=True))
    q, p = (
        torch.distributions.Categorical(logits=torch.cat([result.logits[:, :-1] for result in results]).double())
        for results in (ours, theirs)
    )
    output = evaluate(folder, "--format", "mxfp4")
    assert "2 windows of 16 tokens" in output
    assert figures(output) == [
        pytest.approx(after, rel=1e-4),
        pytest.approx(before, rel=1e-4),
        pytest.approx(100 * (after / before - 1), abs=0.01),
        pytest.approx(100 * after / before * abs(first - second) / 2, abs=0.01),
        pytest.approx(float(torch.distributions.kl_divergence(p, q).mean()), rel=1e-3),
        pytest.approx(100 * float((p.mode == q.mode).double().mean()), abs=0.1),
    ]


def test_a_quantised_checkpoint_is_never_its_own_original(original, evaluate, tmp_path):
    folder = original[1]
    invoke("quantize", folder, tmp_path / "nvfp4", "--format", "nvfp4", "--device", "cpu")
    expected = figures(evaluate(folder, "--format", "nvfp4"))
    assert figures(evaluate(tmp_path / "nvfp4", "--original", folder)) == expected
    assert figures(output := evaluate(tmp_path / "nvfp4")) == expected[:1]
    assert "--original" in output
    assert "nvfp4" in evaluate(tmp_path / "nvfp4", "--format", "int8", status=2)
    assert "name the float model" in evaluate(folder, "--original", tmp_path / "nvfp4", status=2)


def test_a_gpu_writes_and_scores_as_the_cpu_does(hopper, original, evaluate, tmp_path):
    folder, gpu = original[1], ("--device", hopper)
    invoke("quantize", folder, tmp_path / "mxfp4", "--format", "mxfp4", *gpu)
    found = figures(evaluate(tmp_path / "mxfp4", "--original", folder, *gpu))
    expected = figures(evaluate(folder, "--format", "mxfp4", "--backend", "torch"))
    for line in 0, 1, 4:  # the perplexities and the divergence
        assert found[line] == pytest.approx(expected[line], rel=0.05)


def test_text_from_windows_gives_the_same(original, evaluate):
    windows = evaluate(original[1], text=f"{TEXT}\n".replace("\n", "\r\n").encode("utf-8-sig"))
    assert figures(windows) == figures(evaluate(original[1]))


def test_refusals(original, evaluate, tmp_path):
    model, folder = original
    assert "save it as UTF-8" in evaluate(folder, text=TEXT.encode("utf-16"), status=2)
    assert "save it as UTF-8" in evaluate(folder, text=TEXT.encode("utf-16-le"), status=2)
    assert "the text has 0 tokens" in evaluate(folder, text="", status=2)
    assert "cannot read" in evaluate(folder, "--text", tmp_path / "absent", status=2)
    assert "only 32 positions" in evaluate(folder, "--tokens", 33, status=2)
    other = with_tokenizer(model, tmp_path / "other", words=WORDS[::-1])
    assert "another tokenizer" in evaluate(folder, "--original", other, status=2)
    broken = copy.deepcopy(model)
    broken.model.norm.weight.data[0] = torch.nan
    with_tokenizer(broken, other)
    assert "the original model gives logits that are NaN" in evaluate(folder, "--original", other, status=1)
    assert "the quantised model gives logits that are NaN" in evaluate(other, "--original", folder, status=1)


@settings(max_examples=25)
@given(st.integers(2, 200), st.integers(2, 40), st.integers(1, 9), st.booleans())
def test_windows_are_whole_apart_and_spread(size, length, count, starts_texts):
    rows = windows_of(" ".join(WORDS[2 : 2 + size]), tokenizer(starts_texts=starts_texts), length, count)
    assert rows.shape[1] == min(length, size + starts_texts)
    assert ((rows[:, 0] == 0) == starts_texts).all()
    words = rows[:, int(starts_texts) :]
    assert len(words) == min(count, size // words.shape[1])
    assert (words.diff(dim=1) == 1).all()
    gaps = torch.cat([words[:, 0], torch.tensor([2 + size])]).diff()
    assert words[0, 0] == 2
    assert words.shape[1] <= gaps.min() <= gaps.max() < gaps.min() + 2 * words.shape[1]


def test_scores_of_long_windows_with_tokens_that_are_ruled_out():
    logits, window = torch.randn(2, 600, 9), torch.randint(8, (601,))
    whole = scores(*torch.nn.functional.pad(logits, (0, 1), value=-torch.inf), window)
    halves = [scores(*logits[:, start : start + 200], window[start : start + 201]) for start in (0, 200, 400)]
    torch.testing.assert_close(whole, torch.stack(halves).mean(0), rtol=1e-5, atol=0)
