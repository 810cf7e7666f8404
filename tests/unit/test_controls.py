"""Layer-wise decay, augmentation, the validation loss and early stopping."""

import random

import numpy as np
from support.samples import encoded, image

from dsclip.config import DataConfig, ModelConfig
from dsclip.data.transform import Transform


def test_augmentations_are_seeded_and_each_does_its_own_part():
    wide = encoded(image(0, (64, 32)))

    def views(fit=None, **flags):
        plain = Transform(16, 16, resize_mode={"pad": "longest"}.get(fit, "shortest"))
        transform = plain.with_augmentation(DataConfig(**flags), ModelConfig(fit=fit))
        seen = [transform(wide, random.Random(seed)) for seed in (*range(12), 0)]
        scanned, used = random.Random(0), random.Random(0)
        transform.decode(wide, scanned), transform(wide, used)
        assert np.array_equal(seen[0], seen[-1]) and scanned.random() == used.random()
        return plain(wide), {view.tobytes() for view in seen}

    plain, seen = views(crop_scale=1, flip=True)
    assert seen == {plain.tobytes(), plain[:, ::-1].tobytes()}
    padded, seen = views("pad")
    assert seen == {padded.tobytes()} and not padded[:4].any() and padded[4:12].any()
    assert len(views(crop_scale=1, color_jitter=0.4)[1]) == len(views(crop_scale=0.2)[1]) == 12
