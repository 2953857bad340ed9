import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, FP8, operand

import finegemm as fg
from finegemm.base.formats import BLOCKS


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
