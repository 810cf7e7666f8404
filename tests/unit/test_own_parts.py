"""What a run refuses of a user's own parts, and how it augments with one."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from support import own
from support.samples import encoded, image, pairs, write_shard
from torch import nn
from torchvision.transforms import RandAugment, RandomHorizontalFlip

from dsclip import DataConfig, ModelConfig, TrainConfig, UserError, clip_loss
from dsclip.config.values import with_flags
from dsclip.data.find.resolver import open_dataset
from dsclip.data.load.readers import FirstRead, TrainingReader
from dsclip.data.read.python_data import PythonData
from dsclip.data.transform import Transform
from dsclip.dist.comm import Comm
from dsclip.engine.json.settings import resolve_settings
from dsclip.memory.estimate import Estimator
from dsclip.models.custom.checks import forbid_branches
from dsclip.models.loading.starting_model import starting_model
from dsclip.run.custom_parts import CustomParts, with_custom_towers
from dsclip.step.passes.chunks import Chunking
from dsclip.step.workload import Workload


def checked(towers=own.towers, flags=None, **parts):
    parts = CustomParts(**parts)
    config = parts.applied_to(with_custom_towers(with_flags(TrainConfig(), flags or {}), towers))
    model = starting_model(config)
    parts.check(config, model, resolve_settings({"train_batch_size": 8}, 1, torch.device("cpu")), Comm())
    return model


def then(change, buffer=False):
    """Towers whose image features go through `change(tower, features)`."""

    class Changed(own.ImageTower):
        def __init__(self, head):
            super().__init__(head)
            self.register_buffer("seen", torch.zeros(()) if buffer else None)

        def forward(self, pixels):
            return change(self, super().forward(pixels))

    return partial(own.towers, Changed)


def attending_across_the_chunk(head):
    tower = own.TextTower(head)
    tower.block.self_attn.batch_first = False
    return tower


BUILT_ONCE = own.towers()
WEIGHT = nn.Parameter(torch.ones(()))
GENERATOR = np.random.default_rng(0)
REFUSALS = {
    "a function that returns a DualEncoder": {"towers": BUILT_ONCE},
    "must return a DualEncoder, not tuple": {"towers": lambda: (1, 2)},
    "new modules at each call": {"towers": lambda: BUILT_ONCE},
    r"returned shape \[4, 1, 16\]": {"towers": then(lambda _, x: x[:, None])},
    "returned a dict": {"towers": then(lambda _, x: {"pooled": x})},
    "have 8 values, and the text tower's 16": {"towers": then(lambda _, x: x[:, :8])},
    "image tower, an input's embedding depends on the other rows": {"towers": then(lambda _, x: x - x.mean(0) / 10)},
    "image tower, an input's embedding depends": {"towers": then(lambda m, x: x + m.training * x.mean(0))},
    "text tower, an input's embedding depends": {"towers": partial(own.towers, text=attending_across_the_chunk)},
    "Draw its random numbers from torch": {"towers": then(lambda m, x: x * (1 + m.training * random.random()))},
    "when a chunk is run again": {"towers": then(lambda m, x: x + m.training * GENERATOR.random())},
    "changes its buffer seen": {"towers": then(lambda m, x: x + 0 * m.seen.add_(1), buffer=True)},
    "pad and cut every caption to one length": {
        "towers": partial(own.towers, tokenizer=lambda texts: torch.ones(len(texts), len(texts[0]), dtype=torch.long))
    },
    "a tensor of integers, captions x tokens, and not dict": {"towers": partial(own.towers, tokenizer=dict.fromkeys)},
    "the mean that the image tower was trained with": {"towers": partial(own.towers, pretrained=True)},
    "--lora.rank cannot go with towers=": {"flags": {"lora.rank": 2}},
    "--optim.layer_decay cannot go with towers=": {"flags": {"optim.layer_decay": 0.9}},
    "takes the place of --model.name ViT-B-32": {"flags": {"model.name": "ViT-B-32"}},
    "loss= cannot go with --step.cache false": {"loss": clip_loss, "flags": {"step.cache": False}},
    "loss= cannot go with --data.negatives": {"loss": clip_loss, "flags": {"data.negatives": "wrong"}},
    r"returned shape \[8\]. Take the mean": {"loss": lambda images, texts, _: (images * texts).sum(1)},
    "has no gradient": {"loss": lambda images, *_: images.detach().sum()},
    "parameters of its own": {"loss": lambda *given: WEIGHT * clip_loss(*given)},
    "not finite": {"loss": lambda images, *_: images.log().sum()},
    "a Pillow image, not ndarray": {"augment": np.asarray},
    "under the same seed": {"augment": lambda picture: picture.rotate(90 * GENERATOR.random())},
    "does nothing with --data.augment false": {"augment": RandAugment(), "flags": {"data.augment": False}},
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_part_that_cannot_work_is_refused_by_name(cause):
    with pytest.raises(UserError, match=cause):
        checked(**REFUSALS[cause])


def _with_batch_norm(head):
    return nn.Sequential(own.ImageTower(head), nn.BatchNorm1d(own.WIDTH, affine=False))


@pytest.mark.parametrize("pretrained", [False, True])
def test_batch_norm_passes_unmoved_and_a_pretrained_one_keeps_its_statistics(pretrained):
    model = checked(partial(own.towers, _with_batch_norm, pretrained=pretrained, mean=[0.4] * 3, std=[0.2] * 3))
    assert not model.state_dict()["visual.1.running_mean"].any()
    assert (model.origin, len(model.updating_batch_norms())) == (("pretrained", 0) if pretrained else ("scratch", 1))


def test_a_layer_that_is_dropped_at_random_is_refused_above_zero_0():
    model = checked(then(lambda tower, x: tower.head(x) if tower.training and torch.rand(()) < 0.5 else x))
    with pytest.raises(UserError, match="does not always run the same layers, such as head"):
        forbid_branches(model, stage=2)


def test_the_planner_counts_a_loss_at_the_real_batch():
    def peak_gib(loss):
        config, gpu = TrainConfig(model=ModelConfig("dsclip-small")), torch.device("cuda")
        model = starting_model(config, with_weights=False)
        estimator = Estimator(config, model, Workload.of(config, model, custom_loss=loss), gpu)
        return (
            estimator.estimate(resolve_settings({"train_batch_size": 32768}, 1, gpu), Chunking(8, 77)).tensor_bytes
            / 2**30
        )

    assert peak_gib(own.matryoshka) < 1 and peak_gib(own.dense_clip_loss) > 12


def test_an_augmentation_sees_the_full_image_and_changes_only_with_the_position(tmp_path):
    sizes = []

    def augment(picture):
        sizes.append(picture.size)
        return RandAugment()(picture).resize((random.randint(50, 90), np.random.randint(50, 90))).convert("L")

    jpeg = encoded(image(0, (640, 480)), "JPEG")
    dataset = open_dataset(str(write_shard(tmp_path / "one.tar", [(jpeg, "a dog")])), DataConfig(workers=0))
    reader = TrainingReader(dataset, Transform(16, 16, crop_scale=1, augment=augment), own.tokenize, 0, augment=True)
    epochs, again, alone = (np.zeros((8, 16, 16, 3), np.uint8) for _ in range(3))
    piece = reader(range(8), epochs)
    reader.decode_again(range(8), again, FirstRead(piece.sample_ids, piece.checksums))
    reader(range(5, 6), alone[:1])
    assert len(np.unique(epochs, axis=0)) == 8 and set(sizes) == {(640, 480)}
    assert np.array_equal(again, epochs) and np.array_equal(alone[0], epochs[5])


class Transformed:
    def __init__(self, of_image=lambda picture: picture, of_caption=str):
        self.of_image, self.of_caption, self.pairs = of_image, of_caption, pairs(20)

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, row):
        return self.of_image(image(row)), self.of_caption(self.pairs[row][1])


@pytest.mark.parametrize(
    "changes", [{"of_image": RandomHorizontalFlip(0.2)}, {"of_caption": lambda text: random.choice([text, "a photo"])}]
)
def test_a_random_transform_inside_a_dataset_is_found(changes):
    PythonData.of(Transformed(), "train").require_no_random_transform()
    with pytest.raises(UserError, match="augment="):
        PythonData.of(Transformed(**changes), "train").require_no_random_transform()
