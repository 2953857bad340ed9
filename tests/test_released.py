"""What each release stored still opens, and what it offered is still there.

A folder of data/released is named by the commit that wrote it: `fg.save` and the state_dict of a tiny Qwen3-MoE, the
state_dict of two frozen layers, the model's logits, pickles of each kind of Quantized and of a layer, a benchmark's
results, and the interface.
"""

import functools
import inspect
import json

import pytest
import torch
import typer
from commands import invoke
from models import safetensors, transformers
from support import BF16, DATA, assert_layer_right, assert_right, operand, same_bits

import finegemm as fg
from finegemm import reference
from finegemm.bench import results
from finegemm.cli import app
from finegemm.compat import deep_gemm

RELEASES = sorted((DATA / "released").iterdir())
EXPERTS = "model.layers.0.mlp.experts."
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def assert_holds(module, state, but=()):
    own = {key: x for key, x in module.state_dict().items() if not key.startswith(but)}
    assert own.keys() == state.keys()
    assert all(same_bits(own[key].cpu(), x) for key, x in state.items())


def test_its_checkpoint_and_state_dict_give_its_logits(device, release):
    state, config = torch.load(release / "model.pt"), transformers.AutoConfig.from_pretrained(release / "checkpoint")
    del config.quantization_config
    converted = fg.convert(transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).to(device).eval())
    converted.load_state_dict(state)
    expected = safetensors.load_file(release / "results.safetensors")["model"].float()
    for model in converted, fg.load(release / "checkpoint", device=device):
        experts = model.model.layers[0].mlp.experts  # only alone do they still write single matrices
        assert_holds(experts, {key.removeprefix(EXPERTS): x for key, x in state.items() if key.startswith(EXPERTS)})
        assert_holds(model, {key: x for key, x in state.items() if not key.startswith(EXPERTS)}, but=EXPERTS)
        found = model(torch.arange(3, 13, device=device)[None]).logits.float().cpu()
        # Another order of summation tips some activations over to their neighbours in FP8.
        torch.testing.assert_close(found, expected, rtol=0, atol=0.1 * expected.abs().max())
        assert (found - expected).norm() < 0.05 * expected.norm()


def test_its_layers_load_whole_and_multiply_by_what_they_stored(device, release):
    frozen = {"device": device, "trainable": False}
    linear, experts = fg.nn.Linear(128, 40, **frozen), fg.nn.Experts(2, 128, 128, **frozen)
    states = [torch.load(release / name, device) for name in ("linear.pt", "experts.pt")]
    for layer, state in zip((linear, experts), states, strict=True):
        layer.load_state_dict(state)
        assert_holds(layer, {key: x.cpu() for key, x in state.items()})
    x, ids = operand((5, 128), BF16, device), torch.randint(2, (5, 2), device=device)
    weights = fg.Quantized(states[0]["weight"], states[0]["weight_scale_inv"])
    assert_right(linear(x), reference.quantize(x), weights.mT, states[0]["bias"])
    gate, up, down = (
        fg.Quantized(
            *(torch.stack([states[1][f"{i}.{name}_proj.weight{end}"] for i in (0, 1)]) for end in ("", "_scale_inv"))
        )
        for name in ("gate", "up", "down")
    )
    assert_layer_right(experts(x, ids, ids + 0.5), x, (gate, up), down, ids, ids + 0.5)


def test_its_pickles_open_and_multiply(device, release):
    saved = torch.load(release / "pickles.pt", device, weights_only=False)
    for value, block, power_of_two, expected in saved["values"]:
        assert (value.block, value.power_of_two) == (block, power_of_two)
        assert same_bits(value.dequantize(), expected)
    (rows, *_), (squares, *_) = saved["values"][:2]
    assert_right(fg.matmul(rows, squares), rows, squares)
    layer, x, expected = saved["layer"]
    torch.testing.assert_close(layer(x), expected, rtol=2**-8, atol=2**-8)


def test_its_benchmark_results_open_whole(release, tmp_path):
    results.load(release / "bench.json").save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads((release / "bench.json").read_text())
    assert "+0.0%" in invoke("bench", "--load", release / "bench.json", "--compare", release / "bench.json")


def _lacks(function, released):
    """The first released parameter that it no longer takes in that place, under that name and with that default."""
    own = [x for x in inspect.signature(function).parameters.values() if x.kind != x.VAR_KEYWORD]
    if released == ["arguments"]:  # the name only raised
        return None
    for place, entry in enumerate(released):
        name, has_default, default = entry.partition("=")
        found = next((x for x in own if x.name == name), None)
        is_in_place = found and (found.kind == found.KEYWORD_ONLY or own.index(found) == place)
        if not is_in_place or (has_default and repr(found.default) != default):
            return entry
    new = (x for x in own if x.name not in [entry.partition("=")[0] for entry in released])
    return next((x.name for x in new if x.default is x.empty and x.kind != x.VAR_POSITIONAL), None)


# Their default block follows the format, so the signature has None, and a call shows FP8's.
_BLOCK_IF_LEFT_OUT = {
    "fg.quantize": lambda: fg.quantize(torch.ones(1, 1)).block,
    "fg.Quantized": lambda: fg.Quantized(torch.ones(1, 1).to(torch.float8_e4m3fn), torch.ones(1, 1)).block,
}


def test_its_interface_is_still_there(release):
    commands = typer.main.get_command(app).commands
    for name, released in json.loads((release / "interface.json").read_text()).items():
        if name.startswith("finegemm "):
            flags = {flag for parameter in commands[name.split()[1]].params for flag in parameter.opts}
            assert set(released) <= flags, name
        else:
            root, *path = name.split(".")
            function = functools.reduce(getattr, path, {"fg": fg, "deep_gemm": deep_gemm}[root])
            if name in _BLOCK_IF_LEFT_OUT:
                released[released.index(f"block={_BLOCK_IF_LEFT_OUT[name]()}")] = "block=None"
            assert _lacks(function, released) is None, name


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda a, b=1, c=2: 0, None),
        (lambda a, c=2, b=1: 0, "b=1"),
        (lambda a, b=2: 0, "b=1"),
        (lambda x, b=1: 0, "a"),
        (lambda a, b=1, *, c: 0, "c"),
    ],
)
def test_a_break_of_the_interface_is_noticed(release, function, fault):
    assert _lacks(function, ["a", "b=1"]) == fault
