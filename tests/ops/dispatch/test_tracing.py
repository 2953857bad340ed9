"""Whatever torch wraps or traces is right or refused: never a crash, and never stale values."""

import copy
import functools
import io
from contextlib import contextmanager

import formats
import pytest
import torch
from caches import cold_caches
from calls import MAKERS, bytes_of, case_of, moved
from support import BF16, FP32, FP64, assert_grouped_right, ends_of, operand, routed, same_bits
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import finegemm as fg
from finegemm.compat import deep_gemm as dg

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated"),
]
EVERY_OPERATION = pytest.mark.parametrize("name", MAKERS)
PRODUCTS = "matmul", "int4", "nvfp4", "quantize", "grouped_mm", "moe", "layer", "drop-in"
NO_OPERATOR = "drop_in_prenorm", "drop_in_logits"


def freed(x, left=0):
    x = moved(x, 16)
    x.untyped_storage().resize_(left)
    return x


def fake(x):
    return FakeTensorMode().from_tensor(x)


SPOILERS = {
    "freed": freed,
    "shrunk": lambda x: freed(x, 16 * x.itemsize),
    "fake": fake,
    "wrapper": lambda x: TwoTensor(x, moved(x)),
    "functional": torch._to_functional_tensor,
    "negated": torch._neg_view,
}


def products(device):
    """Functions that pass each of their tensors straight to an operation."""
    x, w, stack = (
        operand((5, 256), (1, 128), device),
        *(operand(n, (128, 128), device) for n in ((128, 256), (2, 256, 256))),
    )
    floats, ids = operand((5, 256), BF16, device), torch.zeros(5, 1, dtype=torch.int32, device=device)
    out, offs, q = operand((5, 128), BF16, device), ends_of([2, 3], device), fg.Quantized
    layer = fg.nn.Linear(256, 128, False, device, trainable=False)
    int4, nvfp4 = (formats.weights(kind, (128, 256), device) for kind in ("int4-32z", "nvfp4"))
    return {
        "int4": (
            lambda x, b, t, z: fg.matmul(x, q(b, t, (1, 32), format="int4", zero_points=z).mT),
            [floats, int4.data, int4.scales, int4.zero_points],
        ),
        "nvfp4": (
            lambda x, b, t, g: fg.matmul(x, q(b, t, format="nvfp4", global_scale=g).mT),
            [floats, nvfp4.data, nvfp4.scales, nvfp4.global_scale],
        ),
        "matmul": (
            lambda a, s, b, t, bias, out: fg.matmul(q(a, s, (1, 128)), q(b, t).mT, bias=bias, out=out),
            [x.data, x.scales, w.data, w.scales, out[0].clone(), out],
        ),
        "quantize": (lambda x, data, scales: fg.quantize(x, out=q(data, scales, (1, 128))), [floats, x.data, x.scales]),
        "grouped_mm": (
            lambda x, b, t, offs: fg.grouped_mm(x, q(b, t), offs=offs),
            [floats, stack.data, stack.scales, offs],
        ),
        "moe": (
            lambda x, b, t, ids, weights: fg.moe(x, (q(b, t), stack), stack, ids, weights),
            [floats, stack.data, stack.scales, ids, ids.float()],
        ),
        "layer": (
            lambda x, b, t: torch.func.functional_call(layer, {"weight": b, "weight_scale_inv": t}, x),
            [floats, w.data, w.scales],
        ),
        "drop-in": (
            lambda a, s, b, t, d: dg.fp8_gemm_nt((a, s), (b, t), d),
            [x.data, x.scales, w.data, w.scales, out],
        ),
    }


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_tensor_whose_values_are_not_at_its_address_is_refused_also_after_a_plain_one(device, name, spoiler):
    function, tensors = products(device)[name]
    function(*tensors)
    for i, x in enumerate(tensors):
        with pytest.raises((TypeError, ValueError, RuntimeError), match=r"no memory|resolve_neg"):
            function(*tensors[:i], SPOILERS[spoiler](x), *tensors[i + 1 :])


def test_a_storage_that_is_freed_and_brought_back(device):
    layer, x = fg.nn.Linear(256, 128, device=device, trainable=False), operand((5, 256), BF16, device)
    expected, values, weights = layer(x), layer.weight.clone(), fg.Quantized(layer.weight, layer.weight_scale_inv)
    layer.weight.untyped_storage().resize_(0)
    for call in lambda: layer(x), weights.dequantize, lambda: weights.to("cpu"):
        with pytest.raises(ValueError, match="no memory for it; if its storage was freed"):
            call()
    layer.weight.untyped_storage().resize_(values.nbytes)
    layer.weight.copy_(values)
    assert same_bits(layer(x), expected)


def test_what_torch_would_read_is_refused_too_once_it_is_freed(device):
    a = torch.eye(130, device=device)
    for call in (
        lambda x: fg.matmul(x, a),
        fg.linalg.cholesky,
        lambda x: fg.linalg.solve(a, x, emulate="always"),
        lambda x: dg.per_block_cast_to_fp8(x, False),
        fg.nn.Linear(130, 8, device=device),
    ):
        call(a)
        with pytest.raises((ValueError, RuntimeError), match=r"no memory|out of bounds for storage"):
            call(freed(a))


@EVERY_OPERATION
@pytest.mark.parametrize("options", [{}, {"tracing_mode": "fake"}, {"pre_dispatch": True}], ids=str)
def test_make_fx_records_the_operation(device, name, options):
    case, trace = case_of(name, 3, device), make_fx(lambda *tensors: case.on(*tensors), **options)
    others = [moved(x) for x in case.tensors]
    if name != "linalg":  # which needs a matrix that it can factor
        for x in others:
            bytes_of(x).zero_()
    if name in NO_OPERATOR:
        with pytest.raises(RuntimeError, match="cannot run under a tracer"):
            trace(*others)
    else:
        case.check(trace(*others)(*case.tensors))
    assert torch.is_grad_enabled()


@EVERY_OPERATION
def test_a_mode_that_only_looks_on_changes_nothing(device, name):
    case = case_of(name, 1, device)
    with FlopCounterMode(display=False):
        results = case.on(*case.tensors)
    case.check(results)


@pytest.mark.parametrize("name", PRODUCTS)
def test_real_tensors_among_fake_ones(device, name):
    function, tensors = products(device)[name]
    expected, before = function(*tensors), [x.clone() for x in tensors]
    with FakeTensorMode(), pytest.raises(AssertionError, match="convert all Tensors to FakeTensors"):
        function(*tensors)
    with FakeTensorMode(allow_non_fake_inputs=True):
        found = function(*tensors)
    assert expected is None or found.shape == expected.shape
    assert all(map(same_bits, tensors, before))


def model_of(device, training):
    layers = torch.nn.Linear(256, 128), torch.nn.Tanh(), torch.nn.Linear(128, 64)
    return fg.convert(torch.nn.Sequential(*layers).to(device), training)


@pytest.mark.parametrize("training", [False, True])
def test_a_traced_model_follows_its_input(device, training):
    model, (x, y) = model_of(device, training), operand((2, 9, 256), FP32, device)
    with torch.no_grad():
        for traced in make_fx(model)(x), torch.export.export(model, (x,)).module():
            assert same_bits(traced(y), model(y))
    if hasattr(torch.jit, "trace"):
        with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
            torch.jit.trace(model, x)


TRANSFORMS = {
    "vmap": lambda f, x: torch.vmap(f)(x[None])[0],
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,))[1],
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
}


def of_one_float(device):
    """Every operation that takes a float x [5, 256]."""
    functions = {
        name: functools.partial(lambda f, rest, x: f(x, *rest), f, t[1:]) for name, (f, t) in products(device).items()
    }
    experts, offs, w = fg.nn.Experts(2, 256, 128, device), ends_of([2, 3], device), operand((8, 256), BF16, device)
    ids = torch.zeros(5, 1, dtype=torch.int64, device=device)
    return [
        *(functions[name] for name in ("quantize", "grouped_mm", "moe", "layer")),
        lambda x: fg.matmul(x, w.mT),
        lambda x: dg.bf16_gemm_nt(x, w, w.new_empty(5, 8)),
        fg.nn.Linear(256, 8, device=device),
        lambda x: experts(x, offs=offs),
        lambda x: experts(x, ids, ids.float()),
    ]


@pytest.mark.filterwarnings("ignore:finegemm. x needs a gradient")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_torch_func_is_refused_by_name(device, transform):
    x = operand((5, 256), BF16, device)
    for function in of_one_float(device):
        function(x)
        with pytest.raises(TypeError, match=r"takes part in a transform of torch\.func"):
            TRANSFORMS[transform](function, x)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_under_torch_func_constants_and_high_precision_products_are_right(device, transform):
    x, w, half = operand((5, 8), FP64, device), operand((8, 8), FP64, device), operand((8, 8), BF16, device)
    constant = fg.matmul(half, half)
    found = TRANSFORMS[transform](lambda x: fg.matmul(x, w, emulate="always") * fg.matmul(half, half)[:5], x)
    torch.testing.assert_close(found, TRANSFORMS[transform](lambda x: x @ w * constant[:5], x))


def test_a_tangent_is_refused_and_never_dropped(device):
    x = operand((5, 256), BF16, device)
    for function in of_one_float(device):
        with forward_ad.dual_level():
            function(x)
            with pytest.raises(TypeError, match="has a tangent"):
                function(forward_ad.make_dual(x, x))


def test_a_compiled_tangent_is_refused_too(device):
    x = operand((8, 8), BF16, device)
    torch.compiler.reset()
    with pytest.raises(TypeError, match=r"torch\.func"):
        torch.compile(lambda y: torch.func.jvp(lambda z: fg.matmul(z, x), (y,), (y,)), backend="aot_eager")(x.clone())


@pytest.mark.parametrize("saves", ["nothing", "products", "ours", "everything"])
@pytest.mark.parametrize("training", [False, True])
def test_selective_checkpointing_sees_and_saves_the_products(device, training, saves):
    model, x, seen = model_of(device, training), operand((9, 256), FP32, device).requires_grad_(), []
    inputs = [x, *model.parameters()] if training else [x]

    def policy(context, operator, *arguments, **keywords):
        seen.append(operator)
        is_product = operator is torch.ops.finegemm.matmul.default
        wanted = {"products": is_product, "ours": operator.namespace == "finegemm", "everything": True}.get(saves)
        return CheckpointPolicy.MUST_SAVE if wanted else CheckpointPolicy.PREFER_RECOMPUTE

    def forward(x):
        return model(x).sin()

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    expected, plain = routed(lambda: torch.autograd.grad(forward(x).sum(), inputs))
    with torch.autograd.set_multithreading_enabled(False):  # autograd's own thread would not see the back end's setting
        found, rows = routed(
            lambda: torch.autograd.grad(checkpoint(forward, x, use_reentrant=False, context_fn=contexts).sum(), inputs)
        )
    assert all(map(same_bits, found, expected))
    assert torch.ops.finegemm.matmul.default in seen
    ours, usual = (sum(row.calls for row in x if row.operation == "matmul") for x in (rows, plain))
    assert ours - usual == (2 if saves == "nothing" else 0)


@pytest.mark.parametrize("change", ["quantize", "load_state_dict", "scales"])
@pytest.mark.parametrize("name", ["matmul", "grouped_mm", "moe"])
def test_a_backward_pass_refuses_weights_that_have_changed(device, name, change):
    layer, x = fg.nn.Experts(1, 128, 128, device, trainable=False), operand((5, 128), BF16, device).requires_grad_()
    w, ids = fg.Quantized(layer.down_proj, layer.down_proj_scale_inv), torch.zeros(5, 1, device=device).long()
    y = {
        "matmul": lambda: fg.matmul(x, w[0].mT),
        "grouped_mm": lambda: fg.grouped_mm(x, w.mT, offs=ends_of([5], device)),
        "moe": lambda: layer(x, ids, ids + 1.0),
    }[name]()
    {
        "quantize": lambda: fg.quantize(torch.ones(1, 128, 128, device=device), (128, 128), out=w),
        "load_state_dict": lambda: layer.load_state_dict(fg.nn.Experts(1, 128, 128).state_dict()),
        "scales": lambda: w.scales.mul_(2),
    }[change]()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_weights_from_inference_mode_give_the_gradient_of_their_old_values(device):
    x, values = operand((5, 128), BF16, device).requires_grad_(), operand((128, 128), BF16, device)
    (expected,) = torch.autograd.grad(fg.matmul(x, fg.quantize(values, (128, 128))).sum(), x)
    with torch.inference_mode():
        w = fg.quantize(values, (128, 128))
    y = fg.matmul(x, w)
    with torch.inference_mode():
        fg.quantize(2 * values, (128, 128), out=w)
    assert same_bits(torch.autograd.grad(y.sum(), x)[0], expected)


def _reloaded(x):
    torch.save(x, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _reloaded, lambda x: x.to("cpu")], ids=["copy", "save", "to"])
def test_a_copy_of_quantised_groups_is_as_good_or_as_stale_as_the_original(device, duplicate):
    x, offs = operand((300, 64), BF16, device), ends_of([100, 0, 150], device).sub_(1).add_(1)
    original = fg.quantize(x, (128, 1), offs=offs)
    twin = duplicate(original)
    with fg.settings(backend="auto" if twin.device != device else None):
        assert_grouped_right(fg.grouped_mm(twin.mT, twin, offs=twin.offs), twin.mT, twin, {"offs": twin.offs})
    assert torch.equal(twin.dequantize().cpu(), original.dequantize().cpu())
    offs += 1
    stale = duplicate(original)
    twin.offs.add_(1)
    for call in lambda: fg.grouped_mm(stale.mT, stale, offs=stale.offs), stale.dequantize, twin.dequantize:
        with pytest.raises(ValueError, match="offs was changed"):
            call()


@contextmanager
def _setting(setter, value, before):
    setter(value)
    try:
        yield
    finally:
        setter(before)


DEFAULTS = {
    "bfloat16": lambda: _setting(torch.set_default_dtype, BF16, FP32),
    "float64": lambda: _setting(torch.set_default_dtype, FP64, FP32),
    "meta device": lambda: torch.device("meta"),
    "bfloat16 products": lambda: _setting(torch.set_float32_matmul_precision, "medium", "highest"),
    "deterministic": lambda: _setting(torch.use_deterministic_algorithms, True, False),
    "autocast": lambda: torch.autocast("cuda" if torch.cuda.is_available() else "cpu", torch.float16),
}


@EVERY_OPERATION
@pytest.mark.rotating(every=3)
@pytest.mark.parametrize("default", DEFAULTS)
def test_torchs_defaults_change_no_bit(device, monkeypatch, name, default):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    for form in range(4):
        case = case_of(name, form, device)
        with cold_caches(), DEFAULTS[default]():
            found = [x.clone() for x in case.on(*case.tensors)]
        case.check(found)
        assert all(map(same_bits, found, case.on(*case.tensors)))


def test_unscaled_fp8_ones_under_another_default_dtype(device):
    ones, d = torch.ones(128, 128, device=device).to(torch.float8_e4m3fn), torch.empty(128, 128, device=device)
    with DEFAULTS["bfloat16"]():
        dg.cublaslt_gemm_nt(ones, ones, d)
    assert (d == 128).all()


@pytest.mark.parametrize("value", [1.0, torch.tensor(1).numpy()[()]], ids=repr)
def test_a_switch_that_is_refused_is_refused_after_an_equal_one(device, value):
    x = operand((8, 128), BF16, device)
    fg.matmul(x, x.mT, fp8=True), fg.quantize(x, power_of_two=True)
    for call in lambda: fg.matmul(x, x.mT, fp8=value), lambda: fg.quantize(x, power_of_two=value):
        with pytest.raises(TypeError, match="expected True or False"):
            call()
