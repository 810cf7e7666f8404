"""What is typed replaces the recipe's whole choice, and what is left open suits the data."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import ROOT

from dsclip.cli.parsing import parse
from dsclip.config import sizing
from dsclip.errors import UserError

SIGLIP = "hf-hub:google/siglip-base-patch16-224"


def typed(recipe, words):
    return parse("train", ["--config", str(ROOT / f"recipes/{recipe}.yaml"), *words.split()])[0]


@pytest.mark.parametrize(
    ("recipe", "words", "expected"),
    [
        ("finetune", f"--model.name {SIGLIP}", (SIGLIP, None, None, None)),
        ("finetune", "--model.name ViT-B-16 --model.pretrained openai", ("ViT-B-16", "openai", None, None)),
        ("finetune", "--model.pretrained openai", ("ViT-B-32", "openai", None, None)),
        ("finetune", "--model.name ViT-B-32", ("ViT-B-32", "laion2b_s34b_b79k", None, None)),
        ("lora", "--model.image_tower a --model.text_tower b", (None, None, "a", "b")),
        ("towers", f"--model.name {SIGLIP}", (SIGLIP, None, None, None)),
        ("towers", "--model.text_tower b", (None, None, "timm/resnet18.a1_in1k", "b")),
        ("main", "--model.name ViT-L-14", ("ViT-L-14", None, None, None)),
    ],
)
def test_a_typed_model_replaces_the_recipes(recipe, words, expected):
    model = typed(recipe, words).model
    assert (model.name, model.pretrained, model.image_tower, model.text_tower) == expected


@pytest.mark.parametrize(
    ("recipe", "words", "message"),
    [
        ("finetune", "--model.name ViT-B-16", "random weights.\n.*tags: .*laion2b_s34b_b88k"),
        ("lora", "--model.name ViT-B/32", "tags: .*openai"),
        ("towers", "--model.name dsclip-small", "with a weights file.$"),
        ("finetune", "--model.image_tower a", "one tower would have random weights"),
    ],
)
def test_a_fine_tune_never_becomes_training_from_random_weights(recipe, words, message):
    with pytest.raises(UserError, match=message):
        typed(recipe, words)


def test_a_typed_length_replaces_the_recipes():
    lengths = [(config.steps, config.epochs) for config in (typed("main", "--steps 7"), typed("demo", "--epochs 2"))]
    assert lengths == [(7, None), (None, 2)]
    with pytest.raises(UserError, match="not both"):
        typed("main", "--steps 7 --epochs 2")


@given(st.integers(8, 10**9), st.integers(1, 8))
def test_a_sized_run_has_enough_steps_and_no_batch_beyond_its_data(samples, ranks):
    batch = sizing.default_batch(samples, ranks)
    steps = sizing.default_steps(samples, batch)
    assert 2 <= batch <= samples and batch % ranks == 0
    assert steps >= 16 and (steps + 1) * batch > samples and steps / sizing.steps_between_evaluations(steps) + 1 >= 4


def test_heads_alone_take_a_large_batch_that_still_leaves_steps():
    assert typed("heads", "").model.trains_only_heads and not typed("towers", "").model.trains_only_heads
    assert [sizing.default_batch(samples, 1, only_heads=True) for samples in (281, 6000, 10**7)] == [64, 1024, 32768]
