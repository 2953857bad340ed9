import os

import hypothesis
import pytest
import sampling
import torch
from hypothesis import HealthCheck, settings

import finegemm as fg
from finegemm import backends
from finegemm.compat import deep_gemm

pytest.register_assert_rewrite(
    "calls", "commands", "formats", "lapack", "launching", "loaded", "models", "spectra", "support", "systems"
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of a GPU
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

DEVICES = ["cpu", *["cuda:0"] * torch.cuda.is_available()]
TARGETS = [
    (name, d) for d in DEVICES for name, backend in backends.ALL.items() if not backend.obstacle(torch.device(d))
]
if ("triton", "cpu") in TARGETS:
    from triton.runtime.interpreter import InterpreterOptions, interpreter_builder

    TARGETS.remove(("triton-decoding", "cpu"))  # the interpreter always decodes
    interpreter_builder.options = InterpreterOptions(sanitize_overflow=False)  # it computes checks that nothing reads

INTERPRETED_EXAMPLES = 6  # of a property test


def pytest_addoption(parser):
    parser.addoption("--whole-suite", action="store_true", help="every test on every back end; it takes hours")
    parser.addoption(
        "--rotation", type=int, help="picks the cases of sweeps and for Triton's interpreter; else the commit does"
    )
    parser.addoption("--random-calls", type=int, help="how many calls test_random_calls.py makes")
    parser.addoption("--random-seed", type=int, default=0, help="of those calls")


def _rotation(config):
    chosen = config.getoption("rotation")
    return sampling.rotation_of_the_commit() if chosen is None else chosen


def pytest_report_header(config):
    return f"rotation: {_rotation(config)}"


def pytest_itemcollected(item):
    chosen = item.callspec.params if hasattr(item, "callspec") else {}
    if "hopper" in (*item.fixturenames, chosen.get("gpu")) or chosen.get("device") == ("hopper", "cuda:0"):
        item.add_marker("hopper")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("whole_suite"):
        dropped = sampling.left_out(items, _rotation(config)) | sampling.out_of_turn(items, _rotation(config))
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]


@pytest.fixture(params=TARGETS, ids="-".join)
def device(request, monkeypatch):
    """Runs a test on every back end of every device here."""
    backend, name = request.param
    if request.param == ("triton", "cpu") and hypothesis.is_hypothesis_test(request.function):
        few = settings(max_examples=INTERPRETED_EXAMPLES)
        monkeypatch.setattr(request.function, "_hypothesis_internal_use_settings", few)
    with fg.settings(backend=backend):
        yield torch.device(name)


def _gpu_for(backend):
    if (backend, "cuda:0") not in TARGETS:
        pytest.skip(f"needs a GPU for the {backend} back end")
    with fg.settings(backend=backend):
        yield torch.device("cuda:0")
    if torch.cuda.memory_reserved() > 2 << 30:  # other workers share the GPU
        torch.cuda.empty_cache()


@pytest.fixture
def hopper():
    """A Hopper GPU."""
    yield from _gpu_for("hopper")


@pytest.fixture(params=["hopper", "triton"])
def gpu(request):
    """A GPU, with each back end that has kernels for it."""
    yield from _gpu_for(request.param)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _deep_gemm_knobs():
    yield
    deep_gemm._knobs.knobs.clear()
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)


@pytest.fixture
def allow_tf32():
    """Call it to allow TF32 for the rest of the test."""
    before = torch.backends.cuda.matmul.fp32_precision
    yield lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    torch.backends.cuda.matmul.fp32_precision = before
