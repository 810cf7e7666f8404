"""Tables, pixels and containers as they are met in the field."""

import json
import struct
import zipfile
import zlib

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image, ImageOps
from support.layouts import CLASSES, TRAIN, images, lines, outcome, prompted, samples
from support.samples import encoded, image, pairs, write_shard, write_tar
from support.sources import counted_shards, lay_out, parquet, read

from dsclip.config import DataConfig
from dsclip.data.find.resolver import Purpose, open_dataset
from dsclip.data.images import decode, open_image
from dsclip.data.sample import BadSample
from dsclip.data.tools.packing import downscaled_jpeg
from dsclip.errors import UserError


def test_a_split_field_counts_though_it_first_appears_late(tmp_path):
    rows = [
        {"image": f"{n}.png", "caption": f"photo {n}"} | ({"split": "test"} if n >= 110 else {}) for n in range(120)
    ]
    files = {row["image"]: TRAIN[0].png for row in rows} | {"metadata.jsonl": "\n".join(map(json.dumps, rows))}
    assert [caption for _, caption in read(lay_out(tmp_path, files))] == [f"photo {n}" for n in range(110)]


@pytest.mark.parametrize("column", ["label", "variety"])
def test_parquet_brings_its_class_names(tmp_path, column):
    rows = [{"image": {"bytes": photo.png, "path": f"{photo.n}.png"}, column: photo.cls} for photo in TRAIN]
    features = {"image": {"_type": "Image"}, column: {"names": CLASSES, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(rows).replace_schema_metadata(metadata), tmp_path / "a.parquet"
    )
    assert outcome(tmp_path, prompted(TRAIN))[0] == ("right" if column == "label" else "advised")
    assert samples(tmp_path, label=column) == prompted(TRAIN)


def test_parquet_rows_with_one_image_are_one_sample(tmp_path):
    stored = [{"bytes": photo.png, "path": f"{photo.n}.png"} for _ in range(3) for photo in TRAIN]
    table = parquet(tmp_path / "a.parquet", image=stored, caption=[f"caption {n}" for n in range(36)])
    assert read(table) == [(photo.png, *(f"caption {photo.n + 12 * k}" for k in range(3))) for photo in TRAIN]


def test_a_table_may_name_images_without_their_endings(tmp_path):
    table = "ID,Caption\n" + lines(lambda photo: f"scan_{photo.n:06},a photo of a {photo.name}.", TRAIN)
    files = images(lambda photo: f"train/scan_{photo.n:06}.jpg", TRAIN) | {"train_captions.csv": table}
    assert samples(lay_out(tmp_path, files)) == prompted(TRAIN)


def test_a_shops_export_is_told_to_fetch_its_images(tmp_path):
    rows = lines(lambda p: f"shirt-{p.n},Linen shirt {p.n},https://shop.invalid/files/shirt-{p.n}.jpg?v=17", TRAIN)
    files = images(lambda p: f"files/shirt-{p.n}.jpg", TRAIN) | {"products.csv": "Handle,Title,Image Src\n" + rows}
    for source in (lay_out(tmp_path, files), tmp_path / "products.csv"):
        with pytest.raises(UserError, match=r"lists its images as URLs.*img2dataset"):
            read(source)


@pytest.mark.parametrize(
    ("name", "advice"), [("a.zip", "unpack it"), ("a.xlsx", "as CSV"), ("a.arrow", "load_from_disk")]
)
def test_another_container_is_named_for_what_it_is(tmp_path, name, advice):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("0.png", TRAIN[0].png)
    for source in (tmp_path / name, tmp_path):
        with pytest.raises(UserError, match=advice):
            read(source)


def test_a_pattern_of_a_billion_names_is_refused():
    with pytest.raises(UserError, match="above the limit of 1,000,000"):
        read("{0..999999999}.tar")


def test_a_count_that_is_found_too_low_late_stops_the_run_and_is_right_at_its_next_start(tmp_path):
    source = counted_shards(tmp_path / "shards", [8] * 6 + [9], [8] * 7)
    for number in (0, 1):  # which now fit their counts worse than the miscounted shard does
        with (tmp_path / f"shards/{number:05d}.tar").open("ab") as shard:
            shard.write(bytes(2**17))
    config = DataConfig(workers=0, window=1)
    first = open_dataset(source, config)
    with pytest.raises(UserError, match="holds 9 samples, but its count file says 8"):
        first.read(50)
    again = open_dataset(source, config)
    assert (len(first), len(again)) == (56, 57) and again.read(56).image == pairs(1, 56)[0][0]
    assert again.layout() == first.layout()


def test_a_reading_that_cannot_work_does_not_index_every_shard(tmp_path):
    for number in range(60):
        write_shard(tmp_path / f"shards/{number:05d}.tar", [(photo.png, "a dog") for photo in TRAIN])
    lay_out(tmp_path, {"shards/sizes.json": json.dumps({f"{number:05d}.tar": 12 for number in range(60)})})
    dataset = open_dataset(str(tmp_path / "shards"), DataConfig(workers=0, window=2, cache_dir=str(tmp_path / "cache")))
    assert len(dataset) == 720 and len(list(tmp_path.glob("cache/indexes/" + "?" * 16))) < 15


GREYS = [np.asarray(image(n).convert("L")) // (1 + 7 * (n % 2)) for n in range(6)]


def rgb48(values):
    """Pillow cannot write 16-bit RGB."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    scanlines = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(scanlines)) + chunk(b"IEND", b"")
    )


DEEP = {
    "0..1023": lambda grey: encoded(Image.fromarray(grey.astype(np.uint16) * 4)),
    "0..4095": lambda grey: rgb48(grey.astype(np.uint16) * 16),
    "0..16383": lambda grey: encoded(Image.fromarray(grey.astype(np.int32) * 64), "TIFF"),
    "0..65535": lambda grey: encoded(Image.fromarray(grey.astype(np.uint16) * 257)),
    "0..1": lambda grey: encoded(Image.fromarray(grey.astype(np.float32) / 255), "TIFF"),
}


@pytest.mark.parametrize("levels", DEEP)
def test_deep_pixels_keep_their_contrast_and_a_dark_image_stays_dark(tmp_path, levels):
    lay_out(tmp_path, {f"{n}.png": DEEP[levels](grey) for n, grey in enumerate(GREYS)})
    lay_out(tmp_path, {f"{n}.txt": f"scan number {n}" for n in range(6)})
    assert open_dataset(str(tmp_path), DataConfig(workers=0)).sources[0].as_flag_value().endswith(f"::pixels={levels}")
    for (shown, _), grey in zip(read(tmp_path), GREYS, strict=True):
        assert abs(np.asarray(decode(open_image(shown)), int)[..., 0] - grey).max() <= 1


def test_what_cannot_be_shown_as_rgb_is_refused_by_name():
    stack = encoded(image(0), "TIFF", save_all=True, append_images=[image(1)])
    with pytest.raises(BadSample, match="stack of pages"):
        open_image(stack)
    samples_per_pixel = struct.pack("<HHIH", 277, 3, 1, 3)
    with pytest.raises(BadSample, match="13 bands"):
        open_image(encoded(image(0), "TIFF").replace(samples_per_pixel, samples_per_pixel[:-2] + struct.pack("<H", 13)))


def _exif_with_a_tag_of_the_wrong_type(orientation):
    tags = struct.pack("<HHIHH", 274, 3, 1, orientation, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_spoils_no_image(kind):
    stored = np.asarray(decode(open_image(encoded(image(0), kind))))
    for exif, turns in ((b"Exif\0\0" + bytes(16), 0), (_exif_with_a_tag_of_the_wrong_type(6), -1)):
        data = encoded(image(0), kind, exif=exif)
        assert np.array_equal(decode(open_image(data)), np.rot90(stored, turns))
        assert open_image(downscaled_jpeg(data, 100, 90)).size == np.rot90(stored, turns).shape[1::-1]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_an_image_is_turned_as_pillow_turns_it_and_only_once(kind, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    data = encoded(image(0), kind, exif=exif)
    assert np.array_equal(decode(decode(open_image(data))), ImageOps.exif_transpose(open_image(data)))


@pytest.mark.parametrize("system_folder", ["$RECYCLE.BIN/S-1-5", "#recycle", "photos/@Recycle", ".Trash-1000/files"])
def test_a_recycle_bin_is_left_out_and_counted(tmp_path, system_folder):
    kept, deleted = pairs(2)
    files = {"photos/0.png": kept[0], "photos/0.txt": kept[1]}
    files |= {f"{system_folder}/1.png": deleted[0], f"{system_folder}/1.txt": deleted[1]}
    folder = lay_out(tmp_path / "set", files)
    archive = write_tar(tmp_path / "a.tar", [(f".cache/{name}", content) for name, content in files.items()])
    for source in (folder, archive):
        assert open_dataset(str(source), DataConfig(workers=0)).leftovers().companions
    assert read(folder) == read(archive) == read(folder / "**/*.*") == [kept]


def test_many_images_in_a_format_that_cannot_be_decoded_stop_the_command(tmp_path):
    lay_out(tmp_path, images(lambda p: f"{p.n}.jpg", TRAIN) | images(lambda p: f"{p.n}.dng", TRAIN))
    assert len(samples(tmp_path, Purpose.INDEX)) == 12
    lay_out(tmp_path, images(lambda photo: f"IMG_{photo.n}.HEIC", TRAIN))
    with pytest.raises(UserError, match=r"12 images that cannot be decoded, such as .*IMG_0.HEIC"):
        samples(tmp_path, Purpose.INDEX)
    assert len(samples(tmp_path, Purpose.INDEX, max_bad_share=0.6)) == 12
