"""Saving loses nothing: `save_pretrained` of a converted model, and a `save` that fails or is killed."""

import copy
import errno
import itertools
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from models import CONFIGS, OTHER_EXPERTS, assert_similar, logits, publish, safetensors, small_model, transformers
from support import FP8, FP32, output_of, same_bits, start_python

import finegemm as fg
from finegemm.checkpoints import atomic
from finegemm.nn.fused import fused_weights

MORE_EXPERTS = {"phimoe": {"num_local_experts": 2}, "granitemoe": {"num_local_experts": 2}}


def reloaded(folder):
    """By transformers alone, with floats."""
    pytest.importorskip("accelerate"), pytest.importorskip("transformers", "5.27")
    has_fp8 = hasattr(transformers.AutoConfig.from_pretrained(folder), "quantization_config")
    widening = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)} if has_fp8 else {}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, use_kernels=False, **widening
    )
    assert not any(report.values())
    return model


def assert_same_weights(theirs, ours):
    """Element by element, with the experts' matrices single on both sides."""
    found, expected = (fg.checkpoints.models.weights_of(model) for model in (theirs, ours))
    assert found.keys() == expected.keys()
    for name, (data, scales, *_) in expected.items():
        assert torch.equal(found[name].data, data if scales is None else fg.Quantized(data, scales).dequantize()), name


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", [*CONFIGS, *MORE_EXPERTS])
def test_save_pretrained_after_convert_reloads_as_the_same_model(tmp_path, monkeypatch, kind, training):
    monkeypatch.setitem(CONFIGS, kind, CONFIGS.get(kind) or CONFIGS["qwen3"] | MORE_EXPERTS.get(kind, {}))
    model = fg.convert(small_model(kind, FP32), training)
    config = model.config.to_dict() | {"architectures": [type(model).__name__]}
    model.save_pretrained(tmp_path)
    assert model.config.to_dict() == config
    assert_same_weights(reloaded(tmp_path), model)
    matrices = [x for name, x in safetensors.load_file(tmp_path / "model.safetensors").items() if "experts.0" in name]
    if kind in ("qwen3_moe", "mixtral"):
        assert (FP8 in {x.dtype for x in matrices}) == (not training)
        assert training or same_bits(logits(fg.load(tmp_path, device="cpu")), logits(model))


@pytest.mark.filterwarnings("ignore:finegemm. the format has no FP8 form")
@pytest.mark.parametrize("way", ["save", "save_pretrained"])
@pytest.mark.parametrize("kind", OTHER_EXPERTS)
def test_experts_with_biases_or_clamps_are_saved_whole(tmp_path, kind, way):
    plain = small_model(kind, FP32)
    model = fg.convert(copy.deepcopy(plain))
    fg.save(model, tmp_path) if way == "save" else model.save_pretrained(tmp_path)
    # `save` writes the names in memory, and DeepSeek-V4's published ones differ.
    is_ours = (kind, way) == ("deepseek_v4", "save")
    again = fg.load(tmp_path, device="cpu", skip="experts") if is_ours else reloaded(tmp_path)
    own, before, after = (each.model.layers[1].mlp.experts for each in (model, plain, again))
    for name, weight in fused_weights(after).items():
        assert torch.equal(weight.data, fg.Quantized(*own.weights()[name][:2]).dequantize())
    assert all(x.ndim == 3 or torch.equal(getattr(after, name), x) for name, x in before.named_parameters())
    if way == "save":
        loaded = fg.load(tmp_path, device="cpu")
        assert ("model.layers.1.mlp.experts" in fg.nn.skipped(loaded)) == (kind == "gpt_oss")
        assert_similar(logits(fg.convert(loaded)), logits(model), 0.03)


@pytest.mark.parametrize("options", [{"format": "mxfp4"}, {"format": "int8"}, {"block": (1, None)}], ids=str)
def test_other_formats_are_refused_before_anything_is_written(tmp_path, options):
    model = fg.convert(fg.convert(small_model("qwen3"), skip="lm_head"), skip="layers", **options)
    for write in model.save_pretrained, lambda folder: fg.save(model, folder):
        with pytest.raises(ValueError, match=r"lm_head is .* save the model's state_dict"):
            write(tmp_path / "new")
    assert not list(tmp_path.iterdir())


def _wrapped(model):
    fg.convert(torch.nn.Sequential(model))  # as sentence-transformers holds one
    return model


def _in_part(model):
    fg.convert(model.model.layers[1])
    model.lm_head = fg.nn.Linear(256, 256, bias=False, trainable=False)
    return model


def _loaded(model, folder):
    model.save_pretrained(folder)
    return fg.load(folder, device="cpu")


@pytest.mark.parametrize("way", ["wrapped", "in part", "copied", "loaded", "ragged", "with a state_dict"])
def test_save_pretrained_however_the_model_came_by_its_layers(tmp_path, way):
    plain = small_model("qwen3", FP32, intermediate_size=192 if way == "ragged" else 256)
    makers = {
        "wrapped": _wrapped,
        "in part": _in_part,
        "copied": lambda model: copy.deepcopy(fg.convert(model)),
        "loaded": lambda model: _loaded(model, tmp_path / "plain"),
    }
    model = makers.get(way, fg.convert)(plain)
    model.save_pretrained(tmp_path / "saved", True, model.state_dict() if way == "with a state_dict" else None)
    assert_same_weights(reloaded(tmp_path / "saved"), model)


@pytest.mark.slow
def test_save_pretrained_of_a_model_that_another_process_unpickles(tmp_path):
    model = fg.convert(small_model("qwen3", FP32))
    torch.save(model, tmp_path / "model.pt")
    output_of(
        start_python("import torch; torch.load('model.pt', weights_only=False).save_pretrained('.')", cwd=tmp_path)
    )
    assert_same_weights(reloaded(tmp_path), model)


def test_a_trainer_saves_a_converted_model(tmp_path):
    pytest.importorskip("accelerate")
    model, tokens = fg.convert(small_model("mixtral", FP32), training=True), torch.arange(8)
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[], disable_tqdm=True)
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}]).train()
    assert_same_weights(reloaded(tmp_path / "checkpoint-1"), model)


def files_of(folder):
    """As a reader finds them, without hidden ones."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    names = {str(path.relative_to(folder)): path for path in paths}
    return {name: path.read_bytes() for name, path in names.items() if not name.startswith(".")}


def _without_links(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "symlink_to", refuse)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError, None])
@pytest.mark.parametrize("has_links", [True, False])
def test_a_save_replaces_the_checkpoint_whole_or_not_at_all(tmp_path, monkeypatch, has_links, failure):
    folder, model, write = tmp_path / "model", fg.convert(small_model("llama")), safetensors.save_file
    publish(small_model("qwen3"), folder, shards=3)
    (folder / "tokenizer.json").write_text("kept")
    (folder / "runs").mkdir(), (folder / "runs" / "log").write_text("kept")
    before, names = files_of(folder), sorted(os.listdir(folder))
    monkeypatch.chdir(folder), has_links or _without_links(monkeypatch)

    def failing(tensors, path, metadata):
        write(tensors, path, metadata)
        raise KeyboardInterrupt if failure is KeyboardInterrupt else write(tensors, path / "nowhere", metadata)

    if failure:
        monkeypatch.setattr(safetensors, "save_file", failing)
        with pytest.raises(failure, match=r"^model.safetensors cannot be written" if failure is OSError else None):
            fg.save(model, ".")
        assert (files_of(folder), sorted(os.listdir(folder))) == (before, names)
        with pytest.raises(failure):
            fg.save(model, "../new")
    else:
        fg.save(model, ".")
        assert set(os.listdir()) == {
            "config.json",
            "generation_config.json",
            "model.safetensors",
            "tokenizer.json",
            "runs",
        }
        assert files_of(folder)["runs/log"] == b"kept"
        assert same_bits(logits(fg.load(".", device="cpu")), logits(model))
    assert os.listdir(tmp_path) == ["model"]


OLD = {"config.json": b"old", "model-1.safetensors": b"old 1", "model-2.safetensors": b"old 2", "runs/log": b"kept"}
NEW = {"config.json": b"new", "model-1.safetensors": b"new 1", "model.json": b"new index", "runs/log": b"kept"}


def _replace(folder, files):
    with atomic.replacing(folder, lambda name: name.startswith(("config", "model"))) as new:
        for name in files.keys() - {"runs/log"}:
            (new / name).write_bytes(files[name])


def _stop_at_step(step, stop):
    """Before that change to the file system. A hook cannot be removed, so this is for a forked child."""
    steps = itertools.count()
    changes = {f"os.{name}" for name in ("rename", "link", "symlink", "remove", "rmdir", "mkdir")}
    sys.addaudithook(lambda event, _: event in changes and next(steps) == step and stop())


def _interrupt():
    raise KeyboardInterrupt


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize(
    ("stop", "has_links"), [("kill", True), ("interrupt", True), ("kill", False), ("interrupt", False)]
)
def test_stopped_at_any_step_it_leaves_one_checkpoint_and_the_subfolder_in_place(
    tmp_path, monkeypatch, stop, has_links
):
    outcomes = []
    for step in itertools.count():
        (runs := tmp_path / str(step) / "runs").mkdir(parents=True)
        for name, content in OLD.items():
            (runs.parent / name).write_bytes(content)
        place = runs.stat().st_ino
        if (child := os.fork()) == 0:
            try:
                has_links or _without_links(monkeypatch)
                _stop_at_step(step, _interrupt if stop == "interrupt" else lambda: os.kill(os.getpid(), signal.SIGKILL))
                _replace(runs.parent, NEW)
                os._exit(0)
            finally:
                os._exit(1)
        has_ended, found = os.waitpid(child, 0)[1] == 0, files_of(runs.parent)
        assert (runs.stat().st_ino, found["runs/log"]) == (place, b"kept")
        if found not in (OLD, NEW):  # then nothing loads, and nothing is lost
            assert (stop, has_links, "config.json" in found) == ("kill", False, False)
            assert {path.read_bytes() for path in runs.parent.rglob("*") if path.is_file()} >= {*OLD.values()}
        outcomes.append(found == NEW)
        _replace(runs.parent, OLD)  # a later save copes with what is left
        assert files_of(runs.parent) == OLD
        assert not any(map(Path.is_symlink, runs.parent.iterdir()))
        if has_ended:
            break
    assert outcomes == sorted(outcomes)
    assert 5 < outcomes.count(False) < len(outcomes)
