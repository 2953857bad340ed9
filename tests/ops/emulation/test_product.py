"""`matmul` on FP32, FP64 and complex operands, against exact products."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FP32,
    FP64,
    LAYOUTS,
    assert_promised,
    assert_surroundings_untouched,
    blank,
    compiled,
    emulated,
    laid_out,
    routed,
    same_bits,
    spread_out,
)

import finegemm as fg
from finegemm import reference

REAL, COMPLEX = [FP32, FP64], [torch.complex64, torch.complex128]


def normal(dtype, device, *shapes):
    return [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]


def assert_close(result, expected):
    """For results of several roundings, whose terms are about 1."""
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert torch.allclose(result, expected, rtol=0, atol=500 * torch.finfo(result.dtype).eps)


@pytest.mark.parametrize(
    ("dtype", "k", "most_moduli"),
    [(FP64, 1024, (15, 16, 17, 22)), (FP64, 16384, (15, 16, 17, 22)), (FP32, 1024, (7, 8, 10, 14))],
)
def test_wider_ranges_take_more_moduli(device, dtype, k, most_moduli):
    for phi, most in zip((0.5, 1, 2, 4), most_moduli, strict=True):
        a, b = spread_out((8, k), phi, dtype, device), spread_out((k, 8), phi, dtype, device)
        result, row = emulated(a, b)
        assert most - 2 <= row.moduli <= most
        assert f"{row.moduli} moduli" in row.kernel
        assert reference.roundings(result, a, b) < 1


def hard_case(name, dtype, device):
    a, b = spread_out((12, 1024), 0.5, dtype, device), spread_out((1024, 12), 0.5, dtype, device)

    def powers(most, *shape):
        return 2.0 ** torch.randint(-most, most + 1, shape, device=device).to(dtype)

    if name.startswith("scaled"):
        scales = powers(int(name.split()[1]), 1024)
        return a * scales, b / scales[:, None]
    if name == "each row scaled its own way":
        scales = powers(60, 12, 1024)
        return a * scales, b / scales.mT
    if name == "constant":
        return a[:, :1].expand(12, 16384), b[:1].expand(16384, 12)
    if name == "zero rows":
        a[::3], b[:, 1] = 0, 0
    a = {
        "identity": torch.eye(12, 1024, dtype=dtype, device=device),
        "triangular": a.tril(),
        "half zero": a * (torch.rand_like(a) < 0.5),
        "subnormal": a * (torch.finfo(dtype).smallest_normal / 64),
        "huge": a * (torch.finfo(dtype).max / 2**8),
        "all zero": 0 * a,
    }.get(name, a)
    return a, b * 2.0**40 if name == "subnormal" else b


@pytest.mark.parametrize("dtype", REAL)
@pytest.mark.parametrize(
    ("name", "most_moduli"),
    [
        ("scaled 10", 15),
        ("scaled 30", 15),
        ("identity", 10),
        ("triangular", 17),
        ("zero rows", 15),
        ("half zero", 17),
        ("subnormal", 15),
        ("huge", 15),
        ("constant", 16),
        ("all zero", 9),
    ],
)
def test_hard_cases_keep_the_promise(device, dtype, name, most_moduli):
    a, b = hard_case(name, dtype, device)
    result, row = emulated(a, b)
    assert 0 < row.moduli <= most_moduli
    assert ("balanced" in row.kernel) == name.startswith("scaled") or name in ("triangular", "half zero")
    assert_promised(result, a, b)
    assert name != "identity" or torch.equal(result, b[:12])


@pytest.mark.parametrize("dtype", REAL)
def test_what_no_moduli_can_hold_runs_natively(device, dtype):
    a, b = hard_case("each row scaled its own way", dtype, device)
    result, row = emulated(a, b)
    assert (row.moduli, row.kernel) == (0, "torch.matmul (the operands' magnitudes vary too much)")
    assert same_bits(result, a @ b)


@pytest.mark.parametrize("dtype", REAL + COMPLEX)
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("side", [0, 1])
def test_inf_and_nan_propagate_as_they_do_natively(device, dtype, value, side):
    pair = normal(dtype, device, (40, 70), (70, 50))
    pair[side][-1, -1] = value
    result, row = emulated(*pair)
    assert "Inf or NaN" in row.kernel
    assert same_bits(result, pair[0] @ pair[1])


@pytest.mark.parametrize("dtype", REAL)
def test_small_integers_take_few_moduli_and_are_exact(device, dtype):
    a, b = (torch.randint(-9, 10, shape, device=device).to(dtype) for shape in ((140, 300), (300, 270)))
    result, row = emulated(a, b)
    assert row.moduli == 2
    assert torch.equal(result, a @ b)


@pytest.mark.parametrize("dtype", REAL)
def test_k_past_two_to_the_17(device, dtype):
    a, b = (0.5 + torch.rand(shape, dtype=dtype, device=device) for shape in ((2, 2**17 + 300), (2**17 + 300, 2)))
    result, row = emulated(a, b)
    assert row.moduli
    assert reference.roundings(result, a, b) < 2


@st.composite
def matrices(draw, rows, columns, dtype):
    """Exponents vary by row, by column and by entry, anywhere in the type's range."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**30)))
    limit = math.floor(math.log2(torch.finfo(dtype).max)) - 4

    def exponents(*shape):
        most = draw(st.sampled_from([0, 0, 2, 12, 40]))
        return torch.randint(-most, most + 1, shape, generator=generator)

    centre = draw(st.one_of(st.just(0), st.integers(-limit - 30, limit)))
    powers = (centre + exponents(rows, 1) + exponents(columns) + exponents(rows, columns)).clamp(max=limit)
    values = torch.randn(rows, columns, dtype=torch.promote_types(dtype, FP64), generator=generator)
    if not dtype.is_complex:
        values = draw(st.sampled_from([values, values, values.abs(), values.sign(), (4 * values).round()]))
    kept = torch.rand(rows, columns, generator=generator) < draw(st.sampled_from([1, 1, 0.9, 0.6, 0.1]))
    return (values * kept * 2.0 ** powers.double()).to(dtype)


@pytest.mark.parametrize("dtype", REAL + COMPLEX)
@given(st.data())
def test_any_exponents_and_sparsity_keep_the_promise_or_run_natively(device, dtype, data):
    m, n, k = data.draw(st.tuples(st.integers(1, 6), st.integers(1, 6), st.sampled_from([1, 2, 3, 17, 130, 600])))
    a, b = (data.draw(matrices(*shape, dtype)).to(device) for shape in ((m, k), (k, n)))
    result, row = emulated(a, b)
    if row.moduli:
        assert_promised(result, a, b)
    else:
        assert same_bits(result, a @ b)


def test_the_reference_sees_one_wrong_bit():
    a, b = torch.tensor([[1.0, 2.0**-30]]), torch.tensor([[1.0], [1.0]])
    assert reference.roundings(torch.tensor([[1.0]]), a, b) == pytest.approx(2**-6)
    assert reference.roundings(torch.tensor([[1 + 2.0**-23]]), a, b) == pytest.approx(2 - 2**-6)
    assert reference.roundings(torch.tensor([[1 + 2.0**-23 * 1j]]), a + 0j, b + 0j) == pytest.approx(2, rel=1e-3)
    assert min(reference.roundings(torch.tensor([[x]]), a, b) for x in (math.nan, math.inf)) > 1e6


@pytest.mark.parametrize("dtype", REAL + COMPLEX)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_with_out_bias_and_accumulate(device, dtype, layout):
    a, b, bias, old = (laid_out(x, layout) for x in normal(dtype, device, (9, 45), (45, 12), (1, 12), (9, 12)))
    out, row = emulated(a, b, out=blank((9, 12), dtype, device, layout))
    assert row.moduli
    assert_promised(out, a, b)
    product = out.clone()
    assert torch.equal(emulated(a, b, out=out, bias=bias[0])[0], product + bias)
    assert torch.equal(emulated(a, b, out=out.copy_(old), accumulate=True)[0], product + old)
    assert torch.equal(emulated(a, b, out=out.copy_(old), accumulate=True, bias=bias[0])[0], product + old + bias)
    assert_surroundings_untouched(out)


@pytest.mark.parametrize("dtype", COMPLEX)
def test_conjugate_views(device, dtype):
    a, b, out = normal(dtype, device, (9, 45), (12, 45), (9, 12))
    assert emulated(a.conj(), b.mH, out=out.conj())[1].moduli
    assert_promised(out, a, b.mT)


@pytest.mark.parametrize("dtype", [FP64, torch.complex64])
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((20,), (20,)),
        ((20,), (3, 20, 5)),
        ((3, 4, 20), (20,)),
        ((2, 3, 4, 20), (20, 5)),
        ((3, 4, 20), (1, 1, 20, 5)),
        ((2, 1, 4, 20), (3, 20, 5)),
        ((4, 20), (3, 20, 5)),
    ],
)
def test_shapes_broadcast_with_their_gradients(device, dtype, a_shape, b_shape):
    inputs = a, b, bias = normal(dtype, device, a_shape, b_shape, b_shape[-1:] if len(b_shape) > 1 else (1,))
    for x in inputs:
        x.requires_grad_()
    expected = a @ b + (bias if b.ndim > 1 else bias[0])
    gradient = torch.randn_like(expected)

    def both_ways():
        result = fg.matmul(a, b, bias=bias, emulate="always")
        return result, *torch.autograd.grad(result, inputs, gradient)

    results, rows = routed(both_ways)
    assert all(row.moduli for row in rows)
    assert sum(row.calls for row in rows) >= 3
    for ours, torchs in zip(results, (expected, *torch.autograd.grad(expected, inputs, gradient)), strict=True):
        assert_close(ours, torchs)


@pytest.mark.parametrize("dtype", [FP64, torch.complex128])
def test_second_derivatives_and_forward_mode(device, dtype):
    inputs = [x.requires_grad_() for x in normal(dtype, device, (2, 3), (3, 2))]
    with fg.settings(emulate="always"):
        assert torch.autograd.gradcheck(fg.matmul, inputs, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(fg.matmul, inputs, fast_mode=True)


@pytest.mark.parametrize("shapes", [((0, 4), (4, 3)), ((2, 0), (0, 3)), ((0, 2, 4), (0, 4, 3))])
def test_empty_operands(device, shapes):
    a, b = normal(FP64, device, *shapes)
    assert torch.equal(fg.matmul(a, b, emulate="always"), a @ b)


def test_each_matrix_of_a_batch_is_emulated_or_not_on_its_own(device):
    a, b = normal(FP64, device, (3, 8, 200), (3, 200, 8))
    a[1, 0, 0] = math.nan
    result, rows = routed(lambda: fg.matmul(a, b, emulate="always"))
    assert {row.moduli: row.calls for row in rows} == {15: 2, 0: 1}
    assert result.isnan().sum() == 8
    assert_promised(result[2], a[2], b[2])


@pytest.mark.parametrize("settings", [{"emulate": "never"}, {"emulate": "always", "batch_invariant": True}, {}])
def test_settings_that_leave_a_small_product_to_torch(device, settings):
    a, b = normal(FP32, device, (50, 60), (60, 70))
    result, (row,) = routed(lambda: fg.matmul(a, b, **settings))
    assert (row.kernel, row.moduli) == ("torch.matmul", 0)
    assert same_bits(result, a @ b)


def test_a_small_workspace_changes_no_bit_and_none_means_native(device):
    a, b = normal(FP64, device, (300, 200), (200, 400))
    whole = emulated(a, b)[0]
    cut, row = emulated(a, b, workspace_bytes=1_400_000)
    assert row.moduli == 15
    assert same_bits(cut, whole)
    for size in 0, 500_000:
        result, row = emulated(a, b, workspace_bytes=size)
        assert "workspace_bytes is too small" in row.kernel
        assert same_bits(result, a @ b)


def test_lack_of_memory_means_native(device, monkeypatch):
    a, b, old = normal(FP64, device, (30, 200), (200, 40), (30, 40))
    empty, granted = torch.empty, []

    def scarce(*arguments, **keywords):
        if keywords.get("dtype") == torch.uint8:
            granted.append(True)
            if len(granted) == 3:
                raise torch.OutOfMemoryError
        return empty(*arguments, **keywords)

    monkeypatch.setattr(torch, "empty", scarce)
    result, row = emulated(a, b, out=old.clone(), accumulate=True)
    assert "out of memory" in row.kernel
    assert same_bits(result, old.addmm(a, b))


def test_under_torch_compile(device):
    a, b = (x.requires_grad_() for x in normal(FP64, device, (20, 90), (90, 30)))

    def product(a, b):
        return fg.matmul(a, b, emulate="always") * 2

    result, expected = compiled(product, device)(a, b), product(a, b)
    assert same_bits(result, expected)
    assert all(map(torch.equal, *(torch.autograd.grad(y.sum(), (a, b)) for y in (result, expected))))


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "keywords", "error", "words"),
    [
        (FP32, FP64, {}, TypeError, "cast them to one dtype"),
        (torch.complex64, FP32, {}, TypeError, "cast them to one dtype"),
        (torch.complex64, torch.complex64, {"fp8": True}, TypeError, "a is torch.complex64"),
        (FP64, FP64, {"out_dtype": FP32}, TypeError, "out_dtype is torch.float32"),
        (FP64, FP64, {"emulate": "yes"}, ValueError, "auto, always, never"),
        (FP64, FP64, {"emulate": True}, TypeError, "auto, always, never"),
        (FP64, FP64, {"workspace_bytes": 1e9}, TypeError, "a number of bytes"),
        (FP64, FP64, {"workspace_bytes": -2}, ValueError, "a number of bytes"),
    ],
)
def test_bad_input(device, a_dtype, b_dtype, keywords, error, words):
    a, b = (torch.ones(4, 4, dtype=dtype, device=device) for dtype in (a_dtype, b_dtype))
    with pytest.raises(error, match=words), fg.settings(emulate="always"):
        fg.matmul(a, b, **keywords)


def test_mismatched_shapes_and_an_overlapping_out_are_refused(device):
    a = torch.ones(4, 4, dtype=FP64, device=device)
    with pytest.raises(ValueError, match="4 columns must match b's 3 rows"):
        fg.matmul(a, a[:3], emulate="always")
    with pytest.raises(ValueError, match="out overlaps a"):
        fg.matmul(a, a.clone(), out=a, emulate="always")
