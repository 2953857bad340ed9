"""`finegemm run`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from finegemm import compat
from finegemm.cli.console import fail


def run(command: Annotated[list[str], typer.Argument(help="The program and its arguments, after --.")]) -> None:
    """Run a command in which `import deep_gemm` gives finegemm's, in its child processes too."""
    folders = [str(Path(compat.__file__).parent / "shim"), os.environ.get("PYTHONPATH", "")]
    try:
        # The command takes this process's place, so signals and the exit status are its own.
        os.execvpe(command[0], command, {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))})
    except OSError as error:
        fail(f"cannot run {command[0]} ({error.strerror})", 127)
