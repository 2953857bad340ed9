"""`rms_norm=`, `residual=` and `mlp`."""

import formats
import pytest
import torch
from formats import mlp_case, weights_of
from support import (
    BF16,
    FP16,
    FP32,
    FP64,
    LAYOUTS,
    activated,
    as_multiplied,
    assert_mlp_right,
    assert_right,
    assert_surroundings_untouched,
    blank,
    compiled,
    forget_plans,
    laid_out,
    norm_for,
    operand,
    routed,
    same_bits,
)

import finegemm as fg
from finegemm import reference
from finegemm.backends.interface import Activation
from finegemm.ops import matmul as matmul_module
from finegemm.ops import product
from finegemm.ops.rows import normed

KINDS = ["fp8", "bf16", "fp16", *formats.MAIN, "fp8-tensor"]


def _tokens(shape, dtype, device):
    """Each row has a size of its own."""
    return (torch.randn(shape, device=device) * torch.rand((*shape[:-1], 1), device=device).mul(4).exp()).to(dtype)


def _assert_same(found, expected):
    assert same_bits(found.data, expected.data)
    assert same_bits(found.scales, expected.scales)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_the_norm_rounds_where_llamas_does(dtype):
    layer = pytest.importorskip("transformers.models.llama.modeling_llama").LlamaRMSNorm(576, 1e-5)
    x, (weight, eps) = _tokens((200, 576), dtype, "cpu"), norm_for(576, dtype, "cpu")
    layer.weight.data = weight
    found, expected = reference.rms_norm(x, weight, eps), layer(x).detach()
    # Only the order of the sum differs. One rounding less would change a quarter of the values.
    assert (found != expected).float().mean() < 1e-3
    torch.testing.assert_close(found, expected, rtol=2 * torch.finfo(dtype).eps, atol=2**-24)


@pytest.mark.memcheck
@pytest.mark.parametrize("block", [(1, 128), (1, None)])
@pytest.mark.parametrize(
    ("shape", "dtype", "weight_dtype", "layout"),
    [
        ((1, 4096), BF16, BF16, "rows"),
        ((2, 3, 576), FP16, FP16, "padded rows"),
        ((5, 1), BF16, BF16, "rows"),
        ((3, 333), FP32, FP32, "odd start"),
        ((17, 2880), BF16, FP32, "columns"),
        ((2, 8200), FP32, FP32, "rows"),
        ((140, 1032), BF16, BF16, "rows"),
    ],
)
def test_quantize_has_the_bits_of_the_norm_and_then_quantize(device, block, shape, dtype, weight_dtype, layout):
    x, (weight, eps) = laid_out(_tokens(shape, dtype, device), layout), norm_for(shape[-1], weight_dtype, device)
    expected = reference.quantize(reference.rms_norm(x, weight, eps), block, power_of_two := dtype == FP16)
    out = laid_out(fg.quantize(x, block, power_of_two=power_of_two), layout)
    for room, own in (None, weight), (out, laid_out(weight[None], layout)[0]):
        _assert_same(fg.quantize(x, block, power_of_two=power_of_two, rms_norm=(own, eps), out=room), expected)
    assert_surroundings_untouched(out.data)
    assert_surroundings_untouched(out.scales)


@pytest.mark.kernels
@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 333), (140, 1032), (2, 16384), (2, 16385)])
def test_the_norm_has_the_bits_of_its_reference(device, dtype, shape):
    x, (weight, eps) = _tokens(shape, dtype, device), norm_for(shape[-1], dtype, device)
    for layout, own in ("padded rows", weight), ("strided", weight.half()):
        assert same_bits(normed(laid_out(x, layout), own, eps, {}), reference.rms_norm(x, own, eps))


@pytest.mark.kernels
@pytest.mark.memcheck
@pytest.mark.parametrize(("dtype", "columns"), [(BF16, 1032), (FP16, 203)])
@pytest.mark.parametrize("activation", [Activation(), Activation("swiglu_oai", 7), Activation("geglu")])
def test_the_activation_is_rounded_once_over_the_whole_range(device, activation, dtype, columns):
    x = 4 * torch.randn(2, 3, 2 * columns, device=device)
    x[0, 0, :7] = x.new_tensor([0, 1e-30, 95, -95, 1000, -1e30, torch.nan])
    x[0, 1, -1] = torch.nan
    found, exact = activated(x, activation, dtype), reference.activate(*x.double().chunk(2, -1), *activation)
    rtol = 0.51 * torch.finfo(dtype).eps
    torch.testing.assert_close(found.double(), exact, rtol=rtol, atol=1e-5, equal_nan=True)
    assert_surroundings_untouched(found)


@pytest.mark.parametrize(("format", "block"), [("fp8", (128, 128)), ("fp8", (128, 1)), ("mxfp4", None), ("int8", None)])
def test_quantize_norms_for_every_format(device, format, block):
    x, norm = _tokens((2, 9, 160), BF16, device), norm_for(160, BF16, device)
    expected = reference.quantize(reference.rms_norm(x, *norm), block, format=format)
    _assert_same(fg.quantize(x, block, format=format, rms_norm=norm), expected)


def test_quantize_norms_only_the_counted_rows(device):
    x, norm = _tokens((2, 9, 160), BF16, device), norm_for(160, BF16, device)
    counts = torch.tensor([4, 0], device=device)
    x[0, 4:] = x[1] = torch.nan
    _assert_same(fg.quantize(x, counts=counts, rms_norm=norm), fg.quantize(reference.rms_norm(x, *norm), counts=counts))


@pytest.mark.parametrize("kind", KINDS)
def test_matmul_norms_and_adds_the_residual(device, kind):
    dtype = FP16 if kind == "fp16" else BF16
    x, w, norm = _tokens((2, 5, 288), dtype, device), weights_of(kind, (72, 288), device), norm_for(288, dtype, device)
    bias, residual = operand((72,), dtype, device), operand((2, 5, 72), dtype, device)
    found, rows = fg.matmul(x, w.mT, bias=bias, rms_norm=norm, residual=residual), reference.rms_norm(x, *norm)
    assert found.dtype == dtype
    assert_right(found, as_multiplied(rows, w), w.mT, bias, residual)
    apart = fg.matmul(rows, w.mT, out_dtype=FP32, batch_invariant=True)
    assert same_bits(fg.matmul(x, w.mT, out_dtype=FP32, rms_norm=norm, batch_invariant=True), apart)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_residual_has_any_strides_and_may_be_out(device, dtype, layout):
    x, w = operand((3, 2, 128), (1, 128), device), weights_of("fp8", (40, 128), device)
    residual, out = laid_out(operand((3, 2, 40), dtype, device), layout), blank((3, 2, 40), dtype, device)
    old = residual.clone()
    for room in None, out, residual:
        found = fg.matmul(x, w.mT, residual=residual, out=room)
        assert found.dtype == dtype
        assert_right(found, x, w.mT, old)
    assert_surroundings_untouched(out)
    assert_surroundings_untouched(residual)


@pytest.mark.parametrize(
    ("a", "b"), [((64,), (64, 8)), ((5, 64), (64,)), ((64,), (64,)), ((5, 64), (2, 64, 8)), ((2, 1, 5, 64), (3, 64, 8))]
)
def test_the_ends_take_every_shape_of_matmul(device, a, b):
    x, w, norm = _tokens(a, BF16, device), operand(b, BF16, device), norm_for(64, BF16, device)
    residual = operand((x @ w).shape[-1:], FP32, device).expand((x @ w).shape)
    assert_right(fg.matmul(x, w, rms_norm=norm, residual=residual), reference.rms_norm(x, *norm), w, residual)


@pytest.mark.parametrize(("m", "hidden", "inner"), [(0, 128, 128), (3, 0, 128), (3, 128, 0)])
def test_empty_sides_leave_the_residual(device, m, hidden, inner):
    x, norm = operand((m, hidden), BF16, device), norm_for(hidden, BF16, device)
    gate_up, down = operand((2 * inner, hidden), BF16, device), operand((hidden, inner), BF16, device)
    residual = operand((m, inner), BF16, device)
    for fp8 in False, True:
        assert same_bits(fg.mlp(x, gate_up, down, rms_norm=norm, residual=x, fp8=fp8), x)
        assert same_bits(fg.matmul(x, down, rms_norm=norm, residual=residual, fp8=fp8), residual)


@pytest.mark.parametrize("kind", ["fp8", "int4-32z"])
def test_long_operands_go_in_pieces(device, monkeypatch, kind):
    forget_plans(monkeypatch)
    monkeypatch.setattr(matmul_module, "QUANTIZED_AT_ONCE", 512 * 128)
    monkeypatch.setattr(product, "SUMS_AT_ONCE", 1)
    monkeypatch.setattr(product, "WIDENED_AT_ONCE", (1, 1))
    (x, pair, down), norm = mlp_case(kind, 520, 128, 160, device), norm_for(128, BF16, device)
    assert_mlp_right(fg.mlp(x, pair, down, rms_norm=norm, residual=x), x, pair, down, norm, residual=x)
    w, residual = pair[0], operand((520, 160), BF16, device)
    found = fg.matmul(x, w.mT, rms_norm=norm, residual=residual, backend="torch")
    assert_right(found, as_multiplied(reference.rms_norm(x, *norm), w), w.mT, residual)


def test_the_ends_of_a_product_in_high_precision(device):
    x, w, residual = (operand(shape, FP32, device) for shape in ((5, 64), (64, 8), (5, 8)))
    norm, out = norm_for(64, FP32, device), residual.clone()
    assert fg.matmul(x, w, rms_norm=norm, residual=out, out=out, emulate="never") is out
    assert_right(out, reference.rms_norm(x, *norm), w, residual)
    x, w, residual = x.double(), w.double(), residual.double()
    torch.testing.assert_close(fg.matmul(x, w, residual=residual, emulate="never"), residual + x @ w)


@pytest.mark.memcheck
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_pair", [False, True])
def test_mlp_in_every_format(device, kind, is_pair):
    x, _, down = mlp_case(kind, 6, 160, 256, device)
    gate_up, norm = weights_of(kind, (512, 160), device, 160**-0.5), norm_for(160, x.dtype, device)
    pair, residual = (gate_up[:256], gate_up[256:]), operand((6, 160), x.dtype, device)
    found = fg.mlp(
        x.view(2, 3, -1), pair if is_pair else gate_up, down, rms_norm=norm, residual=residual.view(2, 3, -1)
    )
    assert (found.shape, found.dtype) == ((2, 3, 160), x.dtype)
    assert_mlp_right(found.flatten(0, 1), x, pair, down, norm, residual=residual)


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oai", "geglu", lambda gate, up: gate.tanh() * up])
def test_mlp_takes_the_keywords_of_moe(device, kind, activation):
    x, pair, down = mlp_case(kind, 5, 136, 203, device)
    biases = [operand((n,), dtype, device) for n, dtype in ((203, BF16), (203, BF16), (136, FP32))]
    options, out = {"activation": activation, "swiglu_limit": 1.5}, blank((5, 136), FP16, device)
    for gate_up_bias in biases[:2], torch.cat(biases[:2]):
        gate_up = torch.cat(pair) if kind == "bf16" else pair
        assert fg.mlp(x, gate_up, down, out=out, gate_up_bias=gate_up_bias, down_bias=biases[2], **options) is out
        assert_mlp_right(out, x, pair, down, biases=biases, **options)
    assert_surroundings_untouched(out)


@pytest.mark.parametrize("kind", ["fp8", "bf16", "mxfp4", "int8", "fp8-row"])
def test_mlp_takes_fp8_tokens(device, kind):
    x, pair, down = mlp_case(kind, 5, 128, 160, device)
    *taken, last = (reference.quantize(w, (128, 128)) if kind == "bf16" else w for w in (*pair, down))
    assert_mlp_right(fg.mlp(x, pair, down, fp8=True), x, taken, last, fp8=True)
    assert_mlp_right(fg.mlp(xq := fg.quantize(x), pair, down), xq, taken, last)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_mlp_may_update_its_input_in_place(device, kind):
    (x, pair, down), norm = mlp_case(kind, 3, 128, 128, device), norm_for(128, BF16, device)
    old = x.clone()
    assert fg.mlp(x, pair, down, rms_norm=norm, residual=x, out=x) is x
    assert_mlp_right(x, old, pair, down, norm, residual=old)
    old = x.clone()
    assert_mlp_right(fg.mlp(x, pair, down, residual=x, out=x), old, pair, down, residual=old)


@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_mlp_takes_any_leading_axes(device, kind):
    (x, pair, down), norm = mlp_case(kind, 12, 128, 128, device), norm_for(128, BF16, device)
    for y in x[0], x.view(2, 3, 2, 128).transpose(0, 2), x.view(3, 4, 128)[:, :2]:
        found, rows = fg.mlp(y, pair, down, rms_norm=norm, residual=y), y.reshape(-1, 128)
        assert found.shape == y.shape
        assert_mlp_right(found.reshape(-1, 128), rows, pair, down, norm, residual=rows)


@pytest.mark.parametrize("kind", ["fp8", "bf16", "mxfp4", "fp8-row"])
def test_the_fused_ends_are_batch_invariant(device, kind):
    sizes, hidden = ((1, 16, 130, 2100), 2048) if device.type == "cuda" else ((1, 3, 20), 160)
    (x, pair, down), norm = mlp_case(kind, sizes[-1], hidden, hidden, device), norm_for(hidden, BF16, device)
    residual, options = x.float(), {"rms_norm": norm, "batch_invariant": True}
    rows = [fg.mlp(x[:m], pair, down, residual=residual[:m], **options)[0] for m in sizes]
    assert all(same_bits(row, rows[0]) for row in rows)


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
def test_a_value_that_is_not_finite_shows_in_its_row_alone(device, kind):
    (x, pair, down), norm = mlp_case(kind, 4, 128, 128, device), norm_for(128, BF16, device)
    x[0, 5], x[1, 7], x[2] = torch.nan, torch.inf, 0
    found = fg.mlp(x, pair, down, rms_norm=norm, swiglu_limit=7)
    assert found[:2].isnan().all()
    assert_mlp_right(found[2:], x[2:], pair, down, norm, swiglu_limit=7)


def _in_fp64(name, x, weight, gate_up, down, bias, residual):
    inner = torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-5) @ gate_up.mT + bias
    return inner + residual.repeat(1, 1, 2) if name == "matmul" else residual + _swiglu(inner) @ down.mT


def _swiglu(inner):
    return reference.swiglu(*inner.chunk(2, -1), None)


def _fused(name, fp8=False):
    def call(x, weight, gate_up, down, bias, residual):
        ends = {"rms_norm": (weight, 1e-5), "fp8": fp8}
        if name == "matmul":
            return fg.matmul(x, gate_up.mT, bias=bias, residual=residual.repeat(1, 1, 2), **ends)
        return fg.mlp(x, gate_up, down, gate_up_bias=bias, residual=residual, **ends)

    return call


def _leaves(device):
    x, pair, down = mlp_case("bf16", 6, 128, 128, device)
    others = operand((256,), BF16, device), operand((2, 3, 128), BF16, device)
    return [3 * x.view(2, 3, 128), norm_for(128, BF16, device)[0], torch.cat(pair), down, *others]


@pytest.mark.parametrize("name", ["matmul", "mlp"])
@pytest.mark.parametrize("fp8", [False, True])
def test_gradients(device, name, fp8):
    leaves = [x.requires_grad_() for x in _leaves(device)]
    exact = [x.detach().double().requires_grad_() for x in leaves]
    y = _fused(name, fp8)(*leaves)
    y.backward(gradient := torch.randn_like(y))
    (z := _in_fp64(name, *exact)).backward(gradient.double())
    pairs = [(x.grad, other.grad) for x, other in zip(leaves, exact, strict=True) if other.grad is not None]
    assert len(pairs) == 5 + (name == "mlp")
    for found, expected in (y, z), *pairs:
        most = (0.15 if fp8 else 0.01) * expected.abs().max().item()
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=most)


@pytest.mark.parametrize("kind", ["fp8", "mxfp4", "int4-32z"])
def test_gradients_pass_through_quantized_weights(device, kind):
    x, weight, *_ = (x.requires_grad_() for x in _leaves(device))
    gate_up, down = (weights_of(kind, (n, 128), device, 128**-0.5) for n in (256, 128))
    y = fg.mlp(x, gate_up, down, rms_norm=(weight, 1e-5), residual=x)
    exact = [leaf.detach().double().requires_grad_() for leaf in (x, weight)]
    z = _in_fp64("mlp", *exact, gate_up.dequantize(FP64), down.dequantize(FP64), 0, exact[0])
    gradient = torch.randn_like(y)
    found, expected = torch.autograd.grad(y, (x, weight), gradient), torch.autograd.grad(z, exact, gradient.double())
    for own, other in zip(found, expected, strict=True):
        most = (0.1 if kind == "fp8" else 0.02) * other.abs().max().item()
        torch.testing.assert_close(own.double(), other, rtol=0, atol=most)


def test_quantize_warns_that_the_norms_weight_gets_no_gradient():
    with pytest.warns(UserWarning, match="none flows through quantize"):
        fg.quantize(X, rms_norm=(ONES.clone().requires_grad_(), 1e-6))


@pytest.mark.parametrize("index", [1, 5], ids=["weight", "residual"])
@pytest.mark.parametrize("name", ["matmul", "mlp"])
def test_one_end_alone_may_need_a_gradient(device, name, index):
    leaves = _leaves(device)
    leaves[index].requires_grad_()
    _fused(name)(*leaves).sum().backward()
    assert leaves[index].grad.abs().sum() > 0


def test_a_compiled_call_has_the_same_bits_for_any_number_of_rows(device):
    (x, pair, down), norm = mlp_case("fp8", 9, 128, 128, device), norm_for(128, BF16, device)
    gate_up, int4 = weights_of("fp8", (256, 128), device, 0.1), weights_of("int4", (128, 128), device, 0.1)

    def layer(x):
        y = fg.matmul(x, int4.mT, rms_norm=norm, residual=x)
        fg.matmul(fg.quantize(x, rms_norm=norm), down.mT, residual=y, out=y)
        fg.mlp(y, gate_up, down, rms_norm=norm, residual=y, out=y)
        return fg.mlp(y, pair, down, residual=y)

    function = compiled(layer, device, dynamic=True)
    assert same_bits(function(x), layer(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert same_bits(function(y := x[:5].clone()), layer(y))


def test_compiled_gradients_are_the_eager_ones(device):
    x, weight, gate_up, down, *_ = (x.requires_grad_() for x in _leaves(device))

    def layer(x):
        return fg.mlp(y := fg.matmul(x, down, residual=x), gate_up, down, rms_norm=(weight, 1e-5), residual=y)

    found, expected = (torch.autograd.grad(f(x).sum(), (x, weight, gate_up)) for f in (compiled(layer, device), layer))
    for own, other in zip(found, expected, strict=True):
        torch.testing.assert_close(own, other, rtol=0, atol=0.02 * other.abs().max().item())


def test_the_monitor_sees_every_step(device):
    (x, pair, down), norm = mlp_case("bf16", 9, 128, 160, device), norm_for(128, BF16, device)
    _, rows = routed(lambda: fg.mlp(x, torch.cat(pair), down, rms_norm=norm, residual=x))
    steps = {("rms_norm", (9, 128)), ("matmul", (9, 320, 128)), ("swiglu", (9, 160)), ("matmul", (9, 128, 160))}
    assert {(row.operation, row.shape) for row in rows} == steps


X, W, ONES = torch.ones(4, 128, dtype=BF16), torch.ones(128, 128, dtype=BF16), torch.ones(128, dtype=BF16)
CALLS = {
    "matmul": lambda x=X, **options: fg.matmul(x, fg.quantize(W, (128, 128)), **options),
    "mlp": lambda x=X, **options: fg.mlp(x, (W, W), W, fp8=True, **options),
    "quantize": lambda x=X, **options: fg.quantize(x, **options),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rms_norm": ONES}, TypeError, r"expected \(weight, eps\)"),
        ({"rms_norm": (None, 1e-6)}, TypeError, "weight is None"),
        ({"rms_norm": (1e-6, ONES)}, TypeError, "weight is a float"),
        ({"rms_norm": (ONES[:64], 1e-6)}, ValueError, r"weight has shape \(64,\).*expected \(128\)"),
        ({"rms_norm": (ONES[None], 1e-6)}, ValueError, r"weight has shape \(1, 128\)"),
        ({"rms_norm": (ONES.int(), 1e-6)}, TypeError, "weight is torch.int32"),
        ({"rms_norm": (ONES.to("meta"), 1e-6)}, (TypeError, ValueError), "weight is on meta"),
        ({"rms_norm": (ONES, None)}, TypeError, "eps is a NoneType"),
        ({"rms_norm": (ONES, [1e-6])}, TypeError, "eps is a list"),
        ({"rms_norm": (ONES, -1.0)}, ValueError, "eps is -1.0"),
        ({"rms_norm": (ONES, torch.nan)}, ValueError, "eps is nan"),
        ({"rms_norm": (ONES, 1e-6), "x": X.to(FP64)}, TypeError, "is torch.float64, but rms_norm takes"),
    ],
)
def test_a_bad_norm_is_refused(name, options, error, message):
    with pytest.raises(error, match=message):
        CALLS[name](**options)


@pytest.mark.parametrize("name", ["matmul", "mlp"])
def test_a_bad_residual_or_overlap_is_refused_before_anything_is_written(name):
    room = torch.zeros(129, 128, dtype=BF16)
    out = room[:4]
    for options, error, message in [
        ({"residual": 1.0}, TypeError, "residual is a float"),
        ({"residual": X[0]}, ValueError, r"residual has shape \(128,\); expected the result's, \(4, 128\)"),
        ({"residual": X.int()}, TypeError, "residual is torch.int32"),
        ({"residual": X.float()}, TypeError, "residual is torch.float32, but the result is to be torch.bfloat16"),
        ({"residual": X.to("meta")}, ValueError, "residual is on meta"),
        ({"residual": room[1:5]}, ValueError, "out overlaps residual"),
        ({"residual": room[::2][:4]}, ValueError, "out overlaps residual"),
        ({"residual": X.clone().requires_grad_()}, ValueError, "needs a gradient"),
        ({"rms_norm": (room[1], 1e-6)}, ValueError, "out overlaps rms_norm's weight"),
        ({"rms_norm": (ONES, 1e-6), "x": fg.quantize(X)}, TypeError, "pass rms_norm to quantize"),
    ]:
        with pytest.raises(error, match=message):
            CALLS[name](out=out, **options)
    assert not room.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fg.matmul(X, W, residual=X, out=X.clone(), accumulate=True), "there is a residual"),
        (lambda: fg.matmul(x := X.clone(), W, residual=x, out=x), "out overlaps a "),
        (lambda: fg.mlp(X, (W, W), W[None]), r"down has shape \(1, 128, 128\).*expected \[128, I\]"),
        (lambda: fg.mlp(X, W, W), r"gate_up has shape \(128, 128\).*expected \(256, 128\)"),
        (lambda: fg.mlp(X, (W, W), W, down_bias=ONES[None]), "down_bias has shape"),
        (lambda: fg.mlp(X[0, 0], (W, W), W), r"x has shape \(\)"),
    ],
)
def test_other_bad_calls_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
