"""The cases of the formats beyond block FP8, with stand-ins for the peers."""

import sys
from types import SimpleNamespace

import pytest
import torch
from commands import invoke

import finegemm as fg
from finegemm import reference
from finegemm.bench import ceilings, peers, results, run, timing, workloads
from finegemm.bench.cases import formats, formats_moe
from finegemm.bench.peers import humming, marlin
from finegemm.bench.sample import Sample
from finegemm.bench.suites import FORMAT_KINDS, FORMAT_MOE_KINDS, SUITES, Case

CPU = torch.device("cpu")
CASES = [
    *(Case("custom", kind, (3, 64, 256)) for kind in FORMAT_KINDS),
    *(Case("custom", kind, (3, 2, 4, 160, 96)) for kind in FORMAT_MOE_KINDS),
]
RIVALS = {
    "mxfp4 bf16": {"Humming", "finegemm FP8"},
    "nvfp4 bf16": {"Humming", "finegemm FP8"},
    "int4 bf16": {"Humming", "Marlin", "finegemm FP8"},
    "mxfp4 fp8": {"Humming", "finegemm FP8"},
    "fp8-32x32 bf16": {"torch.mm BF16"},
    "mxfp8 bf16": {"torch.mm BF16"},
    "fp8-row fp8": {"torch._scaled_mm"},
    "moe mxfp4 bf16": {"Humming"},
    "moe mxfp4 fp8": {"Humming"},
}


class Layer(torch.nn.Module):
    """In place of Humming's."""

    def __init__(self, n, k, weights, inputs, pad_n, pad_k, experts, torch_dtype):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(*[experts] * bool(experts), n, k, dtype=torch_dtype), False)
        self.weight_schema = SimpleNamespace(quant_tensor=lambda w, schema, dtype: {"weight": w})
        self.humming_config = self.locks = None
        self.load_from_tensors, self.transform = self.load_state_dict, lambda: None

    def forward(self, x, sorted_ids, top_k=1, **options):
        return (self.weight[sorted_ids] @ x.repeat_interleave(top_k, 0)[..., None])[..., 0]


def humming_forward(config, a, weight, input_scale, **options):
    x = a if input_scale is None else fg.Quantized(a, input_scale, (1, 128)).dequantize(weight.dtype)
    return x @ weight.mT


def may_process_input(config, x, **options):
    return reference.activate(x[:, ::2], x[:, 1::2], "swiglu_oai", 7), None, None


def marlin_linear(x, words, scales, zero_points, locks, element, n, k):
    codes = (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)
    return x @ ((codes - 8) * scales.repeat_interleave(128, 0))


def scaled_mm(a, b, a_scales, b_scales, out_dtype, use_fast_accum):
    return ((a.float() * a_scales) @ (b.float() * b_scales)).to(out_dtype)


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(timing, "REPLAYS", 1), monkeypatch.setattr(timing, "REST_SECONDS", 0)
    monkeypatch.setattr(run, "MOST_COPIES", 2), monkeypatch.setattr(workloads, "MOST_COPIES", 2)
    monkeypatch.setattr(run, "ceilings", lambda device, size: ceilings.H100)


@pytest.fixture
def stand_in(monkeypatch):
    """One object for every module of both peers."""
    module = SimpleNamespace(
        HummingLayer=Layer,
        humming_forward=humming_forward,
        may_process_input=may_process_input,
        get_heuristics_config=lambda config, shape_m, gemm_type: {"block_shape": [16, 128, 128]},
        generate_moe_tensors=lambda ids, experts, kind, rows: (None, None, ids.flatten(), None, None),
        scalar_types=SimpleNamespace(uint4b8=None),
        get_weight_perm=lambda bits: None,
        marlin_permute_weights=lambda codes, k, n, order: codes,
        marlin_permute_scales=lambda scales, k, n, group: scales,
        marlin_make_workspace_new=lambda device, count: None,
        apply_gptq_marlin_linear=marlin_linear,
    )
    monkeypatch.setattr(peers, "installed", lambda package, device: True)
    monkeypatch.setattr(formats.torch_private, "scaled_mm", scaled_mm)
    for peer in humming, marlin:
        monkeypatch.setattr(peer, "_module", lambda name: module)
    formats._weights.cache_clear(), formats_moe._layer.cache_clear()  # the peers' own are found by these
    return module


@pytest.mark.parametrize("case", CASES, ids=str)
def test_bench_checks_and_times_each_format(device, case):
    result = run.measure(case, device)
    assert result.ours() > 0
    assert not any(name.startswith(results.OURS) for name in result.left_out)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_format_faces_its_peers(case, stand_in):
    result = run.measure(case, CPU)
    assert (set(result.us), result.left_out) == ({results.OURS, *RIVALS[case.kind]}, {})


def test_four_bits_face_bf16_on_many_rows():
    assert run.measure(Case("", "nvfp4 bf16", (300, 16, 32)), CPU).speedup("torch.mm BF16", "plain") > 0


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_wrong_result_of_ours_is_not_timed(case, monkeypatch):
    monkeypatch.setattr(fg, "matmul", lambda *operands, right=fg.matmul, **named: right(*operands, **named).mul_(1.05))
    monkeypatch.setattr(
        fg, "moe", lambda x, a, b, ids, *rest, right=fg.moe, **named: right(x, a, b, ids + 1, *rest, **named)
    )
    result = run.measure(case, CPU)
    assert (result.ours(), result.left_out[results.OURS][:5]) == (None, "wrong")


def failing(*arguments, **options):
    raise AssertionError


@pytest.mark.parametrize(
    ("kind", "name", "function", "peer", "reason"),
    [
        ("int4 bf16", "HummingLayer", failing, "Humming", "refused: AssertionError"),
        ("int4 bf16", "apply_gptq_marlin_linear", failing, "Marlin", "refused: AssertionError"),
        ("int4 bf16", "apply_gptq_marlin_linear", lambda *given: 1.02 * marlin_linear(*given), "Marlin", "wrong"),
        ("mxfp4 fp8", "humming_forward", lambda *a, **k: humming_forward(*a, **k) * 0.7, "Humming", "wrong"),
        ("moe mxfp4 bf16", "may_process_input", lambda config, x, **_: (x[:, ::2], None, None), "Humming", "wrong"),
    ],
)
def test_a_peer_that_fails_is_left_out(kind, name, function, peer, reason, stand_in):
    setattr(stand_in, name, function)
    result = run.measure(next(case for case in CASES if case.kind == kind), CPU)
    assert result.left_out[peer].startswith(reason)
    assert set(result.us) == {results.OURS, *RIVALS[kind]} - {peer}


def test_a_peer_that_cannot_be_imported_is_left_out(monkeypatch):
    monkeypatch.setattr(peers, "installed", lambda package, device: True)
    monkeypatch.setattr("os.environ", {}), monkeypatch.setitem(sys.modules, "vllm._custom_ops", None)
    for name in "layer", "forward":
        monkeypatch.setitem(sys.modules, f"humming.{name}", None)
    result = run.measure(Case("", "int4 bf16", (1, 32, 128)), CPU)
    assert (result.ours() > 0, set(result.left_out)) == (True, {"Humming", "Marlin"})


def test_a_sample_sees_a_row_that_is_never_written():
    exact, out = torch.ones(4096, 2, dtype=torch.float64), torch.empty(4096, 2)
    sample = Sample(len(out), lambda rows: reference.Expected(exact[rows], 0 * exact[rows]))
    assert sorted(row % 64 for row in range(len(out))[sample.rows]) == list(range(64))
    assert sample.worst_error(lambda i: out.fill_(1), out) == 0
    assert sample.worst_error(lambda i: (out[:1].fill_(1), out[2:].fill_(1)), out) > 1


def test_copies_are_equal_apart_and_aligned():
    tensors = torch.randn(3, 5).mT, torch.tensor(2.0), torch.ones(0), torch.rand(4, 6).to(torch.float8_e4m3fn)[:, ::2]
    first, second = workloads.copied(tensors, 2)
    for x, a, b in zip(tensors, first, second, strict=True):
        assert (a.dtype, a.tolist(), b.tolist()) == (x.dtype, x.tolist(), x.tolist())
        assert (b.storage_offset() - a.storage_offset()) * x.itemsize == workloads.ALIGNMENT
    assert first[0].stride() == tensors[0].stride()


def test_the_routings_of_a_moe_layer_share_no_expert():
    work = formats_moe.Workload(Case("", "moe mxfp4 bf16", (1, 4, 16, 32, 32)), CPU, 0)
    assert sorted(torch.cat(work.routings).flatten().tolist()) == list(range(16))
    assert work.bytes == 4 * 3 * 32 * 32 * 17 // 32 + 2 * 2 * 32


def test_the_floor_has_the_checkpoints_bytes():
    result = run.measure(Case("", "mxfp4 bf16", (1, 256, 256)), CPU)
    assert result.bytes == 256 * 256 * 17 // 32 + 2 * 2 * 256
    assert result.floor_us == pytest.approx(result.bytes / 3e6, abs=1e-3)


def test_the_unseen_weights_are_ten_others_that_fit_every_format():
    tuned, unseen = ({case.shape[1:] for case in SUITES[name]} for name in ("four_bit", "four_bit_unseen"))
    assert (len(tuned), len(unseen - tuned)) == (4, 10)
    assert not any(formats.misfit(case) for cases in SUITES.values() for case in cases if case.kind in FORMAT_KINDS)


@pytest.fixture
def saved(tmp_path):
    def result(kind, m, overlapped):
        us = {results.OURS: {"plain": 10.0, "overlapped": overlapped}, "Humming": {"plain": 12.0}}
        return results.Result("four_bit", kind, [m, 64, 128], "", 1, 1, 4.0, us, {})

    measured = [result("int4 bf16", 1, 4.0), result("int4 bf16", 16, 16.0), result("nvfp4 bf16", 16, 5.0)]
    results.Run("a GPU", "", {}, measured).save(tmp_path / "run.json")
    return tmp_path / "run.json"


def test_the_report_sums_up_by_format_and_m_with_the_share_of_the_floor(saved):
    lines = [" ".join(line.split()) for line in invoke("bench", "--load", saved).splitlines()]
    assert "four_bit, int4 bf16, M up to 16 floor overlapped 2 0.500 0.250" in lines
    assert "four_bit, int4 bf16, M up to 16 Humming overlapped 2 1.500 0.750" in lines
    assert any(line.startswith("nvfp4 bf16 16x") and line.endswith("40% 80% 1.20 2.40") for line in lines)


def test_only_selects_cases(saved, tmp_path):
    def names(*arguments):
        invoke("bench", *arguments, "--json", tmp_path / "some.json")
        return [str(result.case) for result in results.load(tmp_path / "some.json").results]

    assert names("--load", saved, "--only", "int4", "--only", " 16x") == ["int4 bf16 16x64x128"]
    shapes = "--shape", "1x32x64", "--shape", "2x32x64", "--kind", "mxfp8 bf16", "--device", "cpu"
    assert names(*shapes, "--only", " 2x") == ["mxfp8 bf16 2x32x64"]
