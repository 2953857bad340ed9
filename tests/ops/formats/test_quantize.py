"""quantize with every format beyond block FP8."""

import pytest
import torch
from formats import FORMATS, MAIN, group_of, weights
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, FP16, FP32, FP64, LAYOUTS, assert_surroundings_untouched, laid_out, operand, same_bits

import finegemm as fg
from finegemm import reference
from finegemm.backends.plain.pieces import PIECE_ELEMENTS
from finegemm.base.quantized import mapped

BLOCKED = list(dict.fromkeys(spec[:2] for spec in FORMATS.values())) + [("int8", (None, None))]  # noqa: RUF005
EVERY_BLOCK = pytest.mark.parametrize(("name", "block"), BLOCKED, ids=str)
EXAMPLE = [0.75, -1.5, 0.1, 2.6, -0.3, 0, 1.25, -3.2]


def parts(q):
    return [x.cpu() for x in (q.data, q.scales, q.global_scale) if x is not None]


def assert_same(found, expected):
    assert (found.shape, found.format, found.block) == (expected.shape, expected.format, expected.block)
    assert all(same_bits(x, y) for x, y in zip(parts(found), parts(expected), strict=True))


def hexadecimal(x):
    return bytes(x.cpu().contiguous().view(torch.uint8).flatten().tolist()).hex(" ")


def varied(dtype):
    """Rows of many sizes, and some of small integers, which fall on ties."""
    w = torch.randn(64, 384) * torch.logspace(-3, 1.5, 64)[:, None]
    w[::5] = torch.randint(-24, 25, (13, 384)) / 4
    return w.to(dtype)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
@EVERY_BLOCK
def test_the_bits_are_those_of_compressed_tensors(device, name, block, dtype):
    compressed, w = pytest.importorskip("compressed"), varied(dtype)
    if name != "fp8" and (name[:2], dtype) != ("mx", FP16):  # else it gives a block of zeros another scale
        w[1, :128] = w[2] = 0
    state = compressed.compress(w.float() if name == "fp8" else w, name, block)
    found = fg.quantize(w.to(device), block, format=name)
    assert hexadecimal(found.scales) == hexadecimal(state["weight_scale"])
    assert hexadecimal(found.data) == hexadecimal(state.get("weight_packed", state.get("weight")))
    assert name != "nvfp4" or same_bits(found.global_scale.cpu()[None], 1 / state["weight_global_scale"])


@pytest.mark.parametrize("kind", [kind for kind in FORMATS if not kind.endswith("z")])
def test_any_codes_mean_what_they_mean_to_compressed_tensors(kind):
    compressed, w = pytest.importorskip("compressed"), weights(kind, (64, 256), "cpu")
    scales = w.scales.view(torch.uint8) if w.format[:2] == "mx" else w.scales
    state = {"weight_scale": scales.float() if w.format == "fp8" else scales}
    state["weight_packed" if w.format[-1] == "4" else "weight"] = (
        w.data.view(torch.int32) if w.format == "int4" else w.data
    )
    if w.format == "int4":
        state["weight_shape"] = torch.tensor(w.shape)
    if w.format == "nvfp4":  # it divides where we multiply, and a power of two makes those alike
        state["weight_global_scale"] = torch.tensor([256.0])
        w = fg.Quantized(w.data, w.scales, format="nvfp4", global_scale=1 / 256)
    expected = compressed.decompress(state, w.format, w.block)
    assert same_bits(w.dequantize(expected.dtype), expected)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("name", "block", "data", "scale", "values"),
    [
        ("fp8", (1, None), "6d f5 56 7b e2 00 73 fe", 3.2 / 448, [0.7429]),
        ("fp8", (None, None), "6d f5 56 7b e2 00 73 fe", 3.2 / 448, [0.7429]),
        (
            "int8",
            None,
            "1e c4 04 68 f4 00 32 80",
            0.025098,
            [0.025098 * x for x in (30, -60, 4, 104, -12, 0, 50, -128)],
        ),
        ("mxfp8", None, "6c f4 55 7a e2 00 72 fd", 2**-7, [0.75, -1.5, 13 / 128, 2.5, -0.3125, 0, 1.25, -3.25]),
        ("mxfp4", None, "d3 70 09 f4", 0.5, [0.75, -1.5, 0, 3, -0.25, 0, 1, -3]),
        ("nvfp4", None, "d3 60 09 f4", 144, [0.53571 * x for x in (1.5, -3, 0, 4, -0.5, 0, 2, -6)]),
        ("int4", None, "4a e8 87 0b", 0.42667, [0.42667 * (x - 8) for x in (10, 4, 8, 14, 7, 8, 11, 0)]),
    ],
)
def test_worked_examples(device, name, block, data, scale, values):
    x = torch.zeros(2, 128, device=device)
    x[0, :8], x[1, 0] = torch.tensor(EXAMPLE), 10 * (name == "nvfp4")
    q = fg.quantize(x, block, format=name)
    assert hexadecimal(q.data[0]).startswith(data)
    assert q.scales.float()[0, 0].item() == pytest.approx(scale, rel=1e-4)
    assert q.dequantize()[0, : len(values)].tolist() == pytest.approx(values, rel=1e-4)
    assert name != "nvfp4" or 1 / q.global_scale.item() == pytest.approx(268.8)


def test_another_tools_exponent_decodes_too():
    data = torch.tensor([[0xB2, 0x50, 0x09, 0xD2, *[0] * 12]], dtype=torch.uint8)
    q = fg.Quantized(data, torch.tensor([[0x7F]], dtype=torch.uint8), format="mxfp4")
    assert q.dequantize()[0, :8].tolist() == [1, -1.5, 0, 3, -0.5, 0, 1, -3]


@pytest.mark.kernels
def test_e2m1_rounds_ties_to_even_and_saturates(device):
    x = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6.9]], device=device).repeat(1, 2)
    found = fg.quantize(torch.cat((x, -x), 1), format="mxfp4").dequantize()[0]
    assert found[:8].tolist() == (-found[-8:]).tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


@pytest.mark.kernels
@pytest.mark.memcheck
@given(
    kind=st.sampled_from(list(FORMATS)),
    batch=st.sampled_from([(), (), (3,), (2, 2)]),
    sides=st.tuples(st.integers(1, 70), st.integers(1, 200)),
    dtype=st.sampled_from([BF16, FP16, FP32, FP64]),
    layouts=st.tuples(st.sampled_from(LAYOUTS), st.sampled_from([None, *LAYOUTS])),
    transposed=st.booleans(),
)
def test_any_batch_layout_and_out(device, kind, batch, sides, dtype, layouts, transposed):
    (name, block, _), group = FORMATS[kind], group_of(kind)
    x = operand((*batch, sides[0], -(-sides[1] // group) * group), dtype, device)
    x = x * torch.logspace(-1, 1, x[..., 0, 0].numel(), device=device).to(dtype).view(*batch, 1, 1)
    singles = [reference.quantize(matrix, block, format=name) for matrix in x.view(-1, *x.shape[-2:])]
    out = layouts[1] and laid_out(reference.quantize(x.flip(-1) * 3, block, format=name), layouts[1])
    if transposed:
        x, block, out = x.mT, block[::-1], out and out.mT
    found = fg.quantize(laid_out(x, layouts[0]), block, format=name, out=out)
    assert out is None or found is out
    for index, expected in zip(torch.ones(batch).nonzero().tolist(), singles, strict=True):
        assert_same((found.mT if transposed else found)[tuple(index)], expected)
    for part in (out.data, out.scales) if out else ():
        assert_surroundings_untouched(part)


@pytest.mark.parametrize("kind", FORMATS)
def test_out_keeps_the_type_of_its_scales(device, kind):
    x, out = operand((40, 256), FP32, device), weights(kind, (40, 256), device)
    x[:32, :128], power_of_two = 0, out.scales.dtype == torch.float8_e8m0fnu
    for dtype in (out.scales.dtype, FP16) if out.scales.itemsize > 1 else (out.scales.dtype,):
        named = {"format": out.format, "power_of_two": power_of_two}
        room = fg.Quantized(out.data, out.scales.to(dtype), out.block, global_scale=out.global_scale, **named)
        found = fg.quantize(x, out.block, out=room, **named).dequantize()
        assert not found[:32, :128].any()
        assert (found - x).abs().max() <= x.abs().max() * (0.26 if out.format[-1] == "4" else 0.07)


def test_out_with_one_global_scale_for_several_matrices_is_refused(device):
    x = operand((2, 4, 32), FP32, device)
    q = fg.quantize(x, format="nvfp4")
    with pytest.raises(ValueError, match=r"out\.global_scale"):
        fg.quantize(x, format="nvfp4", out=fg.Quantized(q.data, q.scales, format="nvfp4", global_scale=1.0))


@pytest.mark.parametrize("shape", [(0, 128), (3, 0), (0, 3, 128)], ids=str)
@EVERY_BLOCK
def test_empty(device, name, block, shape):
    q = fg.quantize(torch.ones(shape, device=device), block, format=name)
    assert q.shape == q.dequantize().shape == shape
    assert all(part.float().isfinite().all() for part in parts(q)[1:])


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
@EVERY_BLOCK
def test_extreme_values(device, name, block, dtype):
    """A matrix of each size. Those below the least scale may be lost, but none may turn into NaN or grow."""
    number = torch.finfo(dtype)
    sizes = [0, number.smallest_normal * number.eps, number.smallest_normal * 9, 2.0**-10, number.max / 4, number.max]
    x = ((torch.rand(6, 32, 128, dtype=FP64) * 2 - 1) * torch.tensor(sizes, dtype=FP64)[:, None, None]).to(dtype)
    q = fg.quantize(x.to(device), block, format=name)
    assert_same(q, reference.quantize(x, block, format=name))
    errors = (q.dequantize(FP64).cpu() - x).abs().amax((1, 2)).tolist()
    for error, size, share in zip(errors, sizes, [0, 1, 1, 0.26, 0.26, 0.26], strict=True):
        assert error <= share * size


@pytest.mark.kernels
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@EVERY_BLOCK
def test_what_is_not_finite_shows_in_its_own_block_only(device, name, block, value):
    x = operand((2, 64, 256), BF16, device)
    x[1, 0, 0] = value
    lost = ~fg.quantize(x, block, format=name).dequantize().isfinite()
    assert lost[1, 0, 0]
    lost[1, : block[0], : block[1]] = False
    assert not lost.any()


@pytest.mark.parametrize("kind", ["nvfp4", "int4-row-fp32", "fp8-32x32", "fp8-tensor"])
def test_a_matrix_of_several_pieces(device, kind):
    (name, block, _), x = FORMATS[kind], operand((PIECE_ELEMENTS // 1056 + 70, 1056), BF16, device)
    x[-1, -1] = 50  # which the first piece must know of
    assert_same(fg.quantize(x, block, format=name), reference.quantize(x, block, format=name))


@pytest.mark.parametrize("kind", MAIN)
def test_a_refused_call_leaves_out_as_it_was(kind):
    name, block, _ = FORMATS[kind]
    out = fg.quantize(torch.randn(32, 64), block, format=name)
    before = mapped(out, lambda part, _: part.clone())
    with pytest.raises(ValueError, match="out has shape"):
        fg.quantize(torch.randn(32, 128), block, format=name, out=out)
    assert_same(out, before)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("format is 'fp4'; expected one of fp8, mxfp8", {"format": "fp4"}),
        (r"block is \(1, 16\); expected \(1, 32\)", {"block": (1, 16)}),
        (r"block is \(1, 48\)", {"format": "int4", "block": (1, 48)}),
        (r"block is \(None, None\)", {"format": "int4", "block": (None, None)}),
        (r"block is \(32, 128\)", {"format": "fp8", "block": (32, 128)}),
        ("x has shape .* multiple of 32 columns", {"x": torch.ones(4, 48)}),
        ("x has shape .* multiple of 32 rows", {"block": (32, 1)}),
        ("x has shape .* multiple of 2 columns", {"x": torch.ones(4, 7), "format": "int4", "block": (1, None)}),
        ("power_of_two is True", {"format": "nvfp4", "power_of_two": True}),
        ("offs and counts need 'fp8'", {"offs": torch.tensor([4])}),
        ("out has format 'mxfp8'", {"out": weights("mxfp8", (4, 64), "cpu")}),
        ("without zero_points", {"format": "int4", "block": (1, 32), "out": weights("int4-32z", (4, 64), "cpu")}),
        ("out has e8m0 scales", {"format": "fp8", "block": (32, 32), "out": weights("fp8-32x32", (4, 64), "cpu")}),
    ],
)
def test_bad_arguments_are_named(message, changes):
    with pytest.raises(ValueError, match=message):
        fg.quantize(**{"x": torch.ones(4, 64), "format": "mxfp4"} | changes)
