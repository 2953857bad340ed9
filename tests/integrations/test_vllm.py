"""The plugin inside the real vLLM, against transformers on the same values. All but the last tests need vLLM."""

import gc
import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
from functools import partial
from unittest import mock

import engine
import pytest
import torch
from commands import invoke
from loaded import by_transformers
from models import edit_json, small_model, with_uneven_vectors
from published import FORMS, FP8_SECTION, UE8M0, fp8, publish
from support import BF16, FP32, output_of, start_python

import finegemm as fg
from finegemm.integrations import vllm as plugin
from finegemm.ops import matmul
from finegemm.ops.dispatch import operation

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:finegemm")]
needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

SAVED = {name: {"format": name} for name in ("fp8", "mxfp8", "mxfp4", "nvfp4", "int4", "int8")}
SAVED |= {"fp8-row": {"block": (1, None)}, "fp8-tensor": {"block": (None, None)}}
SAVED |= {f"{name}-32": {"format": name, "block": (1, 32)} for name in ("int4", "int8")}
PUBLISHED = {name: FORMS[name][:2] for name in FORMS if re.match("fp8 (with|by)|modelopt [A-Z]|gptq$|awq", name)}
PUBLISHED["fp8 in 32x32"] = UE8M0 | {"weight_block_size": [32, 32]}, partial(fp8, block=(32, 32))
PUBLISHED["fp8 in 64x64"] = FP8_SECTION | {"weight_block_size": [64, 64]}, partial(fp8, block=(64, 64))
# vLLM itself cannot load experts in these.
DENSE = "mxfp8", "int8", "fp8-tensor", "modelopt FP8 by channel"
SHARDINGS = [("fp8", False), ("fp8", True), ("awq", False), ("gpt_oss", False), ("gpt_oss", True)]
SERVED = r"finegemm serves \d linear layers \(.*\)"
BOTH = SERVED + r" and 1 expert layers \(.*\)"


@torch.no_grad()
def drawn(kind, **changes):
    """Its weights are large enough for each layer to matter. They share one amax, as those of siblings must."""
    model = with_uneven_vectors(small_model(kind, **{"num_hidden_layers": 1, "initializer_range": 1 / 16} | changes))
    for x in model.parameters():
        x.clamp_(*(-0.125, 0.125) if x.ndim > 1 else (-9, 9))
    return model


def written(form, model, tmp_path, skip=()):
    """A checkpoint, and a model in FP32 with its values."""
    if form in SAVED:
        fg.save(fg.convert(model, skip=["lm_head", *skip], **SAVED[form]), tmp_path / "model")
        return tmp_path / "model", fg.load(tmp_path / "model", device="cpu", dtype=FP32)
    section, packer = PUBLISHED[form]
    publish(model, tmp_path / "model", section | {"ignore": ["lm_head", "*.gate"]}, packer)
    return tmp_path / "model", by_transformers(tmp_path / "floats", dtype=FP32)


def assert_within_share(scores, expected, form):
    """FP8 activations have errors of their own."""
    share = 0.12 if re.search("(?<!mx)fp8(?! in 32)", form.lower()) else 0.025
    errors, spread = torch.tensor(scores) - expected, expected.std(1, keepdim=True)
    assert (errors.abs() <= 5 * share * spread).all()
    assert errors.square().mean().sqrt() <= share * spread.mean()


@torch.no_grad()
def assert_close(found, model, form):
    for tokens, scores in found:
        assert_within_share(scores, model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(1), form)


@needs_vllm
@pytest.mark.parametrize("form", [x for x in (*SAVED, *PUBLISHED) if "64" not in x])
def test_each_form(form, tmp_path):
    folder, model = written(form, drawn("qwen3" if form in DENSE else "mixtral"), tmp_path)
    found, (line,) = engine.run(engine.scores, folder)
    assert re.fullmatch(SERVED if form in DENSE else BOTH, line)
    assert_close(found, model, form)


@needs_vllm
@pytest.mark.parametrize("form", ["fp8", "int4"])
def test_a_router_that_vllm_could_take_for_quantised(form, tmp_path):
    folder, model = written(form, drawn("qwen3_moe"), tmp_path)
    found, (line,) = engine.run(engine.scores, folder)
    assert line.startswith("finegemm serves 2 linear layers")
    assert_close(found, model, form)


@needs_vllm
def test_a_layer_without_scales_is_named(tmp_path):
    folder, _ = written("fp8", drawn("qwen3_moe"), tmp_path)
    edit_json(folder / "config.json", quantization_config=FP8_SECTION)
    assert "no FP8 scales for model.layers.0.mlp.gate" in engine.lines_of_a_start(folder)[0]


def gpt_oss(tmp_path):
    """As published, only its experts are quantised. Two ranks cannot split their rows evenly into whole groups."""
    model = drawn("gpt_oss", intermediate_size=96, num_local_experts=4, num_experts_per_tok=4, swiglu_limit=7.0)
    model.model.layers[0].mlp.experts.gate_up_proj.detach().mul_(6)  # so that the limit matters
    model.model.layers[0].mlp.experts.down_proj.detach().div_(16)
    return written("mxfp4", model, tmp_path, ["*self_attn*"])


@needs_vllm
def test_gpt_oss(tmp_path):
    folder, model = gpt_oss(tmp_path)
    found, (line,) = engine.run(engine.scores, folder)
    assert line == "finegemm serves 1 expert layers (mxfp4 in blocks of (1, 32))"
    assert_close(found, model, "mxfp4")


@needs_vllm
@pytest.mark.skipif(not engine.HAS_GPU, reason="vLLM's own kernels need a GPU")
@pytest.mark.parametrize(
    ("form", "kind"), [("fp8", "qwen3"), ("fp8", "mixtral"), ("fp8-row", "qwen3"), ("int4", "qwen3"), ("mxfp4", None)]
)
def test_vllms_own_kernels_agree(form, kind, tmp_path):
    folder, _ = written(form, drawn(kind), tmp_path) if kind else gpt_oss(tmp_path)
    ours, theirs = (engine.run(partial(engine.scores, new=1), folder, {plugin.SWITCH: x}) for x in "10")
    assert (len(ours.lines), len(theirs.lines)) == (1, 0)
    for (_, found), (_, expected) in zip(ours.result, theirs.result, strict=True):
        assert_within_share(found, torch.tensor(expected), form)


def _served(model):
    return [name.rpartition(".")[2] for name, layer in model.named_modules() if "_finegemm" in vars(layer)]


def scores_and_layers(llm):
    return engine.scores(llm), llm.apply_model(_served)


@needs_vllm
def test_one_rank_in_a_worker_process(tmp_path):
    folder, model = written("fp8", drawn("mixtral"), tmp_path)
    (found, layers), _ = engine.run(scores_and_layers, folder, distributed_executor_backend="mp")
    assert layers == [["qkv_proj", "o_proj", "routed_experts"]]
    assert_close(found, model, "fp8")


@needs_vllm
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
@pytest.mark.parametrize(("form", "splits_experts"), SHARDINGS)
def test_two_ranks_in_worker_processes(form, splits_experts, tmp_path):
    folder, model = gpt_oss(tmp_path) if form == "gpt_oss" else written(form, drawn("mixtral"), tmp_path)
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": splits_experts}
    (found, layers), _ = engine.run(scores_and_layers, folder, **options)
    assert layers == [["qkv_proj", "o_proj"] * (form != "gpt_oss") + ["routed_experts"]] * 2
    assert_close(found, model, form)


def _model_of_rank(config, rank, splits_experts):
    """As one of two would load it."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import get_ep_group, get_tp_group
    from vllm.model_executor.model_loader import get_model

    parallel, ranks = {"tensor_parallel_size": 2, "enable_expert_parallel": splits_experts}, {"world_size": 2}
    with (
        mock.patch.multiple(config.parallel_config, **parallel),
        mock.patch.multiple(config.compilation_config, static_forward_context={}),
        mock.patch.multiple(get_tp_group(), rank_in_group=rank, **ranks),
        mock.patch.multiple(get_ep_group(), rank_in_group=rank, **ranks),
        set_current_vllm_config(config),
    ):
        return get_model(vllm_config=config)


@torch.no_grad()
def _results_of_layers(model, rank=None):
    """On one input, of which a rank's o_proj gets its half."""
    torch.manual_seed(0)
    layers = {name.rpartition(".")[2]: x for name, x in model.named_modules() if "_finegemm" in vars(x)}
    experts, device = layers.pop("routed_experts"), next(model.parameters()).device
    x, count = torch.randn(9, 256).to(device, BF16), experts.moe_config.num_experts
    weights, ids = torch.rand(9, count).to(device).topk(experts.moe_config.experts_per_token)
    inputs = {"qkv_proj": x, "o_proj": x if rank is None else x.chunk(2, 1)[rank].contiguous()}
    found = {name: layer.quant_method.apply(layer, inputs[name]) for name, layer in layers.items()}
    found["experts"] = experts.quant_method.apply(experts, x, weights, ids.int(), None, None)
    return {name: y.float().cpu() for name, y in found.items()}


def whole_and_by_rank(splits_experts, llm):
    ranks = (_model_of_rank(llm.llm_engine.vllm_config, rank, splits_experts) for rank in range(2))
    return *llm.apply_model(_results_of_layers), *(_results_of_layers(x, rank) for rank, x in enumerate(ranks))


@needs_vllm
@pytest.mark.parametrize(("form", "splits_experts"), SHARDINGS)
def test_two_ranks_one_after_the_other_make_the_whole(form, splits_experts, tmp_path):
    folder, _ = gpt_oss(tmp_path) if form == "gpt_oss" else written(form, drawn("mixtral"), tmp_path)
    whole, *ranks = engine.run(partial(whole_and_by_rank, splits_experts), folder).result
    assert whole.keys() == {"experts", *("qkv_proj", "o_proj") * (form != "gpt_oss")}
    for name, expected in whole.items():
        first, second = (x[name] for x in ranks)
        assert first.any() & second.any()
        found = torch.stack([x.view(9, 3, -1) for x in (first, second)], 2) if name == "qkv_proj" else first + second
        torch.testing.assert_close(found.view_as(expected), expected, rtol=0.01, atol=0.02 * expected.std())


@needs_vllm
def test_shared_experts_and_biases(tmp_path):
    sizes = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "first_k_dense_replace": 0}
    model = drawn("glm4_moe", attention_bias=True, routed_scaling_factor=2.5, **sizes)
    folder, model = written("int4", model, tmp_path)
    found, (line,) = engine.run(engine.scores, folder)
    assert re.fullmatch(BOTH, line)
    assert_close(found, model, "int4")


@needs_vllm
def test_a_model_that_vllm_takes_from_transformers(tmp_path):
    folder, model = written("int4", drawn("qwen3_moe"), tmp_path)
    found, (line,) = engine.run(engine.scores, folder, model_impl="transformers")
    assert re.fullmatch(BOTH, line)
    assert_close(found, model, "int4")


def scores_cache_key_and_ends(llm):
    """The last are the columns of each product that has a norm or a residual, and whether it has either."""
    scores, products = engine.scores(llm), (x for kind, x, *_ in operation._plans if kind is matmul.operation)
    ends = {(b.shape[1], bool(norm), bool(residual)) for _, b, _, _, norm, residual, *_ in products if norm or residual}
    return scores, llm.llm_engine.vllm_config.compile_factors()["additional"], ends


@needs_vllm
@pytest.mark.parametrize("form", ["fp8", "fp8-row", "nvfp4", "awq"])
def test_under_torch_compile_the_ends_are_fused_and_the_cache_knows_of_us(form, tmp_path):
    folder, model = written(form, drawn("qwen3", num_hidden_layers=2), tmp_path)
    caches = {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    (found, key, ends), (line,) = engine.run(scores_cache_key_and_ends, folder, caches, **engine.COMPILED)
    assert ends == {(768, True, False), (256, False, True)}  # those of the MLP are `mlp`'s
    assert key == {"finegemm": f"{fg.__version__}: {line}"}
    assert_close(found, model, form)


def kernels_while_serving(llm):
    with fg.monitor() as report:
        engine.scores(llm, [range(50), range(3), range(9)])
    return [(row.operation, row.compile_seconds) for row in report.rows]


@needs_vllm
@pytest.mark.parametrize(("form", "kind"), [("fp8", "mixtral"), ("int4", "mixtral"), ("fp8", "qwen3")])
def test_nothing_compiles_while_it_serves(form, kind, tmp_path):
    folder, _ = written(form, drawn(kind), tmp_path)
    caches = {name: str(tmp_path / name) for name in ("FINEGEMM_CACHE_DIR", "VLLM_CACHE_ROOT")}
    rows, _ = engine.run(kernels_while_serving, folder, caches, **engine.COMPILED if kind == "qwen3" else {})
    assert "matmul" in dict(rows)
    assert not any(seconds for _, seconds in rows)


def _bytes_of_codes(model):
    gc.unfreeze(), gc.collect()
    tensors = (x for x in gc.get_objects() if issubclass(type(x), torch.Tensor) and not x.is_meta and x.ndim > 1)
    found = (x.untyped_storage() for x in tensors if x.dtype in (torch.uint8, torch.int32) and x.numel() > 4096)
    return sum({x.data_ptr(): x.nbytes() for x in found}.values())


def bytes_of_codes(llm):
    return llm.apply_model(_bytes_of_codes)[0]


@needs_vllm
@pytest.mark.parametrize("form", ["mxfp4", "gptq"])
def test_the_weights_are_held_once(form, tmp_path):
    folder, _ = written(form, drawn("mixtral"), tmp_path)
    size = (4 + 3 * 3) * 256 * 256 // 2
    assert size <= engine.run(bytes_of_codes, folder).result < 1.2 * size


def scores_after_reloading(folder, llm):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    llm.reset_prefix_cache()
    return engine.scores(llm)


@needs_vllm
@pytest.mark.parametrize("form", ["fp8", "nvfp4", "awq"])
def test_weights_that_are_reloaded_count(form, tmp_path):
    (first, _), (second, model) = (written(form, drawn("mixtral"), tmp_path / name) for name in "ab")
    assert_close(engine.run(partial(scores_after_reloading, second), first).result, model, form)


def _settings(model):
    methods = (layer.quant_method for layer in model.modules() if "_finegemm" in vars(layer))
    ours = (vars(getattr(x, "fp8_linear", x)) for x in methods)
    return [(x["options"].get("batch_invariant", False), x["format"].power_of_two) for x in ours]


def settings_of_layers(llm):
    return llm.apply_model(_settings)[0]


@needs_vllm
@pytest.mark.parametrize(("form", "is_invariant"), [("fp8", True), ("fp8 with ue8m0", False)])
def test_batch_invariance_and_powers_of_two_only_when_asked(form, is_invariant, tmp_path):
    folder, _ = written(form, drawn("mixtral"), tmp_path)
    found, _ = engine.run(settings_of_layers, folder, {"VLLM_BATCH_INVARIANT": str(int(is_invariant))})
    assert found == [(is_invariant, "ue8m0" in form)] * 3


def answer(llm):
    import vllm

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    return llm.chat(messages, vllm.SamplingParams(temperature=0, max_tokens=10), use_tqdm=False)[0].outputs[0].text


@needs_vllm
def test_a_real_model_from_quantize_answers(tmp_path):
    invoke("quantize", "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, "--format", "int8", "--device", "cpu")
    found, (line,) = engine.run(answer, tmp_path, skip_tokenizer_init=False)
    assert line.startswith("finegemm serves 120 linear layers")
    assert "Paris" in found


@needs_vllm
@pytest.mark.parametrize(
    ("form", "changes", "options", "reason"),
    [
        ("fp8 in 64x64", {}, {}, "FP8 has blocks of (64, 64)"),
        ("fp8", {}, {"moe_backend": "triton"}, "--moe-backend is triton"),
        ("fp8", {}, {"enable_lora": True}, "LoRA is on"),
        ("fp8-row", {"intermediate_size": 200}, {}, "rows of 200 values in fp8 are no multiple of 16 bytes"),
    ],
)
def test_a_layer_stays_vllms_with_the_reason(form, changes, options, reason, tmp_path):
    folder, _ = written(form, drawn("mixtral", **changes), tmp_path)
    lines = engine.lines_of_a_start(folder, has_kernel=form != "fp8 in 64x64", **options)
    assert any(reason in line and "vLLM keeps" in line for line in lines)


@needs_vllm
def test_blocks_of_interleaved_rows_stay_vllms(tmp_path):
    drawn("gpt_oss").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=FP8_SECTION)
    assert any("rows of both the gate and the up weights" in line for line in engine.lines_of_a_start(tmp_path))


def _lines_with_another_signature():
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

    FusedMoEMethodBase.apply, lines = lambda self, layer, x, router_logits: None, engine.lines_of_the_plugin()
    os.environ[plugin.SWITCH] = "1"
    plugin.register()
    return lines, str(linear._POSSIBLE_KERNELS)


@needs_vllm
def test_a_vllm_with_other_parameters_keeps_every_layer():
    (line,), kernels = engine.in_a_process(_lines_with_another_signature)
    assert re.search("whose interfaces differ: .* takes self, layer, x, router_logits; expected", line)
    assert "Finegemm" not in kernels


def test_the_entry_point_does_nothing_unless_asked_and_says_when_it_cannot(tmp_path):
    (tmp_path / "vllm.py").write_text("print('imported')")
    code = """
        import importlib.metadata, logging, sys
        logging.basicConfig(stream=sys.stdout)
        importlib.metadata.entry_points(group="vllm.general_plugins")["finegemm"].load()()
    """
    off, on = (start_python(code, cwd=tmp_path, **{plugin.SWITCH: x}) for x in ("", "1"))
    assert output_of(off) == ""
    assert re.match("imported\n.*finegemm leaves every layer to this vLLM, whose interfaces differ", output_of(on))


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({plugin.SWITCH: "0"}, "0")])
def test_run_asks_for_the_plugin_unless_the_user_has_refused_it(given, expected):
    command = [sys.executable, "-m", "finegemm", "run", "--", "printenv", plugin.SWITCH]
    assert subprocess.check_output(command, env=os.environ | given, text=True).strip() == expected
