"""`dsclip embed`, `dsclip search` and `dsclip.load`."""

import io
import json
import shutil
from functools import partial

import numpy as np
import pytest
import reference
import torch
from harness import dsclip, simulate_gpu, start
from PIL import Image
from samples import encoded, image, pairs, write_model, write_tar
from test_shortcuts import _small_pieces

from dsclip import DataConfig, UserError, load
from dsclip.data.sources.discovery import open_dataset


def test_a_collection_is_stored_after_an_interruption_and_searched(job):
    photos, index = job.folder / "photos", job.folder / "index"
    (photos / "test").mkdir(parents=True)
    for number, (png, caption) in enumerate(job.pairs[:20]):
        (photos / f"{number:02d}.png").write_bytes(png if number != 7 else b"broken")
        if number % 2:
            (photos / f"{number:02d}.txt").write_text(f"<i>{caption}")
    (photos / "test/20.png").write_bytes(job.pairs[20][0])
    model = shutil.copytree(job.model, job.folder / "model")
    flags = {"model.name": "model", "out": "index", "data.workers": 0}
    start("embed photos", flags, before=partial(_small_pieces, 1), cwd=job.folder).refused("The disk was pulled")
    start(f"search {index} dog", {}).refused("is not finished")
    ranks = dsclip("embed photos --json", flags, world=2, before=_small_pieces, cwd=job.folder)
    assert "piece 0" not in ranks.text and ranks.json == {"out": "index", "images": 20, "captions": 9, "bad_samples": 1}

    clip, transform, tokenizer = reference.load(job.model)
    pixels = torch.stack([transform(Image.open(io.BytesIO(png))) for png, _ in job.pairs[:21]])
    images, texts = (
        side.detach().numpy() for side in reference.embed(clip, pixels, tokenizer([f"<i>{job.pairs[1][1]}", "red dog"]))
    )
    images[7] = 0
    np.testing.assert_allclose(np.load(index / "images.npy"), images, atol=1e-5)
    np.testing.assert_allclose(
        np.load(index / "texts.npy")[np.load(index / "caption_starts.npy")[1]], texts[0], atol=1e-5
    )

    hits = dsclip(f"search {index} red dog --json", {"top": 30, "sheet": job.folder / "hits.html"}).json["results"]
    ranking = [row for row in np.argsort(-images @ texts[1]) if row != 7]
    assert [hit["key"][-6:] for hit in hits] == [f"{row:02d}.png" for row in ranking]
    assert [hit["score"] for hit in hits] == pytest.approx((images @ texts[1])[ranking], abs=1e-5)
    page = (job.folder / "hits.html").read_text()
    assert page.count("<img") == 20 and "<i>" not in page and "&lt;i&gt;" in page
    best = dsclip(f"search {index} {photos / '03.png'} --json", {}, before=simulate_gpu).json["results"][0]
    assert best["key"] == "03.png" and best["score"] == pytest.approx(1, abs=1e-5)

    write_model(model)  # which moves its gains again
    start(f"search {index} dog", {}).refused("is not the model that made")
    start("embed photos", flags, cwd=job.folder).refused("another model or other data")
    dsclip(f"search {index} dog", {"model": job.model})
    assert json.loads((index / "embeddings.json").read_text())["format"] == 1


def test_embedding_on_the_gpu_takes_smaller_chunks_when_memory_runs_out(job):
    flags = {"model.name": job.model, "data.train": job.shard, "data.workers": 0}
    for name, before in (("cpu", None), ("gpu", partial(simulate_gpu, fails_above=3.6 / 1024))):
        dsclip("embed", flags | {"out": job.folder / name}, before=before)
    np.testing.assert_allclose(*(np.load(job.folder / name / "images.npy") for name in ("cpu", "gpu")), atol=1e-5)


@pytest.mark.quick
def test_every_container_can_do_without_captions(tmp_path):
    images = [png for png, _ in pairs(3)]
    for number, png in enumerate(images):
        (tmp_path / f"{number}.png").write_bytes(png)
    write_tar(tmp_path / "a.tar", [(f"{number}.png", png) for number, png in enumerate(images)])
    tables = {"bare.txt": "0.png\n1.png\n2.png\n", "named.csv": "image\n0.png\n1.png\n2.png\n"}
    tables["some.csv"] = "image,caption\n0.png,\n1.png,\n1.png,a dog\n2.png,\n"
    for name in (*tables, "a.tar"):
        if name in tables:
            (tmp_path / name).write_text(tables[name])
        dataset = open_dataset(str(tmp_path / name), DataConfig(workers=0), captions_optional=True)
        samples = [dataset.read(number) for number in range(len(dataset))]
        assert [sample.image for sample in samples] == images, name
        assert [text for sample in samples for text in sample.captions] == ["a dog"] * (name == "some.csv")


@pytest.mark.quick
def test_the_encoder_prepares_images_as_training_did(tmp_path, model):
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "turned.png").write_bytes(encoded(image(0).transpose(Image.Transpose.ROTATE_90), exif=exif))
    encoder, turned = load(model), tmp_path / "turned.png"
    found = encoder.encode_images(
        [image(0), turned, str(turned), turned.read_bytes(), Image.open(turned)], batch_size=2
    )
    torch.testing.assert_close(found, found[:1].expand(5, -1))
    clear, white = Image.new("RGBA", (8, 8)), Image.new("RGB", (8, 8), "white")
    torch.testing.assert_close(encoder.encode_images(clear), encoder.encode_images(white))
    assert encoder.encode_texts([]).shape == (0, 16) and encoder.encode_texts("a dog").shape == (1, 16)
    with pytest.raises(UserError, match="the image is not one of"):
        encoder.encode_images(b"words")
