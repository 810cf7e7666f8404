"""recipes/long-captions.yaml, from its flags to the exported model."""

import random

import numpy as np
import open_clip
import pytest
import torch
import transformers
from support import published
from support.harness import ROOT, SLOW, dsclip, start
from support.resuming import assert_identical
from support.samples import WORDS, ds_config, pairs, steps, weights

from dsclip import load
from dsclip.models.formats.onnx_encoder import Encoder

RECIPE, CONTEXT = ROOT / "recipes/long-captions.yaml", 32
# They differ only beyond the models' own 16 tokens.
QUERIES = [f"{'big ' * 25}{word}" for word in ("dog", "boat")]


def long_pairs(sentences=5):
    """Each caption has 5 tokens a sentence. With 5 sentences, the context that fits is `CONTEXT`."""
    rng, words = random.Random(0), [word for word in WORDS if len(word) > 2]
    return [(png, " ".join(f"{' '.join(rng.choices(words, k=4))}." for _ in range(sentences))) for png, _ in pairs(16)]


def recipe_flags(job, **changes):
    return job.flags(ds_config(8, 4, lr=0.05), **{"steps": 4, "save__every": 1} | changes) | {"config": RECIPE}


def test_a_run_resumes_exactly_and_its_store_changes_nothing(job):
    job.use(long_pairs())
    stored, plain = recipe_flags(job, save__keep=4), recipe_flags(job, step__shortcuts=False)
    whole_captions = recipe_flags(job, data__short_captions=1e-9, steps=1)
    job.train_many([stored, plain, whole_captions])
    out = stored["out"]
    assert "locked image tower's embeddings" in (out / "run.json").read_text()
    assert [row["truncated_captions"] for row in steps(out)] == [0] * 4
    torch.testing.assert_close(weights(out / "model"), weights(plain["out"] / "model"), atol=1e-5, rtol=0)
    assert steps(out)[0]["loss"] != pytest.approx(steps(whole_captions["out"])[0]["loss"], rel=1e-4)

    resumed = job.copy_up_to(out, 2)
    # Without short captions, the run would start from other positions.
    start("train", stored | {"out": resumed, "data.short_captions": 0}).refused("--data.short_captions: 0.5 -> 0")
    dsclip("train", stored | {"out": resumed})
    assert_identical(resumed, out)

    job.use(long_pairs(sentences=9))  # for which a new run would choose 48
    resumed = job.copy_up_to(out, 2)
    dsclip("train", stored | {"out": resumed, "data.train": job.shard, "data.accept_changes": True})
    assert len(weights(resumed / "model")["positional_embedding"]) == CONTEXT


def test_a_locked_text_tower_embeds_the_short_captions_and_not_the_stored_whole_ones(job):
    job.use(long_pairs())
    locks = {"model__lock_image": False, "model__lock_text": True}
    runs = [recipe_flags(job, **locks), recipe_flags(job, **locks, step__shortcuts=False)]
    job.train_many(runs)
    losses, plain_losses = ([row["loss"] for row in steps(flags["out"])] for flags in runs)
    assert losses == pytest.approx(plain_losses, rel=1e-4)


@pytest.mark.parametrize("kind", ["siglip", SLOW("clip")])
def test_the_result_reads_long_text_in_every_library(job, kind):
    job.use(long_pairs())
    flags = recipe_flags(job, model__name=published.write_model(job.folder / kind, kind), steps=1)
    dsclip("train", flags, world=2)
    folder = flags["out"] / "model"
    expected = load(folder).encode_texts(QUERIES)
    assert (expected[0] - expected[1]).abs().max() > 1e-3

    with torch.no_grad():
        tokens = open_clip.get_tokenizer(f"local-dir:{folder}")(QUERIES)
        from_open_clip = open_clip.create_model(f"local-dir:{folder}").eval().encode_text(tokens, normalize=True)
        inputs = published.inputs(folder, [(job.pairs[0][0], query) for query in QUERIES])
        from_transformers = transformers.AutoModel.from_pretrained(folder)(**inputs).text_embeds
    assert tokens.shape[1] == inputs["input_ids"].shape[1] == CONTEXT
    exported = dsclip(f"export {folder}", {"format": "onnx", "out": job.folder / "onnx"})
    assert "Cut the ends" not in exported.text
    fitting = "big " * (CONTEXT - 1 - (kind == "clip"))
    with pytest.warns(UserWarning, match=f"1 of 4 texts, .* {CONTEXT} tokens.*recipes/long-captions.yaml"):
        from_onnx = Encoder(job.folder / "onnx").encode_texts([*QUERIES, fitting, f"{fitting}dog"])[:2]
    np.testing.assert_allclose([from_open_clip, from_transformers, from_onnx], [expected] * 3, atol=1e-5)


def test_it_searches_an_older_index_at_its_own_context(job):
    job.use(long_pairs())
    job.train_many([flags := recipe_flags(job, steps=1)])
    folder, index = flags["out"] / "model", job.folder / "index"
    dsclip(f"embed {job.shard}", {"model.name": job.model, "model.context_length": 20, "out": index})
    searched = dsclip(f"search {index} {QUERIES[0]} --json", {"model": folder})
    expected = np.load(index / "images.npy") @ load(folder).encode_texts(QUERIES[0])[0].numpy()
    assert searched.json["results"][0]["score"] == pytest.approx(expected.max(), abs=1e-5)
    assert "cut" not in searched.text.lower()
    start(f"embed {job.shard}", {"model.name": folder, "out": index}).refused("`search --model` can use it")


def test_check_plan_and_verify_take_the_context_that_training_would(job):
    job.use(long_pairs())
    flags = {"config": RECIPE, "model.name": job.model, "data.workers": 0}
    checked = dsclip(f"check {job.shard} --json", flags | {"out": job.folder / "check", "worst": 0})
    assert checked.json["truncated_captions"] == 0 and f"cut at {CONTEXT}" in checked.text
    plan_flags = flags | {"out": job.folder / "plan.json"}
    assert f"--model.context_length {CONTEXT}" in dsclip("plan", plan_flags | {"data.train": job.shard}).text
    start("plan", plan_flags).refused("Give --data.train, or a number")
    verified = dsclip("verify --json", recipe_flags(job, out=None))
    assert verified.json["passed"] and "Cut the ends" not in verified.text


def test_captions_of_one_sentence_are_pointed_out(job):
    job.train(data__short_captions=0.5)
    assert "of the captions have only one" in job.last.text
