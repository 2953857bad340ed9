"""Calls a function of tensors on NumPy, CuPy or JAX arrays, by DLPack.

Whoever has such an array has imported its library, so nothing is imported here.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from finegemm.base import options
from finegemm.base.notices import warn_once

_CLASSES = {"numpy": "ndarray", "cupy": "ndarray", "jax": "Array"}
# Estimates, per second: a core's FP64 multiply-adds, and the bytes that pageable memory moves to or from a GPU.
CORE_TERMS, TRANSFER_BYTES = 15e9, 5e9
LEAST_SECONDS = 10e-3  # on the CPU, below which no GPU is woken

# Gives a call's multiply-adds and its results' elements. It takes the unchecked tensors, and may raise for bad ones.
Work = Callable[..., tuple[float, int]]


def library_of(value: Any) -> str | None:
    """None if it is no such array."""
    for library, name in _CLASSES.items():
        if isinstance(value, getattr(sys.modules.get(library), name, ())):
            return library
    return None


def _check(name: str, value: Any, library: str, is_out: bool = False) -> None:
    if library_of(value) != library:
        own = library_of(value) or type(value).__module__.partition(".")[0]
        raise TypeError(f"{name} is a {own}.{type(value).__name__} among {library} arrays; pass arrays of one kind")
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; pass its filled()")
    if library == "jax" and isinstance(value, sys.modules["jax"].core.Tracer):
        raise TypeError(f"{name} is traced, as by jax.jit, grad or vmap, and has no values; call finegemm outside that")
    if is_out and (library == "jax" or (library == "numpy" and not value.flags.writeable)):
        raise ValueError(f"{name} is a read-only {library} array; leave it out")


def _address(x: Any, library: str) -> int:
    return x.ctypes.data if library == "numpy" else x.data.ptr


def _fits_torch(x: Any, library: str) -> bool:
    """Whether a tensor can be a view of it."""
    if library == "jax":
        return True
    module = sys.modules[library]
    if library == "numpy" and not x.flags.writeable and module.lib.NumpyVersion(module.__version__) < "2.1.0":
        return False
    steps = _address(x, library), *x.strides
    return x.dtype.isnative and all(step >= 0 and step % max(x.itemsize, 1) == 0 for step in steps)


def _tensor(name: str, x: Any, library: str) -> Tensor:
    try:
        return from_dlpack(x if _fits_torch(x, library) else x.astype(x.dtype.newbyteorder("="), order="K"))
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(f"{name} is a {library} array of {x.dtype} that DLPack cannot pass: {error}") from error


def _array(x: Tensor, library: str) -> Any:
    x, module = x.resolve_conj().resolve_neg(), sys.modules[library]
    if library == "jax":
        array = module.numpy.from_dlpack(x if x.ndim > 1 and x.mT.is_contiguous() else x.contiguous())
        # JAX lets go of memory that its stream still uses, and cannot know that ours still reads the inputs.
        return array.copy().block_until_ready() if x.is_cuda else array
    if x.dtype == torch.bfloat16:
        raise TypeError(f"the result is bfloat16, which {library} lacks; pass out_dtype=torch.float32")
    return module.from_dlpack(x.cpu() if library == "numpy" else x)


@contextmanager
def _on_stream_of(x: Any, library: str) -> Iterator[None]:
    """CuPy's current stream becomes torch's, so both libraries' memory is used on the stream that it belongs to."""
    if library != "cupy":
        yield
        return
    cuda = sys.modules["cupy"].cuda
    with x.device:
        own = cuda.get_current_stream()
        is_default = own.ptr <= 2  # torch refuses the per-thread stream, which the legacy one keeps in order
        ours = torch.cuda.default_stream(x.device.id) if is_default else torch.cuda.ExternalStream(own.ptr, x.device.id)
        with cuda.Stream.null if is_default else own, torch.cuda.stream(ours):
            yield


def _gpu_pays(tensors: Sequence[Any], work: Work, settings: Mapping[str, Any]) -> bool:
    (terms, elements), dtype = work(*tensors), tensors[0].dtype
    on_cpu = terms * max(dtype.itemsize, 4) * (1 + dtype.is_complex) / 8 / (CORE_TERMS * torch.get_num_threads())
    moving = (sum(x.nbytes for x in tensors if x is not None) + elements * dtype.itemsize) / TRANSFER_BYTES
    is_allowed = options.current(settings).backend not in ("cpu", "opencl")
    return on_cpu > max(2 * moving, LEAST_SECONDS) and is_allowed and torch.cuda.is_available()


def _on_gpu(tensors: Sequence[Any]) -> list[Any]:
    """A matrix that comes twice, or with its transpose, is moved once and stays one."""
    moved: dict[Any, Tensor] = {}

    def view_of(x: Tensor) -> Any:
        return x.data_ptr(), x.shape, x.stride(), x.dtype

    def move(x: Tensor) -> Tensor:
        if x.ndim > 1 and view_of(x.mT) in moved:
            return moved[view_of(x.mT)].mT
        if view_of(x) not in moved:
            moved[view_of(x)] = x.cuda()
        return moved[view_of(x)]

    return [None if x is None else move(x) for x in tensors]


def _fill(outs: Sequence[Any], results: Sequence[Tensor], library: str) -> None:
    arrays = [_array(x, library) for x in results]
    found, expected = ([(x.shape, x.dtype.name) for x in some] for some in (outs, arrays))
    if found != expected:
        raise ValueError(f"out has the shapes and dtypes {found}; expected {expected}")
    for out, array in zip(outs, arrays, strict=True):
        if _address(out, library) != _address(array, library):  # or the function has written it
            out[...] = array


def call(
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    out: Any = None,
    work: Work | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Any:
    """As `function`, in arrays of the first argument's kind.

    Args:
        function: takes a tensor or None for each argument, and gives a tensor or a named tuple of them.
        arguments: arrays or None, by name. `out` is among them if `function` is to see it.
        out: an array, or a tuple of them, that gets the results.
        work: for NumPy arrays, which stay on the CPU without it.
        settings: those of the call.
    """
    first = next(iter(arguments.values()))
    library, outs = str(library_of(first)), () if out is None else out if isinstance(out, tuple | list) else (out,)
    given = {name: x for name, x in arguments.items() if x is not None}
    for name, x in given.items():
        _check(name, x, library)
    for x in outs:
        _check("out", x, library, is_out=True)

    with _on_stream_of(first, library):
        views = {id(x): _tensor(name, x, library) for name, x in reversed(given.items())}
        tensors, result = [views.get(id(x)) for x in arguments.values()], None
        if library == "numpy" and work and _gpu_pays(tensors, work, settings or {}):
            try:
                result = function(*_on_gpu(tensors))
            except torch.OutOfMemoryError:
                if options.current(settings or {}).backend not in ("auto", "torch"):  # the named one serves no CPU
                    raise
                warn_once("a NumPy problem stays on the CPU, for lack of memory on the GPU")
        result = function(*tensors) if result is None else result
        results = result if isinstance(result, tuple) else (result,)
        if out is not None:
            _fill(outs, results, library)
        arrays = outs or [_array(x, library) for x in results]
    return getattr(result, "_make", type(result))(arrays) if isinstance(result, tuple) else arrays[0]
