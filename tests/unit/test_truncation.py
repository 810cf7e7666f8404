"""Every tokenizer's cut texts are counted exactly, and the Python entry points warn of them."""

import warnings

import open_clip
import pytest
import torch
from support import own, published
from support.families import text_encoder, write_family
from support.samples import needs_hub

from dsclip import load
from dsclip.config import ModelConfig
from dsclip.data.truncation import token_counts, tokenize
from dsclip.models.custom.tokenizer import CustomTokenizer
from dsclip.models.loading.load import load_model

CONTEXT = 16


def transformers_tokenizer(folder, is_clip):
    published.word_tokenizer(is_clip).save_pretrained(folder)
    return open_clip.tokenizer.HFTokenizer(str(folder), CONTEXT)


def bert_tokenizer(**options):
    return open_clip.tokenizer.HFTokenizer(text_encoder("bert"), CONTEXT, **options)


def real_siglip_tokenizer(_):
    needs_hub("google/siglip-base-patch16-224")
    return open_clip.tokenizer.HFTokenizer("google/siglip-base-patch16-224", CONTEXT)


# Each kind of tokenizer, and the number of special tokens that it adds to a text.
TOKENIZERS = {
    "open_clip": (lambda _: open_clip.SimpleTokenizer(context_length=CONTEXT), 2),
    "random cut": (lambda _: open_clip.SimpleTokenizer(context_length=CONTEXT, reduction_mask="simple"), 2),
    "transformers' CLIP": (lambda folder: transformers_tokenizer(folder, is_clip=True), 2),
    "transformers' SigLIP": (lambda folder: transformers_tokenizer(folder, is_clip=False), 1),
    "real SigLIP": (real_siglip_tokenizer, 1),
    "BERT": (lambda _: bert_tokenizer(), 2),
    "CLIPA": (lambda _: bert_tokenizer(strip_sep_token=True, sep_token="</s>"), 2),
    "CLIPS": (lambda _: bert_tokenizer(tokenizer_mode="clips", cls_token="<unk>"), 3),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_text_counts_as_cut_exactly_when_it_loses_a_token(tmp_path, kind):
    make_tokenizer, special_tokens = TOKENIZERS[kind]
    tokenizer, word_counts = make_tokenizer(tmp_path), [*range(CONTEXT + 3), 500]
    texts = [" ".join(["dog"] * count) for count in word_counts]
    assert token_counts(tokenizer, texts) == [count + special_tokens for count in word_counts]
    is_cut = [count + special_tokens > CONTEXT for count in word_counts]
    assert [tokenize(tokenizer, [text])[1] for text in texts] == is_cut
    tokens, cut_count = tokenize(tokenizer, texts)
    assert cut_count == sum(is_cut) and torch.equal(torch.from_numpy(tokens), tokenizer(texts))


def test_a_tokenizer_of_bytes_is_counted_too(tmp_path):
    tokenizer = load_model(ModelConfig(str(write_family(tmp_path, "modern text"))), with_weights=False).tokenizer
    assert [tokenize(tokenizer, ["x" * length])[1] for length in (1, 14, 15, 99)] == [0, 0, 1, 1]


def test_a_users_own_tokenizer_counts_the_texts_that_fill_its_context():
    lengths = (1, own.LENGTH - 1, own.LENGTH, own.LENGTH + 1)
    assert [tokenize(CustomTokenizer(own.tokenize), ["dog " * length])[1] for length in lengths] == [0, 0, 1, 1]


def test_the_encoder_warns_once_for_a_call_and_at_the_callers_line(model):
    encoder = load(model)
    with pytest.warns(UserWarning, match=r"2 of 3 texts, .* 16 tokens\. recipes/long-captions\.yaml") as caught:
        encoder.encode_texts(iter(["dog " * 15, "dog " * 14, "cat " * 99]), batch_size=1)
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        encoder.encode_texts("dog " * 14)
