"""A model keeps the range of the deep images that it was trained on, wherever it embeds."""

import json
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from support import published
from support.harness import dsclip
from support.samples import ds_config, image, rows

import dsclip as api
from dsclip import UserError
from dsclip.config import DataConfig, ModelConfig
from dsclip.data.find.resolver import Purpose, open_dataset
from dsclip.data.pixel_range import PixelRange
from dsclip.data.sample import BadSample
from dsclip.data.transform import Transform
from dsclip.models.formats import onnx_encoder, transformers_folder
from dsclip.models.loading.load import load_model

TWELVE_BITS = PixelRange(0, 4095)


def scan(number, gain):
    return np.asarray(image(number).convert("L"), np.uint16) * gain


def write_scans(folder, gains, first=0):
    """One 12-bit camera. An image with a gain of 4 is dark, and on its own looks like one of 10 bits."""
    folder.mkdir(parents=True)
    for number, gain in enumerate(gains, first):
        Image.fromarray(scan(number, gain)).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(f"scan number {number}")
    return folder


def in_eight_bits(values):
    return Image.fromarray((values.astype(np.float32) * (255 / 4095)).round().astype(np.uint8))


def test_training_scores_load_and_search_see_the_same_dark_image(job):
    train, val = write_scans(job.folder / "train", [16, 4] * 4), write_scans(job.folder / "val", [4] * 8, 10)
    out = job.train(ds_config(8, lr=0.01), data__train=train, data__val=val)
    record = json.loads((out / "run.json").read_text())
    assert [record[side][0]["reading"].rpartition("::")[2] for side in ("train", "val")] == ["pixels=0..4095"] * 2

    encoder, files = api.load(out / "model", device="cpu"), sorted(val.glob("*.png"))
    expected = encoder.encode_images([in_eight_bits(scan(number, 4)) for number in range(10, 18)])
    for given in (files, map(Image.open, files), [scan(number, 4) for number in range(10, 18)]):
        torch.testing.assert_close(encoder.encode_images(given), expected)
    with pytest.raises(UserError, match=r"do not fit the range 0\.\.4095"):
        encoder.encode_images(scan(0, 256))

    scores = dsclip(f"evaluate {out / 'model'} --json", {"data.val": val, "data.workers": 0}).json
    assert scores == pytest.approx({name: rows(out)[-1][name] for name in scores}, abs=1e-5)

    index = job.folder / "index"
    dsclip(f"embed {val}", {"model.name": out / "model", "out": index, "data.workers": 0})
    np.testing.assert_allclose(np.load(index / "images.npy"), expected, atol=1e-5)
    (hit,) = dsclip(f"search {index} {files[3]} --json", {"top": 1, "sheet": index / "hits.html"}).json["results"]
    assert (hit["row"], hit["score"]) == (3, pytest.approx(1, abs=1e-5))


def test_an_index_keeps_its_range_for_a_model_that_has_none(tmp_path, model):
    scans, index = write_scans(tmp_path / "scans", [16, 4] * 2), tmp_path / "index"
    dsclip(f"embed {scans}", {"model.name": model, "out": index, "data.workers": 0})
    (hit,) = api.open_index(index, device="cpu").search(scans / "1.png", top=1)
    assert (hit["row"], hit["score"]) == (1, pytest.approx(1, abs=1e-6))


def test_a_stated_range_comes_before_the_models_and_two_guesses_are_refused(tmp_path):
    bright, dark = str(write_scans(tmp_path / "a", [16] * 2)), str(write_scans(tmp_path / "b", [4] * 2, 10))
    config = DataConfig(workers=0)
    assert open_dataset(dark, config, Purpose.INDEX, TWELVE_BITS).pixel_range() == TWELVE_BITS
    assert open_dataset(f"{dark}::pixels=0..500", config, Purpose.INDEX, TWELVE_BITS).pixel_range() == (0, 500, True)
    with pytest.raises(UserError, match=r"(?s)a::pixels=0\.\.4095.*b::pixels=0\.\.1023"):
        open_dataset([bright, dark], config)
    assert len(open_dataset([f"{bright}::pixels=0..4095", f"{dark}::pixels=0..4095"], config)) == 4


def test_packed_shards_keep_the_range_for_the_model(tmp_path):
    scans, shards = write_scans(tmp_path / "scans", [16, 4] * 2), tmp_path / "shards"
    dsclip(f"pack {scans}", {"out": shards, "data.workers": 0})
    for source in (shards, shards / "00000.tar"):
        assert open_dataset(str(source), DataConfig(workers=0)).pixel_range() == TWELVE_BITS


def test_transformers_format_keeps_the_range(tmp_path):
    model = load_model(ModelConfig(name=str(published.write_model(tmp_path / "clip", "clip"))))
    model.set_pixel_range(PixelRange(-160, 240, is_window=True))
    (tmp_path / "saved").mkdir()
    transformers_folder.write(tmp_path / "saved", model, model.state_dict())
    assert load_model(ModelConfig(name=str(tmp_path / "saved")), with_weights=False).pixel_range == (-160, 240, True)


def png_of_16_bit_rgb(values):
    """Pillow cannot write one."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in values)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b"")


@pytest.fixture
def odd_files(tmp_path):
    turned = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    image(0).save(tmp_path / "tag of the wrong type.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + turned + bytes(4))
    image(1).save(tmp_path / "exif without a header.png", exif=b"Exif\0\0" + bytes(16))
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(scan(2, 4)).save(tmp_path / f"dark {orientation}.png", exif=exif)
        image(3).save(tmp_path / f"turned {orientation}.tif", exif=exif)
    Image.fromarray(scan(4, 256)).save(tmp_path / "16 bits.png")
    Image.fromarray(scan(5, 1).astype(np.float32) / 255).save(tmp_path / "floats.tif")
    Image.fromarray(scan(6, 12).astype(np.int32) - 1024).save(tmp_path / "signed.tif")
    (tmp_path / "12 bits in colour.png").write_bytes(png_of_16_bit_rgb(np.asarray(image(7), np.uint16) * 16))
    return sorted(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("levels", "unfitting"),
    [(None, set()), (TWELVE_BITS, {"16 bits", "floats"}), (PixelRange(-160, 240, is_window=True), set())],
)
def test_the_onnx_encoder_sees_deep_images_and_damaged_exif_as_training_does(odd_files, levels, unfitting):
    transform, encoder = Transform(16, 16, pixel_range=levels), object.__new__(onnx_encoder.Encoder)
    encoder.settings = {"image": transform.resize_settings()} | (levels.record() if levels else {})
    for path in odd_files:
        if path.stem in unfitting:
            with pytest.raises(BadSample, match="do not fit"):
                transform(path.read_bytes())
            with pytest.raises(ValueError, match="do not fit"):
                encoder.pixels(path)
        else:
            for given in (path, Image.open(path)):
                np.testing.assert_array_equal(encoder.pixels(given), transform(path.read_bytes()), err_msg=path.name)
