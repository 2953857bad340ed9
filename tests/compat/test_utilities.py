"""DeepGEMM's casts, layouts, switches and test helpers."""

import os
import socket

import pytest
import torch
from support import BF16, FP8, output_of, same_bits, start_python

import finegemm as fg
from finegemm.compat import deep_gemm as dg


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize(
    ("name", "height", "width"), [("token", 1, 128), ("block", 128, 128), ("channel", 128, 1), ("token", 1, 32)]
)
def test_casts(device, name, height, width, use_ue8m0):
    x = torch.randn(130, 140).mul(torch.logspace(-7, 3, 130)[:, None]).to(device, BF16)
    data, scales = getattr(dg, f"per_{name}_cast_to_fp8")(x, use_ue8m0, max(height, width))
    assert (data.is_contiguous(), scales.shape) == (True, (dg.ceil_div(130, height), dg.ceil_div(140, width)))
    for i, j in (0, 0), (len(scales) - 1, 0), (len(scales) - 1, scales.shape[1] - 1):
        block = slice(i * height, (i + 1) * height), slice(j * width, (j + 1) * width)
        scale = x[block].float().abs().max().clamp(min=1e-4) / 448
        scale = scale.double().log2().ceil().exp2().float() if use_ue8m0 else scale
        assert scales[i, j] == scale
        assert same_bits(data[block], (x[block].float() * (1 / scale)).to(FP8))


def example(device):
    return torch.tensor([[0.75, -1.5, 0.1, 2.6, -0.3, 0, 1.25, -3.2] + [0] * 24], device=device)


def hexadecimal(x):
    return bytes(x.view(torch.uint8).flatten().tolist()).hex(" ")


def test_the_bytes_that_deep_gemm_writes(device):
    data, scales = dg.per_token_cast_to_fp8(example(device), True, 32, True)
    assert (hexadecimal(data[:, :8]), scales.item()) == ("6c f4 55 7a e2 00 72 fd", 0x78)
    data, scales = dg.per_token_cast_to_fp4(example(device), True, 32, True)
    assert (hexadecimal(data[:, :4]), scales.item(), data.dtype) == ("b2 50 09 d2", 0x7F, torch.int8)
    assert dg.cast_back_from_fp4(data, scales, 32, True).tolist() == [[1, -1.5, 0, 3, -0.5, 0, 1, -3] + [0] * 24]
    assert dg.pack_ue8m0_to_int(torch.tensor([1, 1, 2, 0.25], device=device)).item() == 0x7D807F7F


def test_fp4_ties_go_to_even_codes_and_zeros_have_no_sign(device):
    ties = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, 0.1, 0]], device=device)
    data, _ = dg.per_token_cast_to_fp4(torch.cat([ties, -ties]), True)
    assert hexadecimal(data) == "20 42 64 76 00 a0 ca ec fe 00"


@pytest.mark.parametrize(("gran_k", "use_ue8m0", "packs"), [(32, True, True), (128, True, False), (32, False, False)])
def test_the_cast_to_fp4_and_back(device, gran_k, use_ue8m0, packs):
    x = torch.randn(20, 140).mul(torch.logspace(-7, 3, 20)[:, None]).to(device, BF16)
    data, sf = dg.utils.per_token_cast_to_fp4(x, use_ue8m0, gran_k, packs)
    back, grid = (
        dg.cast_back_from_fp4(data, sf, gran_k, packs),
        torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device),
    )
    for j, (given, found) in enumerate(zip(x.float().split(gran_k, 1), back.split(gran_k, 1), strict=True)):
        scales = given.abs().amax(1, keepdim=True).clamp(min=1e-4) / 6
        scales = scales.double().log2().ceil().exp2().float() if use_ue8m0 else scales
        assert torch.equal((dg.unpack_ue8m0_from_int(sf) if packs else sf)[:, j, None], scales)
        choices = grid * (scales * given.sign())[..., None]
        assert (choices == found[..., None]).any(2).all()
        assert ((found - given).abs() <= (choices - given[..., None]).abs().amin(2) + 1e-5 * scales).all()


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_what_is_not_finite_shows_in_its_fp4_group(device, value):
    x = torch.ones(1, 96, device=device)
    x[0, 40] = value
    back = dg.cast_back_from_fp4(*dg.per_token_cast_to_fp4(x, True, 32, True), 32)
    assert back.nan_to_num(-1).tolist() == [[1] * 32 + [-1] * 32 + [1] * 32]


def test_transposing_fp4(device):
    packed, ones = torch.randint(-128, 128, (6, 5), dtype=torch.int8, device=device), torch.ones(10, 1, device=device)
    result = dg.transpose_packed_fp4(packed)
    assert (result.dtype, result.is_contiguous()) == (torch.int8, True)
    assert same_bits(dg.cast_back_from_fp4(result, ones), dg.cast_back_from_fp4(packed, ones[:6]).mT)


def test_what_the_fp4_casts_refuse():
    x, packed = torch.ones(3, 64), torch.ones(3, 32, dtype=torch.int8)
    for call, message in (
        (lambda: dg.per_token_cast_to_fp4(x[:, :5], True), "even number of columns"),
        (lambda: dg.per_token_cast_to_fp4(x[0], True), "expected 2 axes"),
        (lambda: dg.per_token_cast_to_fp4(x, True, 0), "gran_k is 0"),
        (lambda: dg.per_token_cast_to_fp4(x, False, 32, True), "set use_ue8m0 too"),
        (lambda: dg.cast_back_from_fp4(packed, x[:, :2]), r"sf has shape \(3, 2\).*gran_k=128.*expected \(3, 1\)"),
        (lambda: dg.cast_back_from_fp4(packed, x[:, :2], 32, True), "sf is torch.float32; expected torch.int32"),
        (lambda: dg.cast_back_from_fp4(x, x), "packed is torch.float32"),
        (lambda: dg.transpose_packed_fp4(packed), "even number of rows"),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()


def test_a_cast_with_a_scale_for_each_index_of_some_axes():
    x = torch.randn(3, 4, 5)
    data, scales = dg.utils.per_custom_dims_cast_to_fp8(x, (0, -1), False)
    assert torch.equal(scales, x.abs().amax(1) / 448)
    torch.testing.assert_close(data.float() * scales[:, None], x, rtol=2**-4, atol=1e-3)


def test_powers_of_two():
    powers = dg.ceil_to_ue8m0(torch.tensor([[0, -3, 4, 4.001, 3e38]]))
    assert powers.tolist() == [[2.0**-126, 4, 4, 8, 2.0**127]]
    packed = dg.pack_ue8m0_to_int(powers)
    assert packed.view(torch.uint8).tolist() == [[1, 129, 129, 130, 254, 0, 0, 0]]
    assert torch.equal(dg.unpack_ue8m0_from_int(packed)[:, :5], powers)
    others = dg.pack_ue8m0_to_int(torch.tensor([0, 2.0**-127, 1.5, -2, 2.0**-128, torch.inf, torch.nan, 1]))
    assert others.view(torch.uint8).tolist() == [0, 0, 255, 255, 255, 255, 255, 127]


@pytest.mark.parametrize(("shape", "strides"), [((5, 3), (1, 8)), ((2, 8, 3), (24, 1, 8)), ((1, 1), (1, 4))])
def test_scales_in_aligned_columns(shape, strides):
    sf = torch.rand(shape)
    aligned = dg.utils.layout.get_mn_major_tma_aligned_tensor(sf)
    assert (aligned.stride(), aligned.tolist()) == (strides, sf.tolist())
    assert dg.get_mn_major_tma_aligned_tensor(aligned) is aligned


@pytest.mark.parametrize("gran_k", [128, 32])
def test_each_groups_scales_are_packed_on_their_own(gran_k):
    pack, ks = dg.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor, [5 * gran_k, 0, gran_k, 4 * gran_k]
    sf = torch.arange(30.0).view(10, 3).exp2()
    packed = pack(sf, torch.tensor(ks).int(), ks, gran_k, 128)
    assert (packed.dtype, packed.shape, packed.stride()) == (torch.int32, (4, 3), (3, 1))
    first = [[127, 130, 133, 136], [139, 0, 0, 0], [142, 0, 0, 0], [145, 148, 151, 154]]
    assert packed.view(torch.uint8).view(4, 3, 4).tolist() == [
        [[x and x + j for x in row] for j in range(3)] for row in first
    ]
    assert torch.equal(pack(sf, ks_tensor=torch.tensor(ks).int(), ks=ks, gran_k=gran_k), packed)
    with pytest.raises(RuntimeError, match="sf has 9 rows; expected 10"):
        pack(sf[1:], None, ks, gran_k)


def test_the_forms_of_sgl_deep_gemm(device):
    assert dg.__version__ == f"2.8.1+finegemm.{fg.__version__}"
    assert (dg.get_tma_aligned_size(mn=13, element_size=4), dg.set_block_size_multiple_of(value=2)) == (16, None)
    x, d = torch.ones(128, 8, dtype=BF16, device=device), torch.zeros(1, 8, 8, device=device)
    pair, sizes = (x.to(FP8).flatten(), torch.ones(8, 1, device=device)), torch.tensor([128], device=device).int()
    dg.k_grouped_fp8_gemm_nt_contiguous(pair, pair, d, [128], sizes, d, (1, 1, 128), "mn", False, False, None)
    dg.k_grouped_bf16_gemm_tn_contiguous(x, x, d, [128], sizes, d, "mn", False, None)
    dg.einsum("bmk,bnk->mn", x.mT[None], x.mT[None], d[0], d[0], False, None)
    assert (d == 3 * 128).all()
    rows = x[:8], x[None, :8], d[0], sizes
    for call, name in (
        (
            lambda: dg.k_grouped_fp8_gemm_nt_contiguous(pair, pair, d, [128], sizes, use_padded_sf_layout=True),
            "use_pad",
        ),
        (lambda: dg.einsum("bmk,bnk->mn", x[None], x[None], d[0], epilogue="relu"), "epilogue"),
        (lambda: dg.m_grouped_bf16_gemm_nn_contiguous(*rows, "nk", True, True, "relu"), "epilogue"),
    ):
        with pytest.raises(NotImplementedError, match=name):
            call()


@pytest.mark.parametrize("value", [3, "abc", (1, None, 128), (1.5, 128, 128)], ids=str)
def test_what_should_be_ints_is_named(value):
    x, d = torch.ones(128, 128).to(FP8), torch.empty(128, 128)
    a, b = (x, torch.ones(128, 1)), (x, torch.ones(1, 1))
    for call, name in (
        (lambda: dg.fp8_gemm_nt(a, b, d, recipe=value), "recipe"),
        (lambda: dg.fp8_gemm_nt(a, b, d, recipe_a=(1, 128), recipe_b=value), "recipe_b"),
        (lambda: dg.transform_sf_into_required_layout(b[1], 128, 128, value), "recipe"),
        (lambda: dg.fp8_gemm_nt_skip_head_mid(a, b, d, value), "head_splits"),
        (lambda: dg.k_grouped_fp8_gemm_nt_contiguous(a, a, d[None], value, d[0, :1].int()), "ks_cpu"),
    ):
        with pytest.raises(TypeError, match=f"{name} is .*expected a tuple or a list of ints"):
            call()


def test_the_transform():
    transform, rows, blocks = dg.transform_sf_into_required_layout, torch.rand(2, 130, 3), torch.rand(2, 3)
    assert transform(rows, 130, 300, (1, 128, 128), 2, True).stride() == (396, 1, 132)
    assert transform(rows[0], 130, 300, (1, 128)).stride() == (1, 132)
    assert transform(sf=blocks, mn=130, k=300, recipe=(1, 128, 128), is_sfa=False, disable_ue8m0_cast=True) is blocks
    with pytest.raises(RuntimeError, match=r"expected \(130, 3\)"):
        transform(blocks, 130, 300, (1, 128, 128), is_sfa=True)


def test_the_transform_for_groups_of_32():
    """On a CPU, since the error would end a GPU's context."""
    transform, powers = dg.transform_sf_into_required_layout, torch.randint(-9, 9, (9, 6)).float().exp2().mT
    for sf in powers, dg.get_mn_major_tma_aligned_packed_ue8m0_tensor(powers):
        packed = transform(sf, 6, 288, (1, 1, 32))
        assert packed.stride() == (3, 1)
        assert torch.equal(dg.unpack_ue8m0_from_int(packed)[:, :9], powers)
    with pytest.raises(RuntimeError, match=r"no power of two.*disable_ue8m0_cast=True"):
        transform(powers * 1.5, 6, 288, (1, 32))
    for mn, recipe, keywords in (
        (6, (1, 32), {"disable_ue8m0_cast": True}),
        (6, (1, 32), {"psum_layout": torch.tensor([2])}),
        (6, (1, 32, 32), {"is_sfa": True}),
        (168, (1, 32, 32), {}),
    ):
        kept = transform(powers * 1.5, mn, 288, recipe, **keywords)
        assert (kept.stride(), kept.tolist()) == ((9, 1), (powers * 1.5).tolist())


def test_switches(monkeypatch):
    monkeypatch.setattr(dg._knobs, "_device_sms", lambda: 132)
    try:
        assert (dg.get_num_sms(), dg.get_pdl(), dg.get_tc_util(), dg._knobs.knobs) == (132, False, 100, {})
        dg.set_num_sms(100), dg.set_pdl(True), dg.set_tc_util(50)
        assert (dg.get_num_sms(), dg.get_pdl(), dg.get_tc_util()) == (100, True, 50)
        assert dg._knobs.knobs == {"num_sms": 100, "overlap": True}
        for everything in 0, 132:
            dg.set_num_sms(everything)
            assert (dg.get_num_sms(), dg._knobs.knobs["num_sms"]) == (132, None)
        with pytest.raises(RuntimeError, match="expected 0 to 132"):
            dg.set_num_sms(133)
    finally:
        dg._knobs.knobs.clear(), dg.set_tc_util(0)


def test_comparisons():
    x, testing = torch.tensor([3.0, 4.0]), dg.testing
    assert (testing.calc_diff(x, x), testing.calc_diff(x, -x), testing.calc_diff(0 * x, 0 * x)) == (0, 2, 0)
    assert testing.count_bytes(x, None, (x, [x.to(BF16)])) == 20
    testing.assert_bitwise_equal(x * torch.nan, x * torch.nan)
    with pytest.raises(AssertionError, match="signs: 2 of 2"):
        testing.assert_bitwise_equal(0 * x, -0.0 * x, "signs")


def test_decorators(monkeypatch):
    monkeypatch.setenv("SOME_FLAG", "1")
    for holds, flag, result in (True, None, 5), (False, "1", None):
        assert dg.testing.ignore_env("SOME_FLAG", lambda holds=holds: holds)(os.getenv)("SOME_FLAG") == flag
        assert dg.testing.test_filter(lambda holds=holds: holds)(abs)(-5) == result
        assert os.environ["SOME_FLAG"] == "1"


def test_timers_count_calls_and_find_kernels_by_name():
    x, calls = torch.ones(64, 64, device="cuda" if torch.cuda.is_available() else "cpu", dtype=BF16), []
    assert dg.testing.bench(lambda: calls.append(x + 1), 2, 3) > 0
    assert len(calls) == 5
    names = ("gemm_" if x.is_cuda else "mm", "no such kernel")
    found, missing = dg.testing.bench_kineto(lambda: dg.bf16_gemm_nt(x, x, torch.empty_like(x)), names, 3)
    assert (found > 0, missing) == (True, 0)


@pytest.mark.slow
def test_two_processes_gather_uneven_parts():
    with socket.create_server(("127.0.0.1", 0)) as server:
        unused_port = server.getsockname()[1]
    code = """
        import os, torch
        from finegemm.compat.deep_gemm import utils
        rank, ranks, group = utils.init_dist(int(os.environ["LOCAL"]), 2)
        print(ranks, utils.uneven_all_gather(torch.full((1, 1 + rank), rank), 1, group).tolist(), flush=True)
        torch.distributed.destroy_process_group()
        os._exit(0)  # gloo's threads can abort an ordinary exit
    """
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": unused_port, "CUDA_VISIBLE_DEVICES": ""}
    for process in [start_python(code, LOCAL=rank, **shared) for rank in range(2)]:
        assert output_of(process).endswith("2 [[0, 1, 1]]")
