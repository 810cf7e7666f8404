"""Small images first."""

import pytest
import torch
from support import reference
from support.harness import SLOW, start
from support.reference import assert_same_update
from support.samples import RESNET, ds_config, steps, write_model

from dsclip.config import ModelConfig, SmallImagesConfig, TrainConfig
from dsclip.engine.json.file import read_ds_config
from dsclip.engine.json.settings import resolve_settings
from dsclip.memory.cost import run_cost
from dsclip.memory.estimate import Estimator
from dsclip.step.passes.chunks import Chunking

TIMM = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 1, "num_heads": 2}
TOWERS = {
    "fast": {},
    "mean pooled": {"pool_type": "avg"},
    "siglip": {"timm_model_name": "vit_base_patch16_siglip_224", "timm_pool": "map", "timm_model_kwargs": TIMM},
}


@pytest.mark.parametrize("tower", ["fast", SLOW("mean pooled"), "siglip"])
@pytest.mark.cuda
def test_steps_at_both_sizes_equal_the_reference_and_leave_a_full_size_model(job, tower):
    job.model = write_model(job.folder / "vit", vision_cfg=TOWERS[tower])
    small = {"small_images__size": 8, "small_images__fraction": 0.5, "steps": 2, "data__workers": 1}
    runs = [job.flags(ds_config(32, 2, stage, lr=0.05, activation_checkpointing={}), **small) for stage in (1, 3)]
    job.train_many(runs, world=2)
    expected, _ = reference.train(job, steps=2, lr=0.05, small_size=8, small_steps=1)
    for flags in runs:
        assert [row["image_size"] for row in steps(flags["out"])] == [8, 16]
        assert_same_update(job, flags["out"], expected)
        assert reference.load(flags["out"] / "model")[0].visual.image_size == (16, 16)


def test_a_size_or_a_tower_that_cannot_work_is_refused(job):
    start("train", job.flags(small_images__size=10)).refused("one of [4, 8, 12]")
    start("train", job.flags(small_images__size=8, model__lock_image=True)).refused("locked image tower")
    job.model = write_model(job.folder / "resnet", **RESNET)
    start("train", job.flags(small_images__size=16)).refused("plain ViT")


def test_the_planner_covers_both_sizes():
    device, chunking = torch.device("cuda"), Chunking(256, 256 * 77)
    settings = resolve_settings(read_ds_config("24gb-bf16"), 1, device)
    full, small = (
        Estimator.of(TrainConfig(model=ModelConfig("ViT-S-16"), small_images=SmallImagesConfig(size, 0.75)), device)
        for size in (None, 112)
    )
    assert small.workload.images_per_chunk((112, 112), chunking) == 256 * 3  # of 50 tokens, where a full one has 197
    assert small.estimate(settings, chunking).tensor_bytes == full.estimate(settings, chunking).tensor_bytes
    at_full, at_small = (small.footprint("image", settings, size=(px, px)).flops_per_row for px in (224, 112))
    saved = run_cost(full, settings, chunking).flops_per_pair - run_cost(small, settings, chunking).flops_per_pair
    assert 0.2 < at_small / at_full < 0.26 and saved == pytest.approx(0.75 * 4 * (at_full - at_small), rel=0.01)
