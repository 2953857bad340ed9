"""Each kind of case is checked and timed."""

from collections import Counter

import pytest
import torch

import finegemm as fg
from finegemm import reference
from finegemm.bench import ceilings, results, run, timing, workloads
from finegemm.bench.cases import grouped, host, model, training_step
from finegemm.bench.suites import (
    FACTORIZATION_KINDS,
    GROUPED_KINDS,
    HIGH_PRECISION_KINDS,
    MLP_KINDS,
    SOLVER_KINDS,
    SUITES,
    SYMMETRIC_KINDS,
    Case,
)
from finegemm.compat import deep_gemm
from finegemm.linalg.updates import Updates
from finegemm.ops.emulation import guard

GENERATION = "finegemm.integrations.transformers.generation"


@pytest.mark.parametrize("kind", [*GROUPED_KINDS, "moe"])
def test_bench_checks_and_times_each_grouped_kind(device, kind, monkeypatch):
    monkeypatch.setattr(workloads, "MOST_COPIES", 2)
    shape = (5, 2, 4, 256, 128) if kind == "moe" else (4, 20, 256, 128)
    result = run.measure(Case("custom", kind, shape), device)
    assert result.ours() > 0
    assert "finegemm" not in result.left_out


@pytest.mark.parametrize("kind", [*HIGH_PRECISION_KINDS, *SYMMETRIC_KINDS])
def test_bench_checks_and_times_emulated_products(device, kind, monkeypatch):
    monkeypatch.setattr(timing, "SUSTAINED_SECONDS", 0.01)
    case = Case("custom", kind, (30 if kind in SYMMETRIC_KINDS else 20, 30, 400))
    with fg.settings(emulate="always"):
        result = run.measure(case, device)
        assert result.speedup("torch", "plain") > 0
        assert "moduli" in result.kernel or "scattered" in kind
        monkeypatch.setattr(guard, "recipe_for", lambda *_: guard.Recipe(5, *[guard.CAPACITIES[4] // 2] * 2))
        assert "wrong" in run.measure(case, device).left_out["finegemm"]


@pytest.mark.parametrize("kind", FACTORIZATION_KINDS[:8])
def test_bench_checks_and_times_factorizations(device, kind, monkeypatch):
    monkeypatch.setattr(timing, "SUSTAINED_SECONDS", 0.01)
    assert run.measure(Case("custom", kind, (100, 1)), device).speedup("torch", "plain") > 0
    assert run.measure(Case("custom", kind, (100, 2)), device).speedup("one part", "plain") > 0
    monkeypatch.setattr(Updates, "_emulated", lambda *arguments: arguments[4])  # drops each subtraction
    with fg.settings(emulate="always"):
        assert "wrong" in run.measure(Case("custom", kind, (100, 2)), device).left_out["finegemm"]


@pytest.mark.parametrize("kind", FACTORIZATION_KINDS[8:])
def test_bench_times_factorizations_that_the_guard_refuses(device, kind, monkeypatch):
    monkeypatch.setattr(timing, "SUSTAINED_SECONDS", 0.01)
    with fg.settings(emulate="always"):
        result = run.measure(Case("custom", kind, (200, 2)), device)
    assert result.speedup("never emulated", "plain") > 0
    assert "refused" in result.kernel


@pytest.mark.parametrize("kind", SOLVER_KINDS)
def test_bench_checks_and_times_solvers(device, kind, monkeypatch):
    monkeypatch.setattr(timing, "SUSTAINED_SECONDS", 0.01)
    case, name = Case("custom", kind, (100, 1)), kind.split()[0].replace("likelihood", "cholesky")
    result = run.measure(case, device)
    assert (result.ours() > 0, len(result.us) > 1, result.left_out) == (True, True, {})
    right = getattr(fg.linalg, name)
    monkeypatch.setattr(fg.linalg, name, lambda a, *others, **options: right(a * (1 + 1e-10), *others, **options))
    assert "wrong" in run.measure(case, device).left_out["finegemm"]


def test_the_drop_in_is_no_peer():
    result = run.measure(Case("custom", "bf16", (1, 128, 256)), torch.device("cpu"))
    assert results.peers([result]) == [("torch.mm", "plain")]


def test_a_cpus_floor_has_the_rate_of_the_caches_that_the_case_fits(monkeypatch):
    monkeypatch.setattr(ceilings, "_cpu_bytes", lambda size: size)
    found = [ceilings.ceilings(torch.device("cpu"), size)[0] for size in (100, 5 << 20, 1 << 40)]
    assert found == [1 << 20, 4 << 20, ceilings.MOST_BYTES]


@pytest.mark.parametrize("case", SUITES["drop_in_host"], ids=str)
def test_bench_checks_and_times_each_kind_of_deepgemm_call(device, case, monkeypatch):
    monkeypatch.setattr(workloads, "MOST_COPIES", 2), monkeypatch.setattr(host, "CALLS", 1)
    monkeypatch.setattr(grouped, "MASKED_ROOM", 64)
    for kind in case.kind, case.kind.removeprefix("host "):
        result = run.measure(case._replace(kind=kind), device)
        assert result.ours() > 0
        assert not result.left_out.keys() & {results.OURS, results.DROP_IN}


HOST_SHAPES = {
    "host": (16, 128, 256),
    "host linear": (1, 128, 256),
    "host experts": (1, 2, 4, 256, 128),
    "host new M": (128, 256),
}


@pytest.mark.parametrize("case", SUITES["host"], ids=str)
def test_bench_checks_and_times_calls_on_the_host(device, case, monkeypatch):
    monkeypatch.setattr(host, "CALLS", 2), monkeypatch.setattr(host, "PEER_SIDE", 128)
    monkeypatch.setattr(workloads, "MOST_COPIES", 2), monkeypatch.setitem(host.NEW_M_CALLS, "cuda", 1)
    case = case._replace(shape=HOST_SHAPES[case.kind])
    result = run.measure(case, device)
    assert (result.ours() > 0, result.left_out) == (True, {})
    assert ("torch.nn.Linear" in result.us) == (case.kind in ("host linear", "host experts"))
    # The "torch" back end quantises by the reference too, and names its block.
    monkeypatch.setattr(
        reference, "quantize", lambda x, *rest, right=reference.quantize: right(x if rest else 2 * x, *rest)
    )
    monkeypatch.setattr(reference, "matmul", lambda a, b, right=reference.matmul: right(a, b, torch.tensor(9.0)))
    assert run.measure(case, device).left_out["finegemm"].startswith("wrong")


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_bench_never_times_an_m_twice_nor_before_its_kernel_has_run(backend, monkeypatch):
    rows, timed, host_seconds = [], [], timing.host_seconds

    def noting(a, b, d, multiply=deep_gemm.fp8_gemm_nt):
        rows.append(len(d))
        multiply(a, b, d)

    def timing_noted(calls, count, device):
        start, seconds = len(rows), host_seconds(calls, count, device)
        timed.extend(rows[start:])
        assert {-(-m // 64) * 64 for m in rows[start:]} <= set(rows[:start])
        return seconds

    monkeypatch.setattr(deep_gemm, "fp8_gemm_nt", noting), monkeypatch.setattr(timing, "host_seconds", timing_noted)
    monkeypatch.setitem(host.NEW_M_CALLS, "cpu", 10)
    with fg.settings(backend=backend):
        contenders = sum(len(run.measure(Case("", "host new M", (8, 128)), torch.device("cpu")).us) for _ in range(2))
    assert len(timed) == contenders * 10 * (1 + timing.REPLAYS)
    assert all(rows.count(m) == 1 for m in timed)


@pytest.mark.parametrize("case", SUITES["training"], ids=str)
def test_bench_checks_and_times_training(device, case, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(run, "MOST_COPIES", 2)
    result = run.measure(case._replace(shape=(2, 40, 256, 128)[-len(case.shape) :]), device)
    assert (result.speedup("BF16", "plain") > 0, result.left_out) == (True, {})


@pytest.mark.parametrize("kind", ["float operand", *MLP_KINDS])
def test_bench_checks_and_times_fused_ends(device, kind, monkeypatch):
    monkeypatch.setattr(workloads, "MOST_COPIES", 2), monkeypatch.setattr(run, "MOST_COPIES", 2)
    result = run.measure(Case("custom", kind, (5, 256, 128)), device)
    peer = results.TWO_PRODUCTS if kind in MLP_KINDS else results.READY_OPERAND
    assert (result.speedup(peer, "plain") > 0, result.left_out) == (True, {})


@pytest.fixture
def small_models(monkeypatch):
    """Without torch.compile, which would take seconds for each."""
    pytest.importorskip("transformers")
    small = {"num_hidden_layers": 1, "hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    small |= {"vocab_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
    small |= {"num_experts": 2, "num_experts_per_tok": 2}
    monkeypatch.setattr(model, "CONFIGS", {name: config | small for name, config in model.CONFIGS.items()})
    monkeypatch.setattr(model, "RUNS", 1), monkeypatch.setattr(model, "free_the_last_model", lambda: None)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(f"{GENERATION}.decoder._compiled", lambda region: region)
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.mark.filterwarnings("error:finegemm. generate")
@pytest.mark.parametrize("case", SUITES["model"], ids=str)
def test_bench_checks_and_times_generation(small_models, case):
    result = run.measure(case._replace(shape=[min(x, 3) for x in case.shape]), small_models)
    assert (result.ours() > 0, len(result.us), result.left_out) == (True, 2, {})


def test_bench_does_not_time_wrong_generation(small_models, monkeypatch):
    monkeypatch.setattr(f"{GENERATION}.attention.window_of", lambda layer: 1)
    assert "wrong" in run.measure(Case("", "decode qwen3-8b fp8", (1, 8, 3)), small_models).left_out["finegemm"]


@pytest.mark.parametrize("case", SUITES["training_step"] + SUITES["lora"], ids=str)
def test_bench_checks_and_times_a_training_step(small_models, case, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setattr(training_step, "STEPS", 1)
    result = run.measure(case := case._replace(shape=(1, 2, 8)), small_models)
    assert (result.speedup("BF16", "plain") > 0, result.left_out) == (True, {})
    assert result.flops == (4 if case.suite == "lora" else 6) * 16 * 128 * (2 * 256 + 6 * 128)
    assert set(result.peak_bytes) == (set(result.us) if small_models.type == "cuda" else set())
    monkeypatch.setattr(fg.nn.Linear, "forward", lambda self, x, right=fg.nn.Linear.forward: right(self, 3 * x))
    wrong = run.measure(case, small_models)
    assert (wrong.ours(), wrong.left_out["finegemm"][:5]) == (None, "wrong")


def test_the_skewed_suite_has_half_its_groups_empty():
    sizes = sorted(grouped.group_sizes(Case("", "skewed", (32, 256, 8, 8))), reverse=True)
    assert sizes.count(0) == 16
    assert (sum(sizes), sizes[0] / sizes[3]) == pytest.approx((32 * 256, 4), rel=0.01)


def test_the_unseen_suite_shares_no_weights_with_the_others():
    weights = {case.shape[1:] for case in SUITES["unseen"]}
    assert len(weights) == 30
    assert not weights & {case.shape[1:] for case in SUITES["dense"]}
    assert all(case.shape[0] % 2 and case.shape[0] < 10000 for case in SUITES["unseen"])


def test_the_fresh_suite_has_five_shapes_for_each_m_and_none_of_the_fitted_weights():
    shapes = {case.shape for case in SUITES["fresh"]}
    assert Counter(m for m, _, _ in shapes) == dict.fromkeys((8, 32, 128, 512, 2048, 8192), 5)
    assert not {shape[1:] for shape in shapes} & {case.shape[1:] for case in SUITES["dense"] + SUITES["four_bit"]}
