"""`export --format onnx`, run as its users run it."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import open_clip
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from open_clip.tokenizer import HFTokenizer
from PIL import Image
from support import published
from support.families import FAMILIES, write_family
from support.harness import ROOT, SLOW, dsclip, shell, start
from support.samples import BERT, ds_config, image, pairs, write_shard

from dsclip import UserError, load
from dsclip.cli.export import run as export
from dsclip.cli.options import ExportConfig
from dsclip.data.transform import Transform
from dsclip.models.formats import onnx_encoder, onnx_folder, tokenizer_file

CAPTIONS = ["dog", "a red dog runs on a beach", "", "two cats ! " * 40, "Big &amp; green", "snow 1 2 3", "a boat"]
WITHOUT_TORCH = """
import json, sys
sys.modules.update(torch=None, dsclip=None, transformers=None, open_clip=None)
sys.path.insert(0, "onnx")
import numpy as np
from onnx_encoder import Encoder
encoder, paths, captions = Encoder(), *json.loads(sys.argv[1])
found = [np.concatenate([encoder.encode_images(paths, n), encoder.encode_texts(captions, n)]) for n in (1, 7)]
np.save("found.npy", found)
"""


def assert_equals_dsclip(folder, model):
    """From files of many shapes, one turned and one transparent, at batch sizes 1 and 7."""
    paths = [str(folder / f"{number}.png") for number in range(7)]
    exif = Image.Exif()
    exif[0x0112] = 6
    for number, size in enumerate([(57, 48), (40, 59), (16, 16), (9, 13), (300, 120), (33, 20), (21, 30)]):
        picture = image(number, size)
        if number == 1:
            picture.putalpha(picture.convert("L"))
        picture.save(paths[number], **{"exif": exif} if number == 0 else {})
    shell(sys.executable, "-c", WITHOUT_TORCH, json.dumps([paths, CAPTIONS]), cwd=folder)
    encoder = load(model)
    expected = np.concatenate([encoder.encode_images(paths), encoder.encode_texts(CAPTIONS)])
    np.testing.assert_allclose(np.load(folder / "found.npy"), [expected] * 2, atol=1e-5)


@pytest.mark.parametrize("kind", [SLOW("open_clip"), "siglip with lora", SLOW("heads")])
def test_a_trained_model_embeds_alike_without_torch(job, kind):
    options = {}
    if kind == "siglip with lora":
        options = {"model__name": published.write_model(job.folder / "siglip", "siglip"), "lora__rank": 2}
    elif kind == "heads":
        options = dict(
            zip(("model__image_tower", "model__text_tower"), published.write_towers(job.folder), strict=True)
        )
        options |= {"model__name": None, "model__image_size": 21, "model__lock_image": True, "model__lock_text": True}
    out = job.train(ds_config(8, lr=0.1), **options)
    done = dsclip(f"export {out} --json", {"format": "onnx", "out": job.folder / "onnx"})
    assert done.json["embedding_error"] < 1e-5 and len(done.said(streams=["err"]).splitlines()) == 1, done.text
    assert_equals_dsclip(job.folder, out / "model")
    for path in (job.folder / "onnx").glob("*.*"):
        assert not any(bytes(local) in path.read_bytes() for local in (job.folder, ROOT, Path(sys.prefix))), path
    graphs = [onnx.load(job.folder / f"onnx/{side}.onnx") for side in ("image", "text")]
    assert {each.version for graph in graphs for each in graph.opset_import if not each.domain} == {20}
    assert not list((job.folder / "onnx").glob("*.data"))


@pytest.mark.slow
def test_a_large_tower_has_its_weights_beside_it_and_an_index_knows_the_export(tmp_path, model, monkeypatch):
    monkeypatch.setattr(onnx_folder, "MAX_INLINE_BYTES", 2**20)  # between the tiny model's two towers
    export(ExportConfig(str(model), str(tmp_path / "onnx"), "onnx"))
    assert [path.name for path in (tmp_path / "onnx").glob("*.data")] == ["text.onnx.data"]
    assert_equals_dsclip(tmp_path, model)
    dsclip(f"embed {write_shard(tmp_path / 'a.tar', pairs(2))}", {"model.name": model, "out": tmp_path / "index"})
    exported, indexed = (
        json.loads((tmp_path / name).read_text()) for name in ("onnx/preprocess.json", "index/embeddings.json")
    )
    assert all(exported[key] == indexed[key] for key in ("fingerprints", "model_key"))


@pytest.mark.parametrize("family", list(map(SLOW, FAMILIES)))
def test_each_family_is_exported_or_told_why_not(tmp_path, family):
    model = write_family(tmp_path / "model", family)
    config = ExportConfig(str(model), str(tmp_path / "onnx"), "onnx")
    if family in ("random cut", "modern text"):
        with pytest.raises(UserError, match=r"tokenizer\.json"):
            export(config)
        assert not (tmp_path / "onnx").exists()
    else:
        export(config)
        assert_equals_dsclip(tmp_path, model)


def _spoil_the_preprocessing():
    fitted = onnx_encoder._resize_to_fit
    onnx_encoder._resize_to_fit = lambda picture, **settings: fitted(
        picture, **settings | {"interpolation": "bilinear"}
    )


def _without_onnxruntime():
    sys.modules["onnxruntime"] = None


def test_an_export_that_differs_is_not_kept_and_a_missing_extra_is_named(tmp_path):
    model, flags = published.write_model(tmp_path / "clip", "clip"), {"format": "onnx", "out": tmp_path / "onnx"}
    start(f"export {model}", flags, before=_without_onnxruntime).refused("onnxruntime", "pip install '.[onnx]'")
    start(f"export {model}", flags, before=_spoil_the_preprocessing).refused("so it was not kept")
    assert list(tmp_path.iterdir()) == [model]


SIDES = st.integers(1, 90)


@settings(max_examples=200)
@given(
    st.tuples(SIDES, SIDES),
    st.sampled_from([(16, 16), (24, 10)]),
    st.sampled_from(["shortest", "longest", "squash"]),
    st.sampled_from(["bicubic", "bilinear"]),
    st.sampled_from(["open_clip", "transformers"]),
)
def test_the_exported_preprocessing_gives_the_same_pixels(size, target, mode, interpolation, library):
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
    expected = Transform(*target, Image.Resampling[interpolation.upper()], mode, 7, library).fit(picture)
    np.testing.assert_array_equal(
        onnx_encoder._resize_to_fit(picture, *target, mode, interpolation, 7, library), expected
    )


ODD_TEXTS = [
    "Men's T-Shirt (XL) \u2013 $19.99, 100% cotton_blend",
    "  two\tspaces \u00a0and\na line ",
    "\u201cCaf\u00e9\u201d &amp; CR\u00c8ME, it\u2019s \u00bd \ufb01ne\u2122",
    "\u039f\u0394\u039f\u03a3 \u0130stanbul \u732b \U0001f408",
    "... !",
    "",
    "word " * 100,
]


@pytest.mark.parametrize("name", ["clip", "google/siglip-base-patch16-224", "google/siglip2-base-patch16-224", BERT])
def test_the_tokenizers_file_gives_the_same_tokens(real_data, name):
    import html

    import ftfy

    from dsclip import DataConfig
    from dsclip.data.find.resolver import open_dataset
    from dsclip.models.loading.transformers_models import lowercased_for_siglip2

    try:
        tokenizer = open_clip.SimpleTokenizer() if name == "clip" else HFTokenizer(name, 64)
    except OSError:
        pytest.skip("the model hub cannot be reached")
    if "siglip" in name:
        tokenizer.clean_fn, tokenizer.tokenizer = str, lowercased_for_siglip2(tokenizer.tokenizer)
        assert isinstance(tokenizer.tokenizer, transformers.SiglipTokenizer | transformers.Siglip2Tokenizer)
    dataset = open_dataset(f"{real_data}/flickr8k/test::split=all", DataConfig(workers=0))
    texts = ODD_TEXTS + [caption for number in range(200) for caption in dataset.read(number).captions]
    repaired = (
        [html.unescape(ftfy.fix_text(text)) for text in texts] if tokenizer_file.repairs_text(tokenizer) else texts
    )
    found = [each.ids for each in tokenizer_file.convert(tokenizer, True).encode_batch(repaired)]
    assert [
        text for text, own, theirs in zip(texts, found, tokenizer(texts).tolist(), strict=True) if own != theirs
    ] == []
