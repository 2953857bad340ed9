"""transformers' tensor and expert parallelism, on two ranks."""

import pytest
from models import small_model
from support import FP32, HELPERS, output_of, start_python

pytest.importorskip("accelerate")

CODE = """
    import os, pytest, torch, transformers, finegemm as fg
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
    from models import assert_similar, logits

    folder, rank = os.environ["FOLDER"], int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=2, rank=rank)
    transformers.logging.disable_progress_bar()
    Config = transformers.distributed.DistributedConfig
    FORMATS = [{"format": name} for name in ("fp8", "mxfp8", "mxfp4", "nvfp4", "int4", "int8")]

    def floats(kind, **keywords):
        return transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/{kind}", **keywords)

    def layers_of(model):
        return [x for x in model.modules() if isinstance(x, (fg.nn.Linear, fg.nn.Experts))]

    def size(model):
        return sum(x.nbytes for layer in layers_of(model) for x in layer.buffers())

    def check(model, whole):
        assert size(model) < 0.9 * size(whole)
        assert_similar(logits(model), logits(whole), 0.07 if layers_of(model)[0].format == "fp8" else 0.01)
        expected, state = whole.state_dict(), model.state_dict()
        assert state.keys() == expected.keys()
        for key, x in state.items():
            bits = x.view(torch.uint8) if x.itemsize == 1 else x
            assert torch.equal(getattr(bits, "full_tensor", bits.clone)().view(x.dtype), expected[key]), key

    tensors, experts = ({"distributed_config": Config(tp_size=2, enable_expert_parallel=x)} for x in (False, True))
    cases = [("qwen3", format, tensors) for format in (*FORMATS, {"block": (None, None)})]
    cases += [("qwen3_moe", FORMATS[0], tensors), ("qwen3_moe", FORMATS[3], experts)]
    cases += [("gpt_oss", {"format": "mxfp4", "skip": ["self_attn", "lm_head"]}, experts)]  # as it is published
    for i, (kind, format, sharded) in enumerate(cases):
        whole = fg.convert(floats(kind), **format)
        if i % 3:  # loading and converting take turns
            check(fg.load(f"{folder}/{kind}", **format, **sharded), whole)
        if i % 3 != 1 or kind != "qwen3":
            model = fg.convert(floats(kind, **sharded), **format)
            assert fg.nn.skipped(model) == fg.nn.skipped(whole)
            check(model, whole)
        if i % 3 == 0 or sharded is experts:
            model.save_pretrained(f"{folder}/{i}")
            dist.barrier()
            check(fg.load(f"{folder}/{i}", **sharded), whole)

    # A checkpoint that one process wrote is cut to fit.
    whole, sharded = fg.convert(floats("qwen3"), format="int4"), tensors
    model = fg.convert(floats("qwen3", **sharded), format="int4")
    dcp.save(get_model_state_dict(whole), checkpoint_id=f"{folder}/dcp")
    for layer in layers_of(model):
        layer.held("weight").scales.zero_()
    dcp.load(state := get_model_state_dict(model), checkpoint_id=f"{folder}/dcp")
    set_model_state_dict(model, state)
    check(model, whole)
    state = {key: x for key, x in whole.state_dict().items() if ".mlp." in key}
    for name in "up_proj", "down_proj":
        points = torch.randint(2**31, (32, 2), dtype=torch.int32, generator=torch.manual_seed(0))
        state[f"model.layers.0.mlp.{name}.weight_zero_point"] = points
    model.load_state_dict(state, strict=False), whole.load_state_dict(state, strict=False)
    check(model, whole)
    down = [x.model.layers[0].mlp.down_proj.weight for x in (model, whole)]
    assert torch.equal(down[0].clone().full_tensor(), down[1])

    with pytest.raises(ValueError, match="a sharded frozen weight cannot be changed"):
        down[0].data *= 2

    # Gradients flow through frozen shards, and reach the shards of masters.
    tokens = torch.arange(12)[None]
    for training in False, True:
        models = [fg.convert(floats("qwen3", **keywords), training) for keywords in (sharded, {})]
        for model in models:
            model(tokens, labels=tokens).loss.backward()
        for found, expected in zip(*(model.parameters() for model in models)):
            if expected.requires_grad:
                assert_similar(getattr(found.grad, "full_tensor", found.grad.clone)(), expected.grad, 0.15)

    model = fg.convert(floats("odd", **sharded))
    reason = fg.nn.skipped(model)["model.layers.0.mlp.down_proj"]
    assert reason == "its K of 384 has 2 shards, but fp8 in blocks of (128, 128) needs a multiple of 128 in each"
    assert_similar(logits(model), logits(floats("odd")))
    dist.destroy_process_group()
    print("same", flush=True)
    os._exit(0)  # gloo's threads can abort an ordinary exit
"""


@pytest.mark.slow
def test_two_ranks_give_what_one_would(tmp_path):
    for name, kind, changes in (
        ("qwen3", "qwen3", {"attention_bias": True}),
        ("odd", "qwen3", {"intermediate_size": 384}),
        ("qwen3_moe", "qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256}),
        ("gpt_oss", "gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 4}),
    ):
        model = small_model(kind, FP32, num_hidden_layers=1, **changes)
        for bias in (x for key, x in model.named_parameters() if key.endswith("_proj.bias")):
            bias.data.normal_(std=0.1)
        model.save_pretrained(tmp_path / name)
    shared = {"FOLDER": tmp_path, "CUDA_VISIBLE_DEVICES": "", "WORLD_SIZE": 2, "OMP_NUM_THREADS": 1}
    for process in [start_python(CODE, cwd=HELPERS, RANK=rank, LOCAL_RANK=rank, **shared) for rank in range(2)]:
        assert output_of(process).endswith("same")
