import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, FP8, FP16, FP32, LAYOUTS, assert_surroundings_untouched, bits, blank, laid_out

import finegemm as fg
from finegemm import reference
from finegemm.base.formats import BLOCKS, fp8

pytestmark = pytest.mark.kernels


def varied(shape, dtype, device):
    """Magnitudes differ from row to row and from column to column."""
    spread = [torch.exp2(torch.randint(-6, 6, size).float()) for size in ((*shape[:-1], 1), shape[-1:])]
    return (torch.randn(shape) * spread[0] * spread[1]).to(device, dtype)


def assert_as_reference(q, x, block, power_of_two=False):
    """The reference runs on the CPU, so this also holds the devices to each other. NaN may have any sign."""
    expected, q = reference.quantize(x.cpu(), block, power_of_two), q.to("cpu")
    assert (q.shape, q.block, q.power_of_two) == (x.shape, block, power_of_two)
    for ours, theirs in ((q.data, expected.data), (q.scales, expected.scales)):
        assert ((bits(ours) == bits(theirs)) | (ours.float().isnan() & theirs.float().isnan())).all()


def blank_result(shape, block, device, layout, power_of_two=False):
    return fg.Quantized(
        blank(shape, FP8, device, layout),
        blank(fp8(block).scales_shape(shape), FP32, device, layout),
        block,
        power_of_two,
    )


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("layout", ["padded rows", "padded columns"])
@pytest.mark.memcheck
def test_every_kernel(device, block, dtype, layout):
    x, out = (
        laid_out(varied((2, 261, 397), dtype, device), "padded rows"),
        blank_result((2, 261, 397), block, device, layout),
    )
    assert fg.quantize(x, block, out=out) is out
    assert_as_reference(out, x, block)
    assert_surroundings_untouched(out.data)
    assert_surroundings_untouched(out.scales)


sides = st.one_of(st.integers(0, 300), st.sampled_from([1, 127, 128, 129, 256]))


@given(
    shape=st.tuples(st.sampled_from([(), (3,), (2, 2)]), sides, sides).map(lambda parts: (*parts[0], *parts[1:])),
    block=st.sampled_from(BLOCKS),
    dtype=st.sampled_from([BF16, FP16, FP32, torch.float64]),
    layout=st.sampled_from(LAYOUTS),
    out_layout=st.sampled_from([None, *LAYOUTS]),
    power_of_two=st.booleans(),
)
def test_any_shape_and_layout(device, shape, block, dtype, layout, out_layout, power_of_two):
    x = laid_out(varied(shape, dtype, device), layout)
    out = out_layout and blank_result(shape, block, device, out_layout, power_of_two)
    assert_as_reference(fg.quantize(x, block, power_of_two=power_of_two, out=out), x, block, power_of_two)
    if out:
        assert_surroundings_untouched(out.data)
        assert_surroundings_untouched(out.scales)


@pytest.mark.parametrize("block", BLOCKS)
def test_batch_axes_that_do_not_fold_and_expanded_ones(device, block):
    x = varied((3, 2, 130, 140), BF16, device)
    for view in (x.transpose(0, 1), x[:, :1].expand(3, 4, 130, 140), x[0, 0, :1].expand(200, 140)):
        assert_as_reference(fg.quantize(view, block), view, block)


@pytest.mark.parametrize("block", BLOCKS)
def test_larger_than_one_piece_of_the_torch_back_end(device, block):
    x = varied((1100, 1300), BF16, device)
    assert_as_reference(fg.quantize(x, block), x, block)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("power_of_two", [False, True])
def test_every_bf16_value(device, block, power_of_two):
    """Subnormals, the largest values, Inf and NaN, each beside its neighbours and beside strangers."""
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(BF16)
    finite = values[values.isfinite()]
    for x in (values.view(256, 256), finite[torch.randperm(len(finite))].view(-1, 256), finite.view(-1, 16)):
        assert_as_reference(fg.quantize(x.to(device), block, power_of_two=power_of_two), x, block, power_of_two)


@pytest.mark.parametrize("k", [1368, 4096])
def test_results_are_k_major_with_aligned_rows(device, k):
    x = torch.randn(200, k, device=device)
    for q in (
        fg.quantize(x),
        fg.quantize(x, (128, 128)),
        fg.quantize(x.mT.contiguous(), (128, 1)).mT,
        fg.quantize(x.mT, (128, 128)).mT,
    ):
        assert q.data.stride() == ((k + 15) // 16 * 16, 1)
