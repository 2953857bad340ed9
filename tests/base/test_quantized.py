import copy
import io

import pytest
import torch
from formats import FORMATS, weights
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, FP8, FP64, operand, same_bits

import finegemm as fg
from finegemm.base.formats import BLOCKS, E2M1_VALUES


def test_wraps_without_a_copy():
    data, scales = torch.ones(200, 300).to(FP8), torch.ones(2, 3)
    q = fg.Quantized(data, scales)
    assert q.data is data
    assert q.scales is scales
    assert (q.shape, q.block, q.device, q.power_of_two) == ((200, 300), (128, 128), data.device, False)


def test_dequantize_multiplies_each_block_by_its_scale():
    q = fg.Quantized(torch.full((129, 130), 2.0).to(FP8), torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    assert q.dequantize(BF16)[127:, 127:].tolist() == [[2, 4, 4], [6, 8, 8]]


@pytest.mark.parametrize("block", BLOCKS)
def test_views_and_copies_keep_the_values(block):
    q = operand((2, 200, 300), block, "cpu").mT
    assert q.block == block[::-1]
    assert torch.equal(q.mT.dequantize().mT, q.dequantize())
    for twin in (q.to("cpu"), copy.deepcopy(q), q[...], q[:, :, :]):
        assert torch.equal(twin.dequantize(), q.dequantize())
    assert torch.equal(q[-1].dequantize(), q.dequantize()[-1])


bounds = st.sampled_from([None, 0, 1, 100, 128, 256, 300, 999, -1, -44, -172])
slices = st.builds(slice, bounds, bounds, st.sampled_from([None, None, 1, 2]))


@given(st.sampled_from(BLOCKS), slices, slices)
def test_a_slice_is_right_or_refused(block, rows, columns):
    q = operand((2, 300, 300), block, "cpu")

    def cuts_a_block(index, side):
        start, stop, step = index.indices(300)
        return side > 1 and (step > 1 or (start % 128 and start < stop))

    if cuts_a_block(rows, block[0]) or cuts_a_block(columns, block[1]):
        with pytest.raises(ValueError, match="slice of the"):
            q[..., rows, columns]
    else:
        assert torch.equal(q[..., rows, columns].dequantize(), q.dequantize()[..., rows, columns])


@pytest.mark.parametrize(
    ("index", "error"),
    [(3, ValueError), ([0], TypeError), (None, TypeError), (torch.tensor(0), TypeError), ((0, 0, 0), IndexError)],
)
def test_other_indices_are_refused(index, error):
    with pytest.raises(error, match="Quantized"):
        operand((4, 128), (1, 128), "cpu")[index]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"data": torch.ones(200, 300)}, TypeError, "data is torch.float32"),
        ({"data": torch.ones(200, 300).to(torch.float8_e5m2)}, TypeError, "data is torch.float8_e5m2"),
        ({"data": torch.ones(300).to(FP8)}, ValueError, "two axes"),
        ({"scales": torch.ones(3, 2)}, ValueError, r"scales has shape \(3, 2\).*needs \(2, 3\)"),
        ({"scales": torch.ones(2, 3).double()}, TypeError, "scales is torch.float64"),
        ({"scales": torch.ones(2, 3).int()}, TypeError, "scales is torch.int32"),
        ({"scales": torch.ones(2, 3, device="meta")}, ValueError, "one device"),
        ({"scales": 1.0}, TypeError, "scales is a float"),
        ({"block": (64, 64)}, ValueError, r"block is \(64, 64\)"),
    ],
)
def test_bad_parts_are_refused(changes, error, message):
    with pytest.raises(error, match=message):
        fg.Quantized(**{"data": torch.ones(200, 300).to(FP8), "scales": torch.ones(2, 3), **changes})


def test_to_refuses_a_dtype():
    with pytest.raises(TypeError, match="dequantize"):
        operand((4, 128), (1, 128), "cpu").to(BF16)


def test_its_pickle_names_no_other_class_of_ours():
    value = fg.quantize(torch.randn(3, 130), power_of_two=True).mT
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([fg.Quantized]):
        found = torch.load(file, weights_only=True)
    assert (found.block, found.power_of_two) == ((128, 1), True)
    assert torch.equal(found.dequantize(), value.dequantize())


CODES = torch.arange(256, dtype=torch.uint8).view(8, 32)


def test_every_byte_holds_two_values_with_the_even_one_low():
    codes = torch.stack((CODES % 16, CODES // 16), 2).flatten(1).long()
    e2m1 = torch.tensor([*E2M1_VALUES, *(-x for x in E2M1_VALUES)])[codes]
    mxfp4 = fg.Quantized(CODES, torch.full((8, 2), 128, dtype=torch.uint8), format="mxfp4")
    nvfp4 = fg.Quantized(CODES, torch.full((8, 4), 1.5).to(FP8), format="nvfp4", global_scale=3)
    assert same_bits(mxfp4.dequantize(), 2 * e2m1)
    assert same_bits(nvfp4.dequantize(), 4.5 * e2m1)
    for points, subtracted in (None, 8), (8, 8), (3, 3), (CODES[:, :1] // 32, torch.arange(8)[:, None]):
        int4 = fg.Quantized(CODES, torch.full((8, 1), 0.5), (1, 64), format="int4", zero_points=points)
        assert torch.equal(int4.dequantize(), (codes - subtracted) / 2)


def test_every_e8m0_byte():
    found = fg.Quantized(torch.ones(256, 32).to(FP8), CODES.view(256, 1), format="mxfp8").dequantize(FP64)[:, 0]
    assert found[:255].tolist() == [2.0 ** (byte - 127) for byte in range(255)]
    assert found[255].isnan()


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_keeps_its_tensors_through_views_copies_and_pickles(kind):
    q, (name, block, scale_dtype) = weights(kind, (2, 40, 256), "cpu"), FORMATS[kind]
    assert (q.shape, q.format, q.block, q.scales.dtype) == ((2, 40, 256), name, block, scale_dtype)
    assert (q.mT.shape, q.mT.block) == ((2, 256, 40), block[::-1])
    others = {"zero_points": q.zero_points, "global_scale": q.global_scale, "format": name}
    assert fg.Quantized(q.data, q.scales, block, **others).scales is q.scales
    torch.save(q.mT, file := io.BytesIO())
    with torch.serialization.safe_globals([fg.Quantized]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    others["zero_points"] = q.mT.zero_points
    for twin in (
        q.mT,
        q.mT.to("cpu"),
        copy.deepcopy(q.mT),
        loaded,
        fg.Quantized(q.mT.data, q.mT.scales, q.mT.block, **others),
    ):
        assert (twin.format, twin.block, twin.scales.dtype) == (name, block[::-1], scale_dtype)
        assert same_bits(twin.dequantize(), q.dequantize().mT)
    assert same_bits(q[1].dequantize(), q.dequantize()[1])
    assert {part.device.type for part in q.to("meta")._parts} == {"meta"}


edges = st.sampled_from([None, 0, 1, 2, 16, 32, 33, 64, 128, 999, -1, -128])
parts = st.builds(slice, edges, edges, st.sampled_from([None, None, None, 2]))


@settings(max_examples=300)
@given(kind=st.sampled_from(list(FORMATS)), rows=parts, columns=parts, transposed=st.booleans())
def test_a_slice_of_each_format_is_right_or_refused(kind, rows, columns, transposed):
    q = weights(kind, (2, 40, 256), "cpu")

    def cuts(index, size, unit):
        start, stop, step = index.indices(size)
        return unit > 1 and (step > 1 or (start < stop and (start % unit or (stop % unit and q.format != "fp8"))))

    is_refused = cuts(rows, 40, q.block[0] or 1) or cuts(columns, 256, q.block[1] or 256 // q.data.shape[2])
    q, index = (q.mT, (..., columns, rows)) if transposed else (q, (..., rows, columns))
    if is_refused:
        with pytest.raises(ValueError, match="slice of the"):
            q[index]
    else:
        assert same_bits(q[index].dequantize(), q.dequantize()[index])


def test_a_refused_slice_says_what_it_cuts():
    for kind, index, message in (
        ("int4-row-fp32", slice(3, None), "columns starts at 3, inside a byte"),
        ("mxfp4", slice(16, None), "columns starts at 16, inside a block; start at a multiple of 32"),
        ("nvfp4", slice(24), "columns ends at 24, inside a block"),
    ):
        with pytest.raises(ValueError, match=message):
            weights(kind, (4, 64), "cpu")[:, index]


INT4 = {"format": "int4", "block": (1, 32), "scales": torch.ones(8, 2)}
NVFP4 = {"format": "nvfp4", "scales": torch.ones(8, 4).to(FP8)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"data": CODES.view(torch.int8)}, TypeError, "data is torch.int8; expected torch.uint8 for mxfp4. View"),
        (INT4 | {"data": CODES.view(torch.int32)}, TypeError, "data is torch.int32"),
        ({"format": "int8"}, TypeError, "data is torch.uint8; expected torch.int8"),
        ({"data": CODES[:, :24]}, ValueError, r"data has shape \(8, 24\), with two values in a byte, but"),
        ({"data": CODES.view(8, 2, 16)}, ValueError, r"scales has shape \(8, 2\); data of shape \(8, 2, 16\)"),
        ({"data": CODES.repeat(1, 2)}, ValueError, r"scales has shape \(8, 2\).*needs \(8, 4\)"),
        ({"scales": NVFP4["scales"]}, TypeError, "scales is torch.float8_e4m3fn; expected float8_e8m0fnu or uint8"),
        ({"scales": torch.ones(8, 2)}, TypeError, "scales is torch.float32"),
        ({"format": "nvfp4"}, TypeError, "scales is torch.uint8; expected float8_e4m3fn"),
        (INT4 | {"block": (1, 64)}, ValueError, r"scales has shape \(8, 2\)"),
        (INT4 | {"zero_points": 16}, ValueError, "zero_points is 16"),
        (INT4 | {"zero_points": CODES[:, :2]}, ValueError, "zero_points holds 225"),
        (INT4 | {"zero_points": torch.ones(1, 2).int()}, TypeError, "zero_points is torch.int32"),
        (INT4 | {"zero_points": CODES[:1, :2]}, ValueError, r"zero_points has shape \(1, 2\)"),
        ({"zero_points": 8}, ValueError, "zero_points is given, but only int4"),
        ({"global_scale": 1.0}, ValueError, "global_scale is given, but only nvfp4"),
        (NVFP4 | {"global_scale": torch.ones(8)}, ValueError, r"global_scale has shape \(8,\)"),
        (NVFP4 | {"global_scale": torch.ones(()).long()}, TypeError, "global_scale is torch.int64"),
        (NVFP4 | {"global_scale": torch.ones((), device="meta")}, ValueError, "global_scale is on meta"),
        ({"format": "MXFP4"}, ValueError, "format is 'MXFP4'"),
    ],
)
def test_bad_parts_of_each_format_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        fg.Quantized(**{"data": CODES, "scales": CODES[:, :2], "format": "mxfp4"} | changes)
