"""The `finegemm` command."""

import typer

from finegemm.cli import bench, doctor, evaluate, generate, kernels, quantize, run

app = typer.Typer(
    help="Matrix multiplication on low-precision tensor cores.", no_args_is_help=True, add_completion=False
)
app.command("bench")(bench.bench)
app.command("doctor")(doctor.doctor)
app.command("compile")(kernels.compile_all)
app.command("cache")(kernels.show_cache)
app.command("generate")(generate.generate)
app.command("quantize")(quantize.quantize)
app.command("eval")(evaluate.evaluate)
app.command("run", context_settings={"allow_interspersed_args": False})(run.run)
