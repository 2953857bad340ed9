"""A tokenizer for the small models, in which the word `w7` is token 7."""

import pytest

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

WORDS = [f"w{i}" for i in range(256)]


def tokenizer(words=WORDS, starts_texts=False):
    """It names w0 as the start of a text, whether or not it puts it there."""
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if starts_texts:
        inner.post_processor = tokenizers.processors.TemplateProcessing(single="w0 $A", special_tokens=[("w0", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="w0", bos_token="w0")


def with_tokenizer(model, folder, **options):
    model.generation_config.eos_token_id = None
    model.save_pretrained(folder)
    tokenizer(**options).save_pretrained(folder)
    return folder
