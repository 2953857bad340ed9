"""`finegemm doctor`."""

import importlib.metadata
import importlib.util
import platform
import warnings

import torch
import typer

import finegemm as fg
from finegemm import backends, reference
from finegemm.base import options
from finegemm.bench.run import device_name
from finegemm.cli.console import fail
from finegemm.cli.kernels import cache_summary
from finegemm.jit import compiler

_PACKAGES = "cuda-bindings", "triton", "pyopencl", "llvmlite"
_OPTIONAL = {"matplotlib": "plots from `finegemm bench`", "deep_gemm": "DeepGEMM as a peer in `finegemm bench`"}


def _line(name: str, text: str) -> None:
    typer.echo(f"  {name:<17}{text}")


def _software() -> None:
    typer.echo("Software")
    _line("finegemm", fg.__version__)
    _line("Python", platform.python_version())
    cuda, hip = torch.version.cuda, torch.version.hip
    _line(
        "torch", f"{torch.__version__}, " + (f"CUDA {cuda}" if cuda else f"ROCm {hip}" if hip else "built for the CPU")
    )
    for package in _PACKAGES:
        try:
            _line(package, importlib.metadata.version(package))
        except importlib.metadata.PackageNotFoundError:
            _line(package, "missing")
    try:
        _line("NVRTC", ".".join(map(str, compiler.version())))
    except compiler.CompilerMissingError as error:
        _line("NVRTC", f"missing; only Hopper GPUs need it. {error}")
    for module, purpose in _OPTIONAL.items():
        _line(module, "installed" if importlib.util.find_spec(module) else f"missing; it is optional, for {purpose}")
    _line("kernel cache", cache_summary())


def _self_check(device: torch.device, backend: str) -> tuple[bool, list[str]]:
    """Whether a few ragged operations come out right, and the kernels that ran them."""
    generator = torch.Generator().manual_seed(0)
    x, w = (
        torch.randn(shape, generator=generator, device="cpu").to(device, torch.bfloat16)
        for shape in ((300, 1040), (328, 1040))
    )
    with fg.settings(backend=backend), fg.monitor() as report:
        xq, wq = fg.quantize(x), fg.quantize(w, (128, 128))
        right = [
            torch.equal(q.dequantize(), reference.quantize(source, q.block).dequantize())
            for q, source in ((xq, x), (wq, w))
        ]
        pairs: list[tuple[torch.Tensor | fg.Quantized, torch.Tensor | fg.Quantized]] = [
            (xq[:3], wq.mT),
            (xq, wq.mT),
            (x, w.mT),
        ]
        right += [reference.matmul(a, b).worst_error(fg.matmul(a, b)) <= 1 for a, b in pairs]
        a, b = x[:5].double().sin(), w[:7].double().sin().mT
        right.append(reference.roundings(fg.matmul(a, b, emulate="always"), a, b) <= len(b) ** 0.5 + 1)
    return all(right), sorted({row.kernel for row in report.rows})


def _opencl_devices() -> None:
    if not backends.ALL["opencl"].obstacle(torch.device("cpu")):
        from finegemm.backends.opencl import discovery  # its library is optional

        typer.echo("OpenCL devices, for the setting opencl_device")
        for line in discovery.device_lines():
            typer.echo(f"  {line}")


def _check_device(device: torch.device) -> bool:
    typer.echo(f"{device}: {device_name(device)}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fg.SlowPathWarning)  # the lines below give its reason
        default = backends.choose("auto", device).name
    order = [backend.name for backend in backends.candidates(device)]
    note = '; "opencl" goes first only with a discrete GPU that torch cannot use' if device.type == "cpu" else ""
    _line("auto", f"takes {default}, the first available of {', '.join(order)} and torch{note}")
    healthy = True
    for name, backend in backends.ALL.items():
        if obstacle := backend.obstacle(device):
            _line(name, f"unavailable: {obstacle}")
            continue
        try:
            passed, kernels = _self_check(device, name)
        except (RuntimeError, ValueError) as error:
            passed, kernels = False, [str(error)]
        healthy &= passed
        _line(
            name,
            f"{'default, ' * (name == default)}self-check {'passed' if passed else 'FAILED'} ({', '.join(kernels)})",
        )
    return healthy


def doctor() -> None:
    """Name the devices, back ends and versions, say what is missing, and run a self-check."""
    _software()
    try:
        _line("settings", ", ".join(f"{name}={value}" for name, value in options.current()._asdict().items()))
    except ValueError as error:
        fail(str(error), 1)
    _opencl_devices()
    devices = [*(torch.device("cuda", index) for index in range(torch.cuda.device_count())), torch.device("cpu")]
    if not all([_check_device(device) for device in devices]):
        fail("a self-check failed", 1)
