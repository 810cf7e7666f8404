"""LoRA's step equals PEFT's, and its frozen weights cost no state and are saved once."""

import copy
import json
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import published
from support.harness import dsclip, on_ranks, simulate_gpu, start, words
from support.many_runs import fit_all
from support.planning import planned
from support.reference import CONSTANT
from support.samples import RESNET, ds_config, weights, write_model
from support.towers import backward, gradients

from dsclip import LoraConfig, ModelConfig, UserError
from dsclip.cli.export import run as export
from dsclip.cli.options import ExportConfig
from dsclip.config import TrainConfig
from dsclip.data.load.batch import TensorPixels
from dsclip.models import lora
from dsclip.models.formats import peft_folder
from dsclip.models.loading.starting_model import starting_model
from dsclip.step.passes.chunks import PixelChunks, ReadyChunks
from dsclip.step.passes.gradcache import TowerPass, replay

LORA = {"lora__rank": 2, "lora__alpha": 6}


def _start_from_nonzero_adapters():
    """Or the down factors would get no gradient in a first step."""
    build = lora.Adapter.__init__

    def building(adapter, *given, **named):
        build(adapter, *given, **named)
        adapter.up.data.normal_(0, 0.05)

    lora.Adapter.__init__ = building
    return build


def _fit_all_from_nonzero_adapters(runs):
    _start_from_nonzero_adapters()
    fit_all(runs)


@pytest.fixture
def nonzero_adapters():
    build = _start_from_nonzero_adapters()
    yield
    lora.Adapter.__init__ = build


@pytest.mark.parametrize(("kind", "world", "stages"), [("clip", 2, range(4)), ("siglip", 1, [1, 3])])
@pytest.mark.cuda
def test_a_step_equals_pefts(job, nonzero_adapters, kind, world, stages):
    folder = published.write_model(job.folder / kind, kind)
    configs = [
        ds_config(8, 2, stage, lr=0.5, **{"activation_checkpointing": {}} if stage % 2 else {}) for stage in stages
    ]
    runs = [job.flags(config, model__name=folder, **LORA) for config in configs]
    on_ranks(world, _fit_all_from_nonzero_adapters, [words(flags) for flags in runs])

    model = starting_model(TrainConfig(model=ModelConfig(name=str(folder)), lora=LoraConfig(2, 6)))
    (first := job.folder / "first").mkdir()
    peft_folder.write_adapters(first, lora.adapters_in(model.state_dict()), model.lora_settings, {})
    stock = peft.PeftModel.from_pretrained(transformers.AutoModel.from_pretrained(folder), first, is_trainable=True)
    assert sum(p.requires_grad for p in stock.parameters()) == 2 * 6 * 4  # two factors, six layers, four blocks
    before = copy.deepcopy(stock).merge_and_unload().state_dict()
    published.sgd_step(stock, folder, job, 8, 0.5)
    expected = stock.merge_and_unload().state_dict()
    for flags in runs:
        published.assert_same_change(before, load_file(flags["out"] / "model/model.safetensors"), expected)

    for number, source in enumerate((runs[-1]["out"], runs[-1]["out"] / "model")):
        adapter = export(ExportConfig(str(source), str(job.folder / f"adapter{number}"), "peft"))["out"]
        loaded = peft.PeftModel.from_pretrained(transformers.AutoModel.from_pretrained(folder), adapter)
        published.assert_same_change(before, loaded.merge_and_unload().state_dict(), expected)
        assert not (adapter / "base").exists() and str(folder) in (adapter / "README.md").read_text()


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_the_replay_sees_the_same_dropout_also_through_checkpointing(tmp_path, nonzero_adapters, kind):
    model = starting_model(
        TrainConfig(model=ModelConfig(str(published.write_model(tmp_path, kind))), lora=LoraConfig(2, dropout=0.5))
    )
    towers, upstream = model.towers(), torch.randn(6, model.embed_dim)
    pixels, tokens = torch.randint(256, (6, 16, 16, 3), dtype=torch.uint8), model.tokenizer(["a red dog"] * 6)
    chunks = {"image": PixelChunks(TensorPixels(pixels), 2, pixels.device), "text": ReadyChunks(tokens, 2)}
    found = []
    for checkpointed, keep in ((0, 3), (1, 0)):
        towers.set_checkpointing(checkpointed, checkpointed)
        passes = [TowerPass(partial(towers, side), chunks[side]) for side in chunks]
        texts = [tower.embed(keep) for tower in passes][1]
        replay([(tower, upstream) for tower in passes], backward)
        found.append(gradients(model.clip))
    torch.testing.assert_close(*found)
    assert towers.has_dropout("text", tokens) and not torch.allclose(texts[0], texts[1])


@pytest.mark.cuda
def test_checkpoints_hold_only_what_trains_and_resume_bit_for_bit(job):
    config = ds_config(8, 4, 1, optimizer=None, scheduler=CONSTANT, bf16={"enabled": True})
    options = LORA | {"lora__dropout": 0.1, "model__lock_text": True, "queue__size": 8, "optim__lr": 1e-2}
    whole, halves = (job.flags(config, steps=2, **options) for _ in range(2))
    job.train_many([whole, halves | {"steps": 1}, halves])
    merged, first = weights(whole["out"] / "model"), weights(job.model)
    torch.testing.assert_close(weights(halves["out"] / "model"), merged, rtol=0, atol=0)
    changed = {name for name in first if not torch.equal(first[name], merged[name])} - {"logit_scale"}
    assert len(changed) == 8 and all(name.startswith("visual.transformer") for name in changed)

    checkpoint = halves["out"] / "checkpoints/step-000000002"
    assert sum(path.stat().st_size for path in checkpoint.iterdir()) < 0.05 * sum(t.nbytes for t in first.values())
    assert json.loads((checkpoint / "manifest.json").read_text())["content"]["frozen"]
    exported = export(ExportConfig(str(checkpoint), str(job.folder / "merged")))["out"]
    torch.testing.assert_close(weights(exported), merged)
    adapter = export(ExportConfig(str(checkpoint), str(job.folder / "adapter"), "peft", blend=0.5))["out"]
    assert (adapter / "base/model.safetensors").is_file()

    start("train", halves | {"lora.rank": 4, "steps": 3}).refused("--lora.rank: 2 -> 4")
    (halves["out"] / "checkpoints/start/open_clip_model.safetensors").write_bytes(b"lost")
    with pytest.raises(UserError, match="its frozen weights"):
        export(ExportConfig(str(checkpoint), str(job.folder / "other")))


def test_verify_covers_lora_on_the_gpu(job):
    flags = job.flags(ds_config(stage=1), pairs=4, optim__layer_decay=0.5, **LORA)
    assert dsclip("verify --json", flags, before=simulate_gpu).json["passed"]


def test_lora_is_refused_where_it_has_nothing_to_adapt(tmp_path):
    scratch, resnet = write_model(tmp_path / "scratch", weights=False), write_model(tmp_path / "resnet", **RESNET)
    for folder, message in ((scratch, "needs pretrained weights"), (resnet, "--model.lock_image")):
        with pytest.raises(UserError, match=message):
            starting_model(TrainConfig(model=ModelConfig(name=str(folder)), lora=LoraConfig(2)))


@pytest.mark.parametrize(("name", "gib"), [("ViT-L-14", 6), pytest.param("ViT-bigG-14", 12, marks=pytest.mark.slow)])
def test_large_models_fit_small_gpus_without_offload(tmp_path, name, gib):
    import open_clip

    model = ["--model.name", name, "--model.pretrained", open_clip.list_pretrained_tags_by_model(name)[0]]
    found = planned(tmp_path, *model, "--lora.rank", 16, "--batch", 32768, "--memory", f"{gib}GiB")
    parts = found["device_parts"]
    assert "offload_optimizer" not in found["ds_config"]["zero_optimization"]
    assert parts["optimizer state"] + parts["fp32 master weights"] < 0.2 * parts["weights"]


def test_the_adapters_on_evas_fused_attention_learn(job):
    trunk = {"img_size": 28, "embed_dim": 32, "depth": 2, "num_heads": 2}
    vision = {"timm_model_name": "eva_giant_patch14_clip_224", "timm_model_kwargs": trunk, "image_size": 28}
    job.model = write_model(job.folder / "eva", vision_cfg=vision | {"timm_pool": "token", "timm_proj": None})
    adapters = load_file(job.train(**LORA) / "model/dsclip_lora.safetensors")
    fused = [tensor for name, tensor in adapters.items() if name.endswith("qkv.lora.up")]
    assert len(fused) == 2 and all(part.any() for tensor in fused for part in tensor)
