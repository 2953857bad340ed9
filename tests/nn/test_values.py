"""A frozen layer's `weight`, as other code reads and writes it."""

import copy
import io

import pytest
import torch
from formats import FORMATS
from support import BF16, FP16, FP32, compiled, operand, same_bits
from torch import nn

import finegemm as fg
from finegemm import reference

KINDS = {"fp8": ("fp8", (128, 128))} | {kind: FORMATS[kind][:2] for kind in ("mxfp4", "nvfp4", "int4", "int8")}


def frozen(kind, device="cpu"):
    """A layer, and the values that it holds."""
    (format, block), plain = KINDS[kind], nn.Linear(256, 72, False, device, BF16).requires_grad_(False)
    values = reference.quantize(plain.weight, block, format=format).dequantize(BF16)
    return fg.convert(plain, format=format, block=block), values


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", KINDS)
def test_reading_gives_values(device, kind, mode):
    layer, values = frozen(kind, device)
    x = operand((3, 256), BF16, device)
    assert isinstance(layer, nn.Linear)
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.device) == (values.shape, BF16, device)
    with mode():
        for read in (
            lambda w: w.float(),
            lambda w: w.data.clone(),
            lambda w: w.T[3:, ::2].reshape(-1) + 0,
            lambda w: w.chunk(3)[1].contiguous().sum(1),
            lambda w: w[torch.tensor([5, 2])],
            lambda w: torch.cat((w, w)),
            lambda w: nn.functional.linear(x, w),
            lambda w: torch.tensor(w[1].tolist()),
            lambda w: w.to("cpu", copy=True) * 1,
            copy.deepcopy,
        ):
            assert same_bits(read(layer.weight), read(values))
    torch.save(layer.weight, file := io.BytesIO())
    assert same_bits(torch.load(io.BytesIO(file.getvalue())), values)


@pytest.mark.parametrize("kind", KINDS)
def test_writing_quantises_again_with_a_warning(device, kind):
    (format, block), change = KINDS[kind], operand((72, 256), BF16, device) / 16

    def merge(layer):
        layer.weight.data += change

    def set_rows(layer):
        layer.weight.data[:8] = change[:8]

    for write in (
        merge,
        set_rows,
        lambda layer: layer.weight.T[4].zero_(),
        lambda layer: setattr(layer.weight, "data", change.clone()),
        lambda layer: setattr(layer, "weight", nn.Parameter(change.clone(), False)),
        lambda layer: torch.mul(layer.weight, 3, out=layer.weight),
    ):
        (layer, values), plain = frozen(kind, device), nn.Linear(256, 72, False, device, BF16)
        plain.weight, addresses = nn.Parameter(values, False), [x.data_ptr() for x in layer.buffers()]
        write(plain)
        with pytest.warns(UserWarning, match=f"quantised to {format} .* again") as caught:
            write(layer)
        assert sum("again" in str(x.message) for x in caught) == 1
        expected = fg.convert(plain, format=format, block=block).state_dict()
        assert all(same_bits(x, expected[key]) for key, x in layer.state_dict().items())
        assert addresses == [x.data_ptr() for x in layer.buffers()]  # as a CUDA graph needs


def test_code_that_casts_to_its_type_compiles_and_follows_the_layer(device):
    (layer, _), x = frozen("fp8", device), operand((3, 256), FP32, device)

    def cast_and_call(layer, x):
        return layer(x.to(layer.weight.dtype))

    assert same_bits(compiled(cast_and_call, device)(layer, x), layer(x.to(BF16)))
    assert cast_and_call(layer.half(), x).dtype == FP16


def test_it_is_still_the_data_of_a_quantized():
    layer, values = frozen("fp8")
    assert same_bits(fg.Quantized(layer.weight, layer.state_dict()["weight_scale_inv"]).dequantize(BF16), values)


def test_refusals():
    layer, values = frozen("fp8")
    with pytest.raises(ValueError, match=r"cannot become \(80, 256\)"):
        layer.weight.data = torch.ones(80, 256)
    with pytest.raises(ValueError, match=r"replaced by torch.float32 values"):
        torch.func.functional_call(layer, {"weight": torch.randn(72, 256)}, torch.ones(256))
    assert same_bits(layer.weight + 0, values)
    for thaw in lambda: setattr(layer.weight, "requires_grad", True), layer.requires_grad_:
        with pytest.warns(UserWarning, match="will not learn"):
            thaw()


def test_code_that_names_the_scales_reads_and_writes_codes():
    """As programs for the first release do."""
    (layer, values), (other, _) = frozen("fp8"), frozen("fp8")
    assert same_bits((layer.weight.float() * layer.weight_scale_inv.repeat_interleave(128, 1)).to(BF16), values)
    other.weight.copy_(layer.weight), other.weight_scale_inv.copy_(layer.weight_scale_inv)
    assert same_bits(other(x := operand((3, 256), BF16, "cpu")), layer(x))
