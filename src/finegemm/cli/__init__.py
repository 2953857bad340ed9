"""The `finegemm` command."""

import typer

from finegemm.cli import bench, doctor, kernels

app = typer.Typer(
    help="Matrix multiplication on low-precision tensor cores.", no_args_is_help=True, add_completion=False
)
app.command("bench")(bench.bench)
app.command("doctor")(doctor.doctor)
app.command("compile")(kernels.compile_all)
app.command("cache")(kernels.show_cache)
