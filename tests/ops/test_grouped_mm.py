"""The three forms of `grouped_mm`, element by element."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    FP16,
    FP32,
    LAYOUTS,
    assert_grouped_right,
    assert_surroundings_untouched,
    blank,
    compiled,
    ends_of,
    grouped_case,
    laid_out,
    operand,
    operands,
    same_bits,
)

import finegemm as fg
from finegemm import reference

pytestmark = pytest.mark.kernels

FORMS = ["rows", "masked", "summed"]
SIZES = [3, 0, 130, 64, 0, 257, 1, 17]


def in_no_group(shape, sizes):
    if "counts" in sizes:
        return torch.arange(shape[1], device=sizes["counts"].device) >= sizes["counts"][:, None]
    return slice(int(sizes["offs"].max()), None) if len(shape) == 2 else slice(0)


def assert_fills(out, a, b, sizes, **keywords):
    """`out` comes from blank(), so all NaN."""
    assert fg.grouped_mm(a, b, **sizes, out=out, **keywords) is out
    assert_surroundings_untouched(out)
    unused = in_no_group(out.shape, sizes)
    assert out[unused].isnan().all()
    result = out.clone()
    result[unused] = 0
    assert_grouped_right(result, a, b, sizes, keywords.get("bias"))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("kind", ["fp8", "bf16", "fp16"])
@pytest.mark.parametrize("form", FORMS)
def test_new_results_and_out(device, form, kind, dtype):
    a, b, sizes, shape = grouped_case(form, kind, SIZES, 392, 400, device)
    result = fg.grouped_mm(a, b, **sizes, out_dtype=dtype)
    assert result.dtype == dtype
    assert_grouped_right(result, a, b, sizes)
    assert_fills(blank(shape, dtype, device), a, b, sizes)


@pytest.mark.parametrize("kind", ["wgrad", "blocks", "transposed"])
@pytest.mark.parametrize("form", ["rows", "masked"])
def test_other_blocks(device, form, kind):
    a, b, sizes, shape = grouped_case(form, kind, SIZES, 264, 384, device)
    assert_fills(blank(shape, BF16, device), a, b, sizes)


@pytest.mark.parametrize("bias_axes", [0, 1, 2])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize("form", FORMS)
def test_accumulate_and_bias(device, form, kind, dtype, bias_axes):
    a, b, sizes, shape = grouped_case(form, kind, SIZES, 136, 256, device)
    bias = torch.randn((len(SIZES), shape[-1])[-bias_axes:], device=device) if bias_axes else None
    assert_grouped_right(fg.grouped_mm(a, b, **sizes, bias=bias, out_dtype=dtype), a, b, sizes, bias)
    old = torch.randn(shape, device=device).to(dtype)
    out = laid_out(old, "padded rows")
    fg.grouped_mm(a, b, **sizes, bias=bias, out=out, accumulate=True)
    assert_grouped_right(out, a, b, sizes, bias, old)
    assert_surroundings_untouched(out)
    assert same_bits(out[in_no_group(shape, sizes)], old[in_no_group(shape, sizes)])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize("form", FORMS)
def test_any_strides(device, form, kind, layout):
    a, b, sizes, shape = grouped_case(form, kind, [70, 0, 9, 140], 131, 203, device)
    if (form, kind) != ("summed", "fp8"):  # those have a layout of their own
        a, b = laid_out(a, layout), laid_out(b, layout)
        sizes = {name: torch.stack((entries, -entries), 1).long()[:, 0] for name, entries in sizes.items()}
    assert_fills(blank(shape, BF16, device, layout), a, b, sizes)


@given(
    form=st.sampled_from(FORMS),
    kind=st.sampled_from(["fp8", "bf16"]),
    sizes=st.lists(st.integers(0, 3) | st.integers(0, 300), min_size=1, max_size=40),
    n=st.sampled_from([1, 8, 72, 128, 200, 264, 520]),
    k=st.sampled_from([1, 16, 100, 128, 272, 640]),
    spare=st.sampled_from([0, 1, 300]),
    dtype=st.sampled_from([BF16, FP32]),
    num_sms=st.sampled_from([0, 1, 5]),
)
def test_random_groups(device, form, kind, sizes, n, k, spare, dtype, num_sms):
    a, b, sizes, shape = grouped_case(form, kind, sizes[: 6 if form == "masked" else None], n, k, device, spare)
    assert_fills(blank(shape, dtype, device), a, b, sizes, num_sms=num_sms)
    assert_grouped_right(fg.grouped_mm(a, b, **sizes, out_dtype=dtype, num_sms=num_sms), a, b, sizes)


@pytest.mark.parametrize("count", [31, 32, 33, 1024])
@pytest.mark.parametrize("form", FORMS)
def test_many_groups_mostly_empty(device, form, count):
    sizes = (torch.randint(1, 9, (count,)) * (torch.rand(count) < 0.2)).tolist()
    a, b, sizes, _ = grouped_case(form, "fp8", [*sizes[:-1], 2], 24, 48, device)
    assert_grouped_right(fg.grouped_mm(a, b, **sizes), a, b, sizes)


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
def test_large_groups(hopper, kind):
    """Many bands of tiles in each, and the tiles that suit them."""
    a, b, sizes, shape = grouped_case("rows", kind, [5000, 2049, 0, 2200], 1160, 256, hopper)
    assert_fills(blank(shape, BF16, hopper), a, b, sizes)


@pytest.mark.parametrize(("sizes", "n", "k"), [([0, 0], 8, 16), ([2, 3], 0, 16), ([2, 3], 8, 0)])
@pytest.mark.parametrize("spare", [0, 2])
@pytest.mark.parametrize("form", FORMS)
def test_empty_axes(device, form, spare, sizes, n, k):
    a, b, sizes, shape = grouped_case(form, "fp8", sizes, n, k, device, spare)
    bias = torch.randn(2, shape[-1], device=device)
    assert_grouped_right(fg.grouped_mm(a, b, **sizes, bias=bias), a, b, sizes, bias)
    assert_fills(blank(shape, FP32, device), a, b, sizes, bias=bias)


def test_no_groups(device):
    a, b = operands("bf16", 5, 8, 16, device, (), (0,))
    assert same_bits(fg.grouped_mm(a, b, offs=ends_of([], device)), torch.zeros(5, 8, dtype=BF16, device=device))


@pytest.mark.parametrize("floats", ["a", "b", "ab"])
@pytest.mark.parametrize("form", FORMS)
def test_float_operands_are_quantised_on_the_way(device, form, floats):
    a, b, sizes, _ = grouped_case(form, "bf16", SIZES, 136, 200, device)
    both = {"power_of_two": floats != "ab"}
    if form == "summed":
        aq, bq = fg.quantize(a.mT, (128, 1), **sizes, **both).mT, fg.quantize(b, (128, 1), **sizes, **both)
    else:
        aq, bq = fg.quantize(a, **both), fg.quantize(b, (128, 128), **both)
    result = fg.grouped_mm(a if "a" in floats else aq, b if "b" in floats else bq, **sizes, fp8=True)
    assert same_bits(result, fg.grouped_mm(aq, bq, **sizes))


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
def test_a_row_has_the_bits_of_its_dense_product(device, kind):
    a, b, sizes, _ = grouped_case("rows", kind, SIZES, 264, 1024, device)
    with fg.settings(batch_invariant=True):
        result = fg.grouped_mm(a, b, **sizes)
        for g, rows in enumerate(reference.grouped.group_slices(sizes["offs"], a.shape[0])):
            assert same_bits(result[rows], fg.matmul(a[rows], b[g]))


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_gradients(device, form, fp8):
    a, b, sizes, shape = grouped_case(form, "bf16", [100, 0, 200], 136, 144, device, spare=212)
    bias, upstream = torch.randn(3, shape[-1], device=device), torch.randn(shape, device=device).to(BF16)
    upstream[in_no_group(shape, sizes)] = torch.nan
    leaves = [x.detach().requires_grad_() for x in (a, b, bias)]
    ours = torch.autograd.grad(fg.grouped_mm(*leaves[:2], **sizes, bias=leaves[2], fp8=fp8), leaves, upstream)

    leaves = [x.double().nan_to_num().requires_grad_() for x in (a, b, bias)]
    exact = reference.grouped_mm(*leaves[:2], **sizes, bias=leaves[2]).exact
    for gradient, expected in zip(
        ours, torch.autograd.grad(exact, leaves, upstream.double().nan_to_num()), strict=True
    ):
        assert (gradient[expected == 0] == 0).all()  # the tail's and the empty group's
        typical = expected[expected != 0].square().mean().sqrt()
        assert (gradient - expected).abs().max() < (0.3 if fp8 else 0.03) * typical


def test_the_gradient_of_a_bias_keeps_its_groups_apart(device):
    a, b, sizes, shape = grouped_case("rows", "bf16", [3, 4], 8, 16, device, spare=0)
    bias, upstream = torch.zeros(2, 8, device=device, requires_grad=True), torch.randn(shape, device=device)
    upstream[5] = torch.nan
    fg.grouped_mm(a, b, **sizes, bias=bias, out_dtype=FP32).backward(upstream)
    torch.testing.assert_close(bias.grad[0], upstream[:3].sum(0), rtol=0, atol=1e-4)
    assert bias.grad[1].isnan().all()


@pytest.mark.slow
def test_torch_compile(device):
    def step(x, wq, offs, batch, counts, total):
        y = fg.grouped_mm(x, wq.mT, offs=offs)
        yq = fg.quantize(y, (128, 1), offs=offs)
        fg.grouped_mm(yq.mT, x, offs=offs, out=total, accumulate=True)
        return y, total, fg.grouped_mm(fg.quantize(batch, counts=counts), wq.mT, counts=counts)

    wq, function = operand((3, 136, 256), (128, 128), device), compiled(step, device)
    for sizes in [5, 0, 9], [140, 31, 2], [0, 0, 77]:
        x, batch = operand((sum(sizes) + 3, 256), BF16, device), operand((3, max(sizes), 256), BF16, device)
        arguments = x, wq, ends_of(sizes, device), batch, torch.tensor(sizes, device=device)
        ours, eager = (f(*arguments, torch.ones(3, 136, 256, device=device)) for f in (function, step))
        assert all(map(same_bits, ours, eager))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_torch_compile_with_gradients(device, form):
    a, b, sizes, _ = grouped_case(form, "bf16", [40, 0, 130], 72, 136, device)
    leaves, backend = [x.detach().requires_grad_() for x in (a, b)], fg.base.options.current().backend

    def product(a, b):
        return fg.grouped_mm(a, b, **sizes, fp8=True, backend=backend)

    results = [function(*leaves) for function in (product, compiled(product, device))]
    assert all(map(same_bits, *((y, *torch.autograd.grad(y, leaves, y.detach())) for y in results)))
