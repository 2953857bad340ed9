"""`finegemm quantize`."""

import copy
import re

import pytest
import torch
from commands import invoke
from models import logits, small_model
from vocabulary import with_tokenizer

import finegemm as fg


def quantize(*arguments, status=0):
    return invoke("quantize", *arguments, "--device", "cpu", status=status)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model = small_model("qwen3_moe", num_hidden_layers=1)
    return model, with_tokenizer(model, tmp_path_factory.mktemp("original"))


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--block row", {"block": (1, None)}),
        ("--format int8 --block tensor", {"format": "int8", "block": (None, None)}),
        ("--format int4 --block 1x32", {"format": "int4", "block": (1, 32)}),
        ("--format nvfp4 --skip lm_head --skip q_proj", {"format": "nvfp4", "skip": ["lm_head", "q_proj"]}),
    ],
)
def test_writes_the_converted_model(original, tmp_path, flags, options):
    model, source = original
    output = quantize(source, tmp_path / "new" / "folder", *flags.split())
    expected = fg.convert(copy.deepcopy(model), **options)
    assert torch.equal(logits(fg.load(tmp_path / "new" / "folder", device="cpu")), logits(expected))
    assert f"Quantised: {6 - len(options.get('skip', ()))} layers in {options.get('format', 'fp8')}" in output
    assert ("q_proj and 1 more (`skip` names it)" in output) == ("skip" in options)


def test_generate_runs_what_it_wrote(original, tmp_path):
    quantize(original[1], tmp_path, "--format", "mxfp4")
    prompt = "--max-tokens", 4, "--device", "cpu", "w5 w9"
    saved, direct = (
        re.findall(r"w\d+", invoke("generate", "--model", *model, *prompt))
        for model in ([tmp_path], [original[1], "--format", "mxfp4"])
    )
    assert saved
    assert saved == direct


def test_replaces_a_checkpoint_only_when_told(original, tmp_path):
    source, folder = original[1], tmp_path / "folder"
    quantize(source, folder)
    before = files(source), files(folder)
    (tmp_path / "link").symlink_to(source)
    assert "pass --overwrite" in quantize(source, folder, "--format", "int8", status=2)
    assert "pass --overwrite" in quantize(folder, source, status=2)
    assert "own folder" in quantize(source, tmp_path / "link", "--overwrite", status=2)
    assert (files(source), files(folder)) == before
    quantize(source, folder, "--format", "int8", "--overwrite")
    assert fg.load(folder, device="cpu").lm_head.format == "int8"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format int3", "--format is 'int3'; expected one of fp8"),
        ("--block 32", "--block is '32'; expected rows and columns"),
        ("--format mxfp4 --block 1x64", "--block is 1x64; expected 1x32 for mxfp4"),
        ("--block 1x128", "expected 128x128, 32x32, 1x32, row or tensor"),
        ("--skip nothing", "'nothing'"),
        ("--format int4 --block 1x96", "its K is 256"),
    ],
)
def test_bad_options_write_nothing(original, tmp_path, flags, message):
    assert message in quantize(original[1], tmp_path / "folder", *flags.split(), status=2)
    assert not any(tmp_path.iterdir())


def test_bad_places_write_nothing(original, tmp_path):
    (tmp_path / "file").touch()
    assert "file is no folder" in quantize(original[1], tmp_path / "file" / "folder", status=2)
    assert "absent" in quantize(tmp_path / "absent", tmp_path / "folder", status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_refuses_to_write_only_floats(tmp_path):
    small_model("gpt2", num_hidden_layers=1).save_pretrained(tmp_path / "gpt2")
    assert "would be saved quantised" in quantize(tmp_path / "gpt2", tmp_path / "folder", status=2)
    assert not (tmp_path / "folder").exists()
