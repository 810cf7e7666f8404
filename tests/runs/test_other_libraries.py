"""Models that go to sentence-transformers and PEFT, and come from there."""

import hashlib
import json
import shutil

import huggingface_hub
import numpy as np
import open_clip
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import published
from support.harness import ROOT, dsclip, start
from support.samples import ds_config, image

from dsclip import UserError, load
from dsclip.models.formats import tokenizer_file

CAPTIONS = ["dog", "a red dog runs on a beach", "two cats ! " * 40]
IMAGES = [image(0), image(1, (40, 59))]
AS_SHOPS_WRITE = [
    "\u201cMen\u2019s\u201d \u201eT-Shirt\u201c, \u2018XL\u2019",
    "Tom &amp; Jerry &amp;amp; friends &lt;3 &#39;em &#x27;all&#X27; &apos;&eacute;&Eacute;&nbsp;&#8217;s &rsquo;",
    "\uff33\uff2f\uff2e\uff39\u3000\uff11\uff12\uff05 \uff76\uff92\uff97 \uff76\uff9e",
    "\ufb01ne \ufb02our\ufeff, \u00bd kg\u2122 x\u00b2 AT&T &unknown; e\u0301",
    "\u039f\u0394\u039f\u03a3 \u732b \U0001f408  two\tspaces\r\n",
]


def ours(folder):
    encoder = load(folder)
    return np.concatenate([encoder.encode_images(IMAGES), encoder.encode_texts(CAPTIONS)])


def in_sentence_transformers(folder, **options):
    model = SentenceTransformer(str(folder), device="cpu")
    parts = (IMAGES, CAPTIONS[:2], CAPTIONS[2:])  # so that a caption is padded by no longer one
    return np.concatenate([model.encode(part, **options) for part in parts])


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_a_fine_tune_and_its_adapter_embed_alike_here_and_in_sentence_transformers(job, kind):
    base, adapter = published.write_model(job.folder / kind, kind), job.folder / "adapter"
    out = job.train(ds_config(8, lr=0.1), model__name=base, lora__rank=2)
    dsclip(f"export {out}", {"format": "peft", "out": adapter})
    expected = ours(out / "model")
    assert np.abs(expected - ours(base)).max() > 1e-3
    for found in (in_sentence_transformers(out / "model"), ours(adapter), in_sentence_transformers(adapter)):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    SentenceTransformer(str(out / "model")).save(str(job.folder / "saved again"))
    np.testing.assert_allclose(ours(job.folder / "saved again"), expected, atol=1e-5)


def test_our_adapter_finds_its_model_beside_a_folder_of_the_same_name(job):
    published.write_model(job.folder / "model", "clip")
    flags = {"model.name": "model", "lora.rank": 2, "data.train": job.shard, "data.workers": 0, "out": "run"}
    dsclip("train", flags | {"ds_config": "auto", "steps": 2, "step.batch": 8, "optim.lr": 0.01}, cwd=job.folder)
    dsclip("export run", {"format": "peft", "out": "run/adapter"}, cwd=job.folder)
    np.testing.assert_allclose(ours(job.folder / "run/adapter"), ours(job.folder / "run/model"), atol=1e-5)


def test_an_open_clip_model_is_exported_for_sentence_transformers(tmp_path, model):
    dsclip(f"export {model}", {"format": "transformers", "out": tmp_path / "exported"})
    found = in_sentence_transformers(tmp_path / "exported")
    np.testing.assert_allclose(found, ours(tmp_path / "exported"), atol=1e-5)
    np.testing.assert_allclose(found[2:], ours(model)[2:], atol=1e-5)

    written, own = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported"), open_clip.SimpleTokenizer()
    for text in AS_SHOPS_WRITE:
        assert written(text)["input_ids"] == [own.sot_token_id, *own.encode(text), own.eot_token_id], text
    assert written.decode(written("A red boat")["input_ids"], skip_special_tokens=True).strip() == "a red boat"
    # Under these names transformers 4 and sentence-transformers 5.4 find their classes too.
    assert '"PreTrainedTokenizerFast"' in (tmp_path / "exported/tokenizer_config.json").read_text()
    types = [module["type"] for module in json.loads((tmp_path / "exported/modules.json").read_text())]
    assert types == [f"{modules.__name__}.{name}" for name in ("Transformer", "Normalize")]


def _leave_out_the_repairs():
    tokenizer_file._ftfy_steps = lambda library: []


def test_an_export_whose_tokenizer_cleans_otherwise_is_not_kept(tmp_path, model):
    flags = {"format": "transformers", "out": tmp_path / "exported"}
    start(f"export {model}", flags, before=_leave_out_the_repairs).refused("tokenizer.json cannot do", "Caf")
    assert not list(tmp_path.iterdir())


def publish(cache, repository, folder, revision="main"):
    """Put a folder in the Hub's cache, as a download does."""
    home, commit = cache / f"models--{repository.replace('/', '--')}", hashlib.sha1(revision.encode()).hexdigest()
    shutil.copytree(folder, home / "snapshots" / commit)
    (home / "refs").mkdir(exist_ok=True)
    (home / "refs" / revision).write_text(commit)


def test_an_adapter_on_the_hub_finds_its_base_folder_or_its_bases_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    adapter = shutil.copytree(ROOT / "tests/stored/format-4/adapter", tmp_path / "adapter")
    expected = ours(adapter)
    publish(tmp_path / "hub", "me/with-base", adapter)
    np.testing.assert_allclose(ours("hf-hub:me/with-base"), expected, atol=1e-6)

    base = (adapter / "base").rename(tmp_path / "base")
    publish(tmp_path / "hub", "me/clip", base, "v1")
    retrained = {name: tensor + 0.1 for name, tensor in load_file(base / "model.safetensors").items()}
    save_file(retrained, base / "model.safetensors", {"format": "pt"})
    publish(tmp_path / "hub", "me/clip", base)
    config = json.loads((adapter / "adapter_config.json").read_text()) | {"base_model_name_or_path": "me/clip"}
    for revision in ("v1", None):
        (adapter / "adapter_config.json").write_text(json.dumps(config | {"revision": revision}))
        assert np.allclose(ours(adapter), expected, atol=1e-6) == (revision == "v1")


def test_tokens_beyond_the_table_get_a_short_error(tmp_path):
    folder = published.write_model(tmp_path / "clip", "clip")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<extra_id_0>"], special_tokens=True)  # as published models have them
    tokenizer.save_pretrained(folder)
    encoder = load(folder)
    assert len(encoder.encode_texts(CAPTIONS)) == len(CAPTIONS)
    with pytest.raises(UserError, match="special token <extra_id_0>"):
        encoder.encode_texts("a <extra_id_0>")
    tokenizer.add_tokens(["gravel"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(UserError, match=f"gives the token {len(tokenizer) - 1}, and text_cfg.vocab_size is only"):
        load(folder)


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "modules_to_save": ["visual_projection"]}])
def test_an_adapter_that_peft_saved_loads(tmp_path, options):
    base = published.write_model(tmp_path / "base", "clip")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "fc1"], **options)
    adapted = peft.get_peft_model(transformers.AutoModel.from_pretrained(base), config).eval()
    for parameter in adapted.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    adapted.save_pretrained(tmp_path / "adapter")
    inputs = transformers.AutoProcessor.from_pretrained(base)(
        text=CAPTIONS, images=IMAGES, padding=True, truncation=True, return_tensors="pt"
    )
    theirs = adapted(**inputs)
    expected = torch.cat([theirs.image_embeds, theirs.text_embeds]).detach()
    np.testing.assert_allclose(ours(tmp_path / "adapter"), expected, atol=1e-5)

    record = tmp_path / "adapter/adapter_config.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"base_model_name_or_path": "base"}))
    np.testing.assert_allclose(ours(tmp_path / "adapter"), expected, atol=1e-5)
    shutil.copytree(base, tmp_path / "run/base")
    with pytest.raises(UserError, match="which could be"):
        load(shutil.copytree(tmp_path / "adapter", tmp_path / "run/adapter"))
    record.write_text(json.dumps(json.loads(record.read_text()) | {"target_modules": ["q_proj"]}))
    with pytest.raises(UserError, match="does not fit"):
        load(tmp_path / "adapter")
    shutil.rmtree(base)
    with pytest.raises(UserError, match="on which the adapter"):
        load(tmp_path / "adapter")


def test_a_folder_of_sentence_transformers_loads_unless_it_computes_something_else(tmp_path):
    base = published.write_model(tmp_path / "base", "clip")
    expected = in_sentence_transformers(base, normalize_embeddings=True)
    SentenceTransformer(str(base)).save(str(tmp_path / "plain"))
    # As its published CLIP models are laid out.
    shutil.copytree(base, tmp_path / "nested/0_CLIPModel")
    listing = [{"idx": 0, "name": "0", "path": "0_CLIPModel", "type": "sentence_transformers.models.CLIPModel"}]
    (tmp_path / "nested/modules.json").write_text(json.dumps(listing))
    for name in ("plain", "nested"):
        np.testing.assert_allclose(ours(tmp_path / name), expected, atol=1e-5)
    SentenceTransformer(str(base)).append(modules.Dense(24, 8)).save(str(tmp_path / "dense"))
    with pytest.raises(UserError, match="Dense"):
        load(tmp_path / "dense")
    short = SentenceTransformer(str(base))
    short.max_seq_length = 5
    short.save(str(tmp_path / "short"))
    with pytest.raises(UserError, match="cuts captions at 5 tokens"):
        load(tmp_path / "short")
