"""`finegemm quantize`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from finegemm.cli import models
from finegemm.cli.console import Backend, Device, fail, running_on
from finegemm.integrations.transformers.api import load, save


def _check_folder(folder: Path, source: Path, overwrite: bool) -> None:
    """Before the model is read, which may take an hour."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        fail(f"cannot write to {folder}, since {nearest} is no folder that may be written")
    if folder.resolve() == source.resolve():
        fail(f"{folder} is the model's own folder, and rounding cannot be undone; name another")
    if not overwrite and ((folder / "config.json").exists() or any(folder.glob("*.safetensors"))):
        fail(f"{folder} holds a checkpoint; pass --overwrite to replace it")


def _check_layers(network: Any, source: str) -> None:
    from finegemm.integrations.transformers.form import Form  # it imports transformers

    form = Form(network, with_masters=False)
    if not form.outlines:
        form.warn()
        fail(f"no layer of {source} would be saved quantised, so nothing is written")


def quantize(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help=models.SOURCE)],
    folder: Annotated[Path, typer.Argument(help="Where to write the checkpoint.")],
    format: models.Format = None,
    block: models.Block = None,
    skip: models.Skip = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint that FOLDER holds.")] = False,
    device: Device = None,
    backend: Backend = None,
) -> None:
    """Round a model's weights to a format, and write them as a checkpoint with its tokenizer."""
    place = context.with_resource(running_on(device, backend))
    rounding, folder = models.rounding(format, block, skip), folder.expanduser()
    with models.plain_messages():
        _check_folder(folder, Path(model).expanduser(), overwrite)
        network = load(model, device=place, **rounding)
        typer.echo(models.contents(network))
        _check_layers(network, model)
        save(network, folder)
        size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    typer.echo(f"Wrote {size / 1e6:.0f} MB to {folder}")
