"""The sequences of calls that vLLM, SGLang and transformers make."""

import pytest
import torch
from support import (
    BF16,
    FP8,
    FP16,
    FP32,
    as_passed,
    assert_grouped_right,
    assert_right,
    blank,
    grouped_case,
    operand,
    operands,
    poison_rows,
)

import finegemm as fg
from finegemm import reference
from finegemm.base import options
from finegemm.compat import deep_gemm as dg


def test_names_that_callers_probe_for():
    for name in "transform_weights_for_mega_moe", "get_symm_buffer_for_mega_moe", "fp8_fp4_mega_moe":
        with pytest.raises(NotImplementedError, match=name):
            getattr(dg, name)()
    assert not hasattr(dg, "fp8_mega_moe")  # SGLang would take it for its own kernel
    assert dg.get_theoretical_mk_alignment_for_contiguous_layout(20, 8) == dg.get_m_alignment_for_contiguous_layout()


def test_a_linear_layer_as_vllm_calls_it(device):
    w, scales = dg.per_block_cast_to_fp8(operand((192, 384), BF16, device), use_ue8m0=True)
    keywords = {"recipe": (1, 128, 128), "num_groups": 1, "is_sfa": False, "disable_ue8m0_cast": False}
    scales = dg.transform_sf_into_required_layout(sf=scales[None], mn=192, k=384, **keywords)[0]
    x, x_scales = dg.per_token_cast_to_fp8(operand((7, 384), BF16, device), use_ue8m0=True)
    d = blank((7, 192), BF16, device)
    dg.fp8_gemm_nt((x, dg.get_mn_major_tma_aligned_tensor(x_scales)), (w, scales), d, disable_ue8m0_cast=False)
    assert_right(d, fg.Quantized(x, x_scales, (1, 128)), fg.Quantized(w, scales).mT)


@pytest.mark.parametrize("alignment", [128, 64])
def test_experts_as_vllm_calls_them(device, alignment):
    """Prefix sums in a buffer sized for the worst case, whose gaps and tail are uninitialised."""
    with pytest.raises(TypeError):  # it then tries again with fewer
        dg.get_theoretical_mk_alignment_for_contiguous_layout(20, 4, 0)
    dg.set_pdl(True), dg.set_mk_alignment_for_contiguous_layout(alignment)
    spans = [(0, 3), (alignment, alignment), (alignment, 2 * alignment + 1), (3 * alignment, 3 * alignment + 9)]
    (a, b), d = operands("fp8", 6 * alignment, 136, 256, device, (), (4,)), blank((6 * alignment, 136), BF16, device)
    poison_rows(a, [row for row in range(len(d)) if not any(start <= row < end for start, end in spans)])
    ends = torch.tensor([end for _, end in spans], dtype=torch.int32, device=device)
    dg.m_grouped_fp8_gemm_nt_contiguous(*as_passed(a, b), d, ends, use_psum_layout=True, disable_ue8m0_cast=False)
    for g, (start, end) in enumerate(spans):
        assert_right(d[start:end], a[start:end], b[g])


def test_batched_experts_beside_communication_as_both_engines_call_them(device):
    a, b, sizes, shape = grouped_case("masked", "fp8", [5, 0, 70], 136, 256, device)
    d, before = torch.zeros(shape, dtype=BF16, device=device), dg.get_num_sms()
    dg.set_num_sms(max(before - 20, 1))
    dg.fp8_m_grouped_gemm_nt_masked(*as_passed(a, b), d, masked_m=sizes["counts"], expected_m=25)
    dg.set_num_sms(before)
    assert_grouped_right(d, a, b, sizes)


def test_the_indexer_decodes_as_vllm_calls_it(device):
    """Four tokens on pages of 32, with the metadata copied into a buffer of the engine's."""
    keys, scales = operand((3, 32, 128), FP32, device).to(FP8), torch.rand(3, 32, device=device)
    cache = torch.cat([x.view(torch.uint8).flatten(1) for x in (keys, scales)], 1).view(3, 32, 1, 132)
    q, weights = operand((1, 4, 64, 128), FP32, device).to(FP8), torch.randn(4, 64, device=device)
    lengths, table = (torch.tensor([x], dtype=torch.int32, device=device) for x in ([80, 81, 82, 83], [0, 1, 2]))
    buffer = torch.empty(dg.get_num_sms() // 2 + 1, 2, dtype=torch.int32, device=device)
    buffer[:] = dg.get_paged_mqa_logits_metadata(lengths, 32, dg.get_num_sms() // 2)
    out = dg.fp8_fp4_paged_mqa_logits((q, None), cache, weights, lengths, table, buffer, 4096, logits_dtype=FP32)
    assert reference.logits(q[0], keys.flatten(0, 1)[:80], scales.flatten()[:80], weights).worst_error(out[:, :80]) <= 1


@pytest.mark.slow
def test_sglang_warms_up_on_uninitialised_memory(device):
    most = 16384 if device.type == "cuda" and options.current().backend == "hopper" else 140
    x, scales = blank((2, most, 512), FP8, device), blank((2, most, 4), FP32, device)
    w, d = operand((2, 576, 512), (128, 128), device), torch.ones(2, most, 576, dtype=BF16, device=device)
    nobody, labels = (torch.zeros(size, dtype=torch.int32, device=device) for size in (2, most))
    with fg.monitor() as report:
        for m in range(1, most + 1):
            dg.fp8_m_grouped_gemm_nt_masked((x, scales), (w.data, w.scales), d, masked_m=nobody, expected_m=m)
        assert (d == 1).all()
        for m in range(1, most):
            dg.fp8_gemm_nt((x[0, :m], scales[0, :m]), (w.data[0], w.scales[0]), d[0, :m])
        for m in range(128, most, 128):
            dg.m_grouped_fp8_gemm_nt_contiguous((x[1, :m], scales[1, :m]), (w.data, w.scales), d[1, :m], labels[:m])
    for result, written in zip(d, (most - 1, m), strict=True):
        assert result[:written].isnan().all() & (result[written:] == 1).all()
    assert len({row.kernel.split()[0] for row in report.rows}) <= 30


def test_experts_in_fp16_as_transformers_calls_them(device):
    groups = torch.tensor([1] * 5 + [-1] * 123 + [2] * 9, dtype=torch.int32, device=device)
    a, w = (
        dg.utils.per_token_cast_to_fp8(operand((137, 256), FP16, device), False),
        operand((3, 72, 256), (128, 128), device),
    )
    d = blank((137, 72), FP16, device)
    dg.m_grouped_fp8_fp4_gemm_nt_contiguous(a, (w.data, w.scales), d, groups, use_psum_layout=False)
    for g, rows in (1, slice(5)), (2, slice(128, None)):
        assert_right(d[rows], fg.Quantized(*a, (1, 128))[rows], w[g].mT)
