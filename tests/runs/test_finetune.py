"""Starting from trained weights, and leaving with a model that other libraries load."""

import json
import shutil

import open_clip
import pytest
import torch
from PIL import Image
from support import reference
from support.harness import dsclip, start
from support.reference import assert_same_update
from support.samples import BERT, RESNET, WEIGHTS, ds_config, needs_hub, rows, steps, weights, write_model, write_shard

from dsclip.config import DataConfig
from dsclip.data.find.resolver import open_dataset
from dsclip.storage.checkpoint import Checkpoint

pytestmark = pytest.mark.cuda


TEXT = ("positional", "text_projection", "transformer", "token_embedding", "ln_final")


def changed(job, out):
    first = weights(job.model)
    return {name for name, tensor in weights(out / "model").items() if not torch.equal(tensor, first[name])}


@pytest.mark.parametrize(
    ("side", "layout"), [("image", {"stage": 1, "bf16": {"enabled": True}}), ("text", {"stage": 3})]
)
def test_a_locked_tower_keeps_every_bit_and_has_no_state(job, side, layout):
    out = job.train(ds_config(optimizer=None, **layout), 2, steps=3, queue__size=8, **{f"model__lock_{side}": True})
    locked = {name for name in weights(job.model) if name.startswith("visual." if side == "image" else TEXT)}
    assert changed(job, out) == weights(job.model).keys() - locked
    assert not locked & set(Checkpoint(out / "checkpoints/step-000000003").manifest["trained"])


def test_the_other_tower_takes_the_plain_gradient(job):
    for side, prefix in (("image", "visual."), ("text", TEXT)):
        out = job.train(ds_config(stage=2), **{f"model__lock_{side}": True})
        assert_same_update(job, out, reference.train(job, locked=prefix)[0])


def test_last_layers_of_locked_towers_train_under_checkpointing(job):
    flags = {
        f"model__{flag}": value
        for side in ("image", "text")
        for flag, value in ((f"lock_{side}", True), (f"unlocked_{side}_layers", 2))
    }
    trained = changed(job, job.train(ds_config(stage=1, activation_checkpointing={}), **flags))
    assert {"visual.proj", "visual.transformer.resblocks.1.ln_1.bias", "transformer.resblocks.1.ln_1.bias"} <= trained
    assert not any("resblocks.0" in name or "embedding" in name for name in trained)


def test_a_locked_resnet_keeps_its_statistics(job):
    job.model = write_model(job.folder / "resnet", **RESNET)
    assert not any(name.startswith("visual.") for name in changed(job, job.train(model__lock_image=True)))


def test_towers_have_their_own_rates(job):
    first, (expected, _) = weights(job.model), reference.train(job)
    halved = {name: first[name].lerp(t, 0.5) if name.startswith("visual.") else t for name, t in expected.items()}
    assert_same_update(job, job.train(ds_config(stage=1), optim__image_lr=0.25), halved)


def test_a_pretrained_model_keeps_its_ways_and_gets_gentle_defaults(job):
    job.model = shutil.copytree(job.model, job.folder / "pretrained")
    path, preprocess = (
        job.model / "open_clip_config.json",
        {"mean": [0.1] * 3, "std": [0.9] * 3, "resize_mode": "squash"},
    )
    path.write_text(json.dumps(json.loads(path.read_text()) | {"preprocess_cfg": preprocess}))
    out = job.train(ds_config(optimizer=None), data__val=job.val)
    assert (steps(out)[0]["lr"], [row["step"] for row in rows(out) if "loss" not in row]) == (1e-5, [0, 1])
    assert steps(out)[0]["loss"] == pytest.approx(reference.train(job)[1][0], rel=1e-5)
    assert preprocess.items() <= json.loads((out / "model/open_clip_config.json").read_text())["preprocess_cfg"].items()


def test_the_best_model_is_kept_beside_the_last(job):
    out = job.train(ds_config(optimizer=None), data__train=job.val, steps=20, optim__lr=3e-3)
    job.model = shutil.copytree(out / "model", job.folder / "knows-the-validation-data")
    ruined = job.train(ds_config(lr=30), steps=2, data__val=job.val)
    torch.testing.assert_close(weights(ruined / "best"), weights(job.model), rtol=0, atol=0)
    assert changed(job, ruined)


def test_the_best_model_exports_without_its_checkpoint(job):
    out = job.train(ds_config(lr=30), steps=2, data__val=job.val, save__keep=0)
    for name, source in (("best", out / "best"), ("model", out)):
        dsclip(f"export {source}", {"out": job.folder / name})
        torch.testing.assert_close(weights(job.folder / name), weights(out / name), rtol=0, atol=0)
    start(f"evaluate {out}", {"data.val": job.val}).refused(f"{out / 'best'} or {out / 'model'}")


def test_weights_from_a_file_are_used_and_lost_ones_are_an_error(job):
    config = job.model / "open_clip_config.json"
    out = job.train(model__name=config, model__pretrained=job.model / WEIGHTS)
    assert_same_update(job, out, reference.train(job)[0])
    (out / "model" / WEIGHTS).unlink()
    start("train", job.flags(model__name=f"local-dir:{out}/model")).refused("no weights file")
    download = write_model(job.folder / "download", weights=False)
    (download / "README.md").write_text("A model card")
    start("train", job.flags(model__name=download)).refused("no weights file")


def test_pretrained_timm_and_hugging_face_towers(job):
    import timm

    needs_hub("timm/resnet18.a1_in1k", BERT)
    flags = {"model__image_tower": "timm/resnet18.a1_in1k", "model__text_tower": BERT, "model__image_size": 32}
    out = job.train(
        ds_config(8, 4, 1, optimizer=None), model__name=None, model__lock_image=True, memory="8GiB", **flags
    )
    clip = open_clip.create_model_from_pretrained(f"local-dir:{out}/model")[0]
    assert torch.equal(clip.visual.trunk.conv1.weight, timm.create_model("resnet18.a1_in1k", True).conv1.weight)
    assert dsclip(f"export {out} --json", {"out": job.folder / "exported"}).json["embedding_error"] < 1e-5
    start(f"export {out}", {"out": job.folder / "other", "format": "transformers"}).refused("image tower is not CLIP's")


def _record_embeddings():
    """What the engine itself gives for the first batch's inputs, once training is over."""
    from dsclip.run.loop import Run

    finish = Run.finish

    def recording(run):
        batch, encode = next(run.loader.batches([range(4)])), run.step.engine.encode
        with torch.no_grad():
            found = [
                encode(side, x.to(run.step.comm.device)).cpu()
                for side, x in (("image", batch.pixels.whole()), ("text", batch.tokens))
            ]
        if run.step.comm.rank == 0:
            torch.save((batch.pixels.whole(), batch.captions, found), run.folder.path / "embeddings.pt")
        finish(run)

    Run.finish = recording


@pytest.mark.parametrize("stage", [0, 3])
def test_both_exports_give_the_trainers_embeddings(job, stage):
    import transformers

    out = job.train(ds_config(stage=stage, lr=0.05), 2, _record_embeddings, steps=2)
    pixels, captions, expected = torch.load(out / "embeddings.pt")
    images = [Image.fromarray(image.numpy()) for image in pixels]
    for kind in ("open_clip", "transformers"):
        dsclip(f"export {out}", {"out": job.folder / kind, "format": kind})
    clip, transform, tokenizer = reference.load(job.folder / "open_clip")
    clip.load_state_dict(weights(job.folder / "open_clip"), strict=True)
    found = [reference.embed(clip, torch.stack(list(map(transform, images))), tokenizer(captions))]
    processor = transformers.AutoProcessor.from_pretrained(job.folder / "transformers")
    inputs = processor(text=captions, images=images, padding=True, return_tensors="pt")
    output = transformers.CLIPModel.from_pretrained(job.folder / "transformers")(**inputs)
    for embeddings in [*found, (output.image_embeds, output.text_embeds)]:
        print("largest difference", (torch.cat(embeddings) - torch.cat(expected)).abs().max().item())
        torch.testing.assert_close(list(embeddings), expected, atol=1e-5, rtol=0)


def test_exports_of_the_momentum_towers_and_of_a_blend(job):
    out = job.train(ds_config(stage=1), queue__size=8)
    first, last = weights(job.model), weights(out / "model")
    # After one step the running mean lies half way.
    for name, value, share in (("momentum", True, 0.5), ("blend", 0.25, 0.25)):
        dsclip(f"export {out}", {"out": job.folder / name, name: value})
        expected = first["visual.proj"].lerp(last["visual.proj"], share)
        torch.testing.assert_close(weights(job.folder / name)["visual.proj"], expected)
    start(f"export {out}", {"out": job.folder / "blend"}).refused("is not empty")


@pytest.mark.slow
def test_the_real_resnet_trains_under_the_recipe_and_keeps_its_scores_at_a_rate_of_nearly_0(job, real_data):
    needs_hub("timm/resnet18.a1_in1k", BERT)
    photographs = open_dataset(str(real_data / "flickr8k/train"), DataConfig(workers=0))
    pairs = [(sample.image, sample.captions[0]) for sample in map(photographs.read, range(1120))]
    job.use(pairs[:1000])
    common = {
        "config": "finetune",
        "data.train": job.shard,
        "data.val": write_shard(job.folder / "v.tar", pairs[1000:]),
    }
    common |= {"data.workers": 0, "save.keep": 0, "step.batch": 32, "eval.every": 30}

    def recalls(name, flags):
        dsclip("train", common | flags | {"out": job.folder / name})
        found = [row["text_to_image_R@10"] for row in rows(job.folder / name) if "loss" not in row]
        print(name, found)
        return found

    towers = {"model.image_tower": "timm/resnet18.a1_in1k", "model.text_tower": BERT, "model.image_size": 96}
    _, joined = recalls("joined", towers | {"steps": 30})
    (job.folder / "ds.json").write_text(json.dumps({"train_micro_batch_size_per_gpu": 8}))
    idle = {
        "model.name": job.folder / "joined/model",
        "ds_config": job.folder / "ds.json",
        "optim.lr": 1e-12,
        "steps": 6,
    }
    assert joined > 0.4 and recalls("kept", idle) == [joined, joined]
    assert recalls("updated", idle | {"model.update_batch_norm": True})[-1] < joined
