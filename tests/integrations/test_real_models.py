"""Published models whose checkpoints need `from_pretrained`'s renamings and rules."""

import pytest
import torch
from loaded import assert_same_values, by_transformers, layers_of
from models import assert_similar, transformers
from support import FP16

import finegemm as fg

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:finegemm")]


def loaded(name, **options):
    try:
        return fg.load(name, device="cpu", **options)
    except FileNotFoundError as error:
        pytest.skip(f"needs the hub: {error}")


@torch.no_grad()
def test_bert_has_old_names_and_a_head_that_it_does_not_use(tmp_path):
    model = loaded("google-bert/bert-base-uncased", revision="main")
    fg.save(model, tmp_path)
    tokenizer, theirs = transformers.AutoTokenizer.from_pretrained(tmp_path), by_transformers(tmp_path)
    assert len(layers_of(model)) == 73
    assert_same_values(theirs, model, rtol=2**-22)
    words = model(**tokenizer("The capital of France is [MASK].", return_tensors="pt")).logits[0, -3]
    assert tokenizer.decode(words.argmax()) == "paris"
    assert not transformers.BertForPreTraining.from_pretrained(tmp_path, output_loading_info=True)[1]["missing_keys"]


@torch.no_grad()
def test_vit(tmp_path):
    model, image = loaded(name := "google/vit-base-patch16-224", format="int8"), torch.rand(1, 3, 224, 224)
    assert len(layers_of(model)) == 72
    assert_similar(model(image).logits, type(model).from_pretrained(name)(image).logits, 0.05)
    fg.save(model, tmp_path)
    assert (tmp_path / "preprocessor_config.json").exists()
    assert_same_values(by_transformers(tmp_path), model, rtol=2**-22)


@torch.no_grad()
def test_flan_t5_has_a_tied_head_that_differs_and_layers_that_stay_in_fp32(tmp_path):
    model = loaded(name := "google/flan-t5-small", dtype=FP16, format="int8")
    tokenizer, plain = transformers.AutoTokenizer.from_pretrained(name), type(model).from_pretrained(name)
    inputs = tokenizer("Translate to German: The house is small.", return_tensors="pt")
    answer = plain.generate(**inputs, max_new_tokens=8)
    assert model.decoder.block[0].layer[2].DenseReluDense.wo.weight.dtype == torch.float32
    assert isinstance(model.lm_head, fg.nn.Linear)
    assert_similar(*(x(**inputs, decoder_input_ids=answer).logits for x in (model, plain)), 0.03)
    fg.save(model, tmp_path)
    again = fg.load(tmp_path, device="cpu")
    assert_same_values(again, model)
    assert torch.equal(again.generate(**inputs, max_new_tokens=8), answer)
