"""Output that the commands share."""

from typing import NoReturn

import typer
from rich.console import Console
from rich.table import Table


def show(table: Table) -> None:
    """Never cuts a number short: a table wider than the terminal overflows instead."""
    console = Console()
    width = console.measure(table, options=console.options.update_width(1000)).maximum
    Console(width=max(width, console.width)).print(table)


def fail(message: str, status: int = 2) -> NoReturn:
    typer.echo(f"finegemm: {message}", err=True)
    raise typer.Exit(status)
