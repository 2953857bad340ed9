"""A checkpoint's files change in one step, also when the process is killed."""

import itertools
import os
import signal
import sys
from pathlib import Path

import pytest
from folders import files_of, without_links

from finegemm.checkpoints import atomic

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
                has_links or without_links(monkeypatch)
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
