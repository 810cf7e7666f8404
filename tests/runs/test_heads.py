"""Heads on frozen towers: a step on stored features equals one through the towers, and decodes nothing."""

import numpy as np
import open_clip
import pytest
import torch
import transformers
from support import reference
from support.harness import ROOT, dsclip, on_ranks, words
from support.published import write_towers
from support.samples import VAL_PAIRS, ds_config, image, rows, steps, weights

from dsclip import ModelConfig, load
from dsclip.models.loading.load import load_model


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    return write_towers(tmp_path_factory.mktemp("towers"))


def heads(job, towers, config=None, **changes):
    locked = {"model__lock_image": True, "model__lock_text": True, "model__image_size": 21, "steps": 2}
    named = {
        "model__image_tower": towers[0],
        "model__text_tower": towers[1],
        "data__embeddings_dir": job.folder / "shelf",
    }
    flags = job.flags(config or ds_config(lr=0.05), **locked | named | changes)
    del flags["model.name"]
    return flags


@pytest.mark.parametrize("size", [28, 42, 17])
def test_dinov2_computes_what_it_does_in_transformers(towers, size):
    trunk = load_model(ModelConfig(image_tower=str(towers[0]), image_size=size)).clip.visual.trunk.eval()
    pixels = torch.randn(2, 3, size, size)
    theirs = transformers.AutoModel.from_pretrained(towers[0]).eval()(pixels).pooler_output
    torch.testing.assert_close(trunk(pixels), theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("world", "stage", "more"),
    [(1, 0, {"model__head": "mlp"}), (2, 3, {"queue__size": 8}), (2, 2, {"loss__kind": "sigmoid"})],
)
@pytest.mark.cuda
def test_a_step_on_stored_features_equals_one_through_the_towers(job, towers, world, stage, more):
    config = ds_config(lr=0.05, stage=stage)
    stored, live = (heads(job, towers, config, step__shortcuts=on, data__val=job.val, **more) for on in (True, False))
    job.train_many([stored, live], world)
    first = weights(live["out"] / "checkpoints/start")
    errors = reference.update_errors(first, weights(stored["out"] / "model"), weights(live["out"] / "model"))
    assert max(errors.values()) < 1e-3 and len(list(job.folder.glob("shelf/*"))) == 4
    moved = [name for name, tensor in weights(live["out"] / "model").items() if not torch.equal(tensor, first[name])]
    assert {name.split(".")[1] for name in moved if "logit" not in name} == {"head", "proj"}
    assert rows(stored["out"])[-1] == pytest.approx(rows(live["out"])[-1], abs=2e-3)


def _forbid_decoding_and_the_towers():
    from dsclip.data import transform
    from dsclip.embeddings.embedder import Embedder

    transform.Transform.decode = lambda _, data, rng=None: _only_for_the_report(data)
    Embedder.embed_batch = None


def _only_for_the_report(data):
    import inspect

    from dsclip.data.transform import _RandomChoices

    assert any(frame.function == "_thumbnail" for frame in inspect.stack())
    return reference.opened(data), _RandomChoices(None, False, [])


def test_a_second_run_decodes_nothing_and_its_model_is_whole(job, towers):
    options = {"config": ROOT / "recipes/heads.yaml", "step.batch": 32, "data.val": job.val}
    dsclip("train", heads(job, towers) | options)
    again = heads(job, towers, model__head="mlp", seed=1) | options
    dsclip("train", again, before=_forbid_decoding_and_the_towers)
    assert len(steps(again["out"])) == 2

    folder = again["out"] / "model"
    clip, transform = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
    theirs = clip.eval().encode_image(transform(image(0))[None], normalize=True)
    torch.testing.assert_close(load(folder, device="cpu").encode_images(image(0)), theirs, rtol=0, atol=1e-5)
    dsclip(f"embed {job.shard}", {"model.name": folder, "out": job.folder / "index"})
    assert np.load(job.folder / "index/images.npy")[0] == pytest.approx(theirs[0].tolist(), abs=1e-5)


def _scores_after_a_correction(runs):
    from dsclip import fit
    from dsclip.cli.parsing import parse
    from dsclip.data.read import changes

    changes.SPOT_CHECKS = 2  # so that they miss the corrections, as they do in a long list
    corrected = [(png, "two cats sleep" if n % 10 == 5 else text) for n, (png, text) in enumerate(VAL_PAIRS)]
    lists = (VAL_PAIRS, corrected, corrected)
    return [
        rows(fit(parse("train", flags)[0], val=val))[-1]["val_loss"] for flags, val in zip(runs, lists, strict=True)
    ]


def test_corrected_captions_are_scored_and_not_their_stored_features(job, towers):
    runs = [heads(job, towers), heads(job, towers), heads(job, towers, data__embeddings_dir=job.folder / "empty")]
    ((first, again, fresh),) = on_ranks(1, _scores_after_a_correction, list(map(words, runs)))
    assert again == fresh != first
