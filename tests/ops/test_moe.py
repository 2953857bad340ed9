"""`moe`, element by element."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    FP16,
    FP32,
    LAYOUTS,
    assert_layer_right,
    assert_overlap_changes_no_bit,
    assert_surroundings_untouched,
    blank,
    captured,
    compiled,
    laid_out,
    layer_case,
    same_bits,
)

import finegemm as fg
from finegemm import reference
from finegemm.base import options

KINDS = ["fp8", "bf16", "fp16"]


def fused(gate, up):
    if isinstance(gate, fg.Quantized):
        data = torch.cat((gate.data.view(torch.uint8), up.data.view(torch.uint8)), 1).view(gate.data.dtype)
        return fg.Quantized(data, torch.cat((gate.scales, up.scales), 1))
    return torch.cat((gate, up), 1)


@pytest.mark.parametrize("limit", [None, 0.5])
@pytest.mark.parametrize("tokens", [1, 37, 700])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.memcheck
def test_the_layer(device, kind, tokens, limit):
    x, pair, *rest = layer_case(kind, tokens, 3, 6, 384, 256, device)
    result = fg.moe(x, fused(*pair), *rest, swiglu_limit=limit)
    assert result.dtype == (FP16 if kind == "fp16" else BF16)
    assert_layer_right(result, x, pair, *rest, limit)
    assert same_bits(result, fg.moe(x, pair, *rest, swiglu_limit=limit))


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("limit", [None, 1])
def test_the_activation_is_rounded_as_quantize_rounds(device, limit, power_of_two):
    """Through a `down` that only copies, every rounded value shows."""
    x, pair, _, ids, weights = layer_case("fp8", 300, 1, 3, 256, 256, device)
    xq, identity = fg.quantize(x), torch.eye(256, device=device).expand(3, -1, -1).to(torch.float8_e4m3fn)
    down = fg.Quantized(identity, torch.ones(3, 2, 2, device=device), power_of_two=power_of_two)
    result = fg.moe(xq, pair, down, ids, torch.ones_like(weights), swiglu_limit=limit)

    gate, up = (torch.einsum("th,tih->ti", xq.dequantize(), w.dequantize()[ids[:, 0]]) for w in pair)
    expected = reference.quantize(reference.swiglu(gate, up, limit), power_of_two=power_of_two).dequantize()
    # The tensor cores' error tips a few values over to their neighbours.
    assert ((result - expected).abs() <= 2**-7 * expected.abs()).float().mean() > 0.9


@given(
    kind=st.sampled_from(KINDS[:2]),
    tokens=st.integers(0, 5) | st.integers(0, 400),
    top_k=st.sampled_from([0, 1, 2, 8, 11]),
    experts=st.sampled_from([1, 3, 33]),
    hidden=st.sampled_from([8, 100, 256, 264]),
    inner=st.sampled_from([1, 72, 128, 200]),
    dtype=st.sampled_from([BF16, FP16, FP32]),
    num_sms=st.sampled_from([0, 1, 6]),
)
def test_random_layers(device, kind, tokens, top_k, experts, hidden, inner, dtype, num_sms):
    *operands, ids, weights = layer_case(kind, tokens, top_k, experts, hidden, inner, device)
    ids = (torch.rand(ids.shape, device=device) ** 3 * (experts + 2)).int() - 1  # skewed, repeated and out of range
    out = blank((tokens, hidden), dtype, device)
    fg.moe(*operands, ids, weights, out=out, num_sms=num_sms)
    assert_layer_right(out, *operands, ids, weights)
    assert_surroundings_untouched(out)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.memcheck
def test_any_strides(device, kind, layout):
    x, pair, down, ids, weights = layer_case(kind, 50, 2, 3, 136, 72, device)
    expected, out = fg.moe(x, pair, down, ids, weights.to(BF16)), blank(x.shape, BF16, device, layout)
    x = fg.quantize(x) if kind == "fp8" else x
    x, gate, up, *rest = (laid_out(value, layout) for value in (x, *pair, down, ids, weights.to(BF16)))
    assert same_bits(fg.moe(x, (gate, up), *rest, out=out), expected)
    assert_surroundings_untouched(out)


@pytest.mark.memcheck
@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_last_row_that_ends_inside_a_vector(device, kind):
    x, *rest = layer_case(kind, 50, 2, 3, 131, 72, device)
    tight = torch.empty_strided(x.shape, (136, 1), dtype=x.dtype, device=device).copy_(x)  # no padding after it
    for given_x in (tight, fg.quantize(x)) if kind == "fp8" else (tight,):
        assert_layer_right(fg.moe(given_x, *rest), x, *rest)


def test_x_in_blocks_of_128_rows(device):
    x, *rest = layer_case("fp8", 300, 2, 3, 256, 128, device)
    xq = fg.quantize(x * torch.arange(1, 301, device=device)[:, None] / 100, (128, 128))
    assert_layer_right(fg.moe(xq, *rest), xq, *rest)


def test_float_weights_are_quantised_on_the_way(device):
    x, pair, down, *routing = layer_case("bf16", 40, 2, 3, 256, 72, device)
    *quantized_pair, quantized_down = (fg.quantize(w, (128, 128)) for w in (*pair, down))
    expected = fg.moe(x, quantized_pair, quantized_down, *routing)
    assert same_bits(fg.moe(x, fused(*pair), down, *routing, fp8=True), expected)
    assert same_bits(fg.moe(fg.quantize(x), pair, down, *routing), expected)


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.memcheck
def test_ids_of_no_expert_contribute_nothing(device, kind):
    *operands, ids, weights = layer_case(kind, 40, 4, 5, 128, 128, device)
    ids[:, 1], ids[:, 2], weights[:, 1:3] = -1, 5, torch.nan
    ids[:20, 1], ids[:20, 2] = 2**32 + 1, -(2**63)
    # Triton sums twice the rows in another order, unless it is told not to.
    with fg.settings(batch_invariant=options.current().backend.startswith("triton")):
        assert same_bits(fg.moe(*operands, ids, weights), fg.moe(*operands, ids[:, ::3], weights[:, ::3]))
    assert (fg.moe(*operands, ids[:, 1:3], weights[:, 1:3]) == 0).all()


@pytest.mark.parametrize("limit", [None, 7.0])
@pytest.mark.parametrize("kind", KINDS[:2])
def test_nan_zeros_and_extremes_stay_with_their_token(device, kind, limit):
    x, *rest = layer_case(kind, 40, 2, 3, 256, 128, device)
    x[0, 5], x[1], x[2], x[3] = torch.nan, 0, x[2] * 1e4, x[3] * 1e-6
    result = fg.moe(x, *rest, swiglu_limit=limit)
    assert result[0].isnan().all()
    assert (result[1] == 0).all()
    assert_layer_right(result[1:], x[1:], *rest[:2], rest[2][1:], rest[3][1:], limit)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_token_does_not_depend_on_the_others(device, kind):
    x, pair, down, ids, weights = layer_case(kind, 400, 2, 3, 256, 72, device)
    first, *others = (fg.moe(x[:t], pair, down, ids[:t], weights[:t], batch_invariant=True)[0] for t in (1, 33, 400))
    assert all(same_bits(first, other) for other in others)


@pytest.mark.parametrize("ready", [False, True])
@pytest.mark.parametrize("top_k", [4, 40])
@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.memcheck
def test_a_lone_token_with_any_ids(device, kind, top_k, ready):
    """On Hopper it is not sorted."""
    x, pair, down, _, _ = layer_case(kind, 2, 2, 5, 264, 136, device)
    ids, weights = torch.randint(-1, 6, (2, 2 * top_k), device=device)[:, ::2], torch.rand(2, top_k, device=device)
    ids[0, :4], weights[0, 2:4] = torch.tensor([4, 4, 2**32 + 1, -1]), torch.nan
    x = fg.quantize(x) if ready and kind == "fp8" else x
    alone, beside = (fg.moe(x[:t], pair, down, ids[:t], weights[:t], batch_invariant=True) for t in (1, 2))
    assert_layer_right(alone, x[:1], pair, down, ids[:1], weights[:1].nan_to_num())
    assert same_bits(alone, beside[:1])


def test_1024_experts(device):
    case = layer_case("fp8", 100, 4, 1024, 32, 16, device)
    case[3][0, 0] = 1023
    assert_layer_right(fg.moe(*case), *case)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_gradients(device, kind):
    x, pair, down, ids, weights = layer_case("bf16", 200, 2, 4, 128, 128, device)
    ids[::5, 0], upstream = -1, torch.randn(200, 128, device=device).to(BF16)
    leaves = [value.requires_grad_() for value in (x, fused(*pair), down, weights)]
    ours = torch.autograd.grad(fg.moe(*leaves[:3], ids, weights, fp8=kind == "fp8"), leaves, upstream)

    x, gate_up, down, weights = leaves = [value.detach().double().requires_grad_() for value in leaves]
    gate, up = torch.einsum("th,tkih->tki", x, gate_up[ids]).chunk(2, -1)
    exact = torch.einsum("tki,tkhi,tk->th", reference.swiglu(gate, up, None), down[ids], weights * (ids >= 0))
    for gradient, expected in zip(ours, torch.autograd.grad(exact, leaves, upstream.double()), strict=True):
        assert (gradient - expected).norm() < (0.1 if kind == "fp8" else 0.01) * expected.norm()


@pytest.mark.slow
def test_torch_compile_with_changing_token_counts(device):
    function = compiled(lambda *case: fg.moe(*case, swiglu_limit=2.0) + 1, device)
    for tokens in 3, 50, 200:
        x, pair, *rest = layer_case("fp8", tokens, 2, 4, 256, 128, device)
        assert same_bits(function(x, fused(*pair), *rest), fg.moe(x, pair, *rest, swiglu_limit=2.0) + 1)


@pytest.mark.parametrize("tokens", [1, 300])
def test_one_graph_serves_every_routing(device, tokens):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    case = layer_case("fp8", tokens, 2, 8, 256, 128, device)
    fg.moe(*case)
    replay = captured(lambda: fg.moe(*case))
    for low, high in (0, 8), (3, 4), (8, 99), (-4, 12):
        case[0].normal_(), case[3].random_(low, high)
        assert_layer_right(replay(), *case)


@pytest.mark.parametrize("tokens", [1, 20, 1000, 5000])
@pytest.mark.parametrize("kind", KINDS[:2])
def test_200_repeats_give_the_same_bits(hopper, kind, tokens):
    case = layer_case(kind, tokens, 8, 40, 2048, 768, hopper)
    first, differences = fg.moe(*case, overlap=False), 0
    assert_layer_right(first, *case)
    for _ in range(200):
        differences += (fg.moe(*case) != first).any()
    assert differences == 0


@pytest.mark.parametrize("tokens", [1, 300])
def test_overlapped_layers_see_what_the_one_before_wrote(hopper, tokens):
    x, *rest = layer_case("fp8", tokens, 4, 8, 1024, 256, hopper)
    rest[-1] *= 6  # or the values would die away

    def chain():
        buffers = [x.clone(), torch.empty_like(x)]
        for i in range(20):
            fg.moe(buffers[i % 2], *rest, out=buffers[1 - i % 2], swiglu_limit=1)
        return buffers[0]

    assert_overlap_changes_no_bit(chain)


@pytest.mark.parametrize("ready", [False, True])
def test_a_lone_token_sees_weights_that_were_written_just_before(hopper, ready):
    """Its first product prefetches them while the kernel before it still runs."""
    x, _, down, ids, weights = layer_case("fp8", 1, 8, 8, 2048, 768, hopper)
    x, floats = fg.quantize(x) if ready else x, torch.randn(4, 8, 1536, 2048, dtype=BF16, device=hopper) / 45
    assert_overlap_changes_no_bit(
        lambda: torch.cat([fg.moe(x, fg.quantize(w, (128, 128)), down, ids, weights) for w in floats])
    )


def test_memory_is_the_quantised_activation_and_the_experts_results(hopper):
    tokens, top_k, hidden, inner = 40960, 8, 7168, 2048
    x, pair, down, ids, weights = layer_case("fp8", tokens, top_k, 8, hidden, inner, hopper)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = fg.moe(x, pair, down, ids, weights)
    fp8_bytes = 1 + 4 / 128
    per_token = hidden * (2 + fp8_bytes) + top_k * (inner * fp8_bytes + 2 * hidden + 8)
    assert torch.cuda.max_memory_allocated() - before <= tokens * per_token + 8e6
    assert_layer_right(result[-50:], x[-50:], pair, down, ids[-50:], weights[-50:])  # rows past 2^31 elements too
