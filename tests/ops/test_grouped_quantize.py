"""`quantize` with offs and with counts."""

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
    bits,
    compiled,
    ends_of,
    laid_out,
    operand,
    same_bits,
)

import finegemm as fg
from finegemm import reference

pytestmark = pytest.mark.kernels

BLOCKS = (128, 1), (128, 128)
GROUPS = {
    "sizes": st.lists(st.integers(0, 2) | st.integers(0, 300), min_size=1, max_size=40),
    "columns": st.sampled_from([1, 24, 128, 203]),
    "dtype": st.sampled_from([BF16, FP16, FP32, torch.float64]),
    "layout": st.sampled_from(LAYOUTS),
    "power_of_two": st.booleans(),
}


@given(**GROUPS, block=st.sampled_from(BLOCKS))
def test_blocks_restart_at_each_group(device, block, sizes, columns, dtype, layout, power_of_two):
    x, offs = operand((sum(sizes) + 3, columns), dtype, device), ends_of(sizes, device)
    x[-3:] = torch.nan
    result = fg.quantize(laid_out(x, layout), block, power_of_two=power_of_two, offs=offs)
    assert (result.shape, result.block, result.mT.shape, result.mT.block) == (x.shape, block, x.mT.shape, block[::-1])
    groups = [reference.quantize(rows, block, power_of_two).dequantize() for rows in x[:-3].split(sizes)]
    expected = torch.cat((*groups, torch.zeros(3, columns, device=device)))
    assert same_bits(result.dequantize(), expected)
    assert same_bits(result.mT.to("cpu").dequantize(), expected.mT.cpu())


@given(**GROUPS)
def test_only_the_counted_rows_are_quantised(device, sizes, columns, dtype, layout, power_of_two):
    counts = torch.tensor(sizes[:5], device=device)
    x = laid_out(operand((len(counts), 290, columns), dtype, device), layout)
    expected, counted = (
        reference.quantize(x, (1, 128), power_of_two),
        torch.arange(290, device=device) < counts[:, None],
    )
    x[~counted] = torch.nan
    old = operand(x.shape, (1, 128), device)
    out = laid_out(fg.Quantized(old.data, old.scales, (1, 128), power_of_two), layout)
    new = fg.quantize(x, power_of_two=power_of_two, counts=counts)
    assert fg.quantize(x, power_of_two=power_of_two, counts=counts, out=out) is out
    for part in "data", "scales":
        right, before = bits(getattr(expected, part)), bits(getattr(old, part))
        assert torch.equal(bits(getattr(new, part)), torch.where(counted[..., None], right, 0))
        assert torch.equal(bits(getattr(out, part)), torch.where(counted[..., None], right, before))


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_groups_that_end_with_the_tensor(device, dtype):
    x, sizes = operand((2, 131, 203), dtype, device), torch.tensor([131, 262], device=device)
    assert same_bits(fg.quantize(x, counts=sizes).dequantize(), reference.quantize(x).dequantize())
    for block in BLOCKS:
        in_groups = fg.quantize(x.flatten(0, 1), block, offs=sizes)
        assert same_bits(in_groups.dequantize(), reference.quantize(x, block).dequantize().flatten(0, 1))


@pytest.mark.parametrize("blocks", [BLOCKS, BLOCKS[::-1], BLOCKS[1:] * 2], ids=str)
def test_square_blocks_serve_either_side_of_a_ragged_sum(device, blocks):
    offs = ends_of([5, 0, 130, 256], device)
    x, y = (operand((400, width), FP32, device) * torch.arange(1, width + 1, device=device) for width in (136, 264))
    a, b = (fg.quantize(z, block, offs=offs) for z, block in zip((x, y), blocks, strict=True))
    assert_grouped_right(result := fg.grouped_mm(a.mT, b, offs=offs), a.mT, b, {"offs": offs})

    def again(y):
        return fg.grouped_mm(fg.quantize(x, blocks[0], offs=offs).mT, fg.quantize(y, b.block, offs=offs), offs=offs)

    assert same_bits(compiled(again, device)(y), result)


def test_out_takes_on_the_new_offsets(device):
    x, offs = operand((300, 40), BF16, device), ends_of([100, 200], device)
    xq = fg.quantize(x, (128, 1), offs=offs)
    transposed = xq.mT
    offs[0] = 7
    with pytest.raises(ValueError, match="offs was changed after a was quantised"):
        fg.grouped_mm(transposed, xq, offs=offs)
    fg.quantize(x, (128, 1), offs=offs, out=xq)
    assert same_bits(fg.grouped_mm(transposed, xq, offs=offs), fg.grouped_mm(x.mT, x, offs=offs, fp8=True))


def test_offsets_made_in_inference_mode(device):
    with torch.inference_mode():
        x, offs = operand((30, 40), BF16, device), ends_of([10, 20], device)
        xq = fg.quantize(x, (128, 1), offs=offs)
        assert same_bits(fg.grouped_mm(xq.mT, xq, offs=offs[:]), fg.grouped_mm(x.mT, x, offs=offs, fp8=True))
