"""transformers' CLIP and SigLIP come in, train as they would there, and go back."""

import os

import open_clip
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import published
from support.harness import dsclip
from support.samples import ds_config, encoded, image, steps

from dsclip import ModelConfig, load
from dsclip.data.truncation import tokenize
from dsclip.models.loading.load import load_model
from dsclip.models.towers.blocks import BlockStack

# Odd margins, since transformers crops and rounds otherwise than open_clip. It also leaves an entity as it is.
RAW = [(encoded(image(n, size)), text) for n, (size, text) in enumerate(
    [((57, 48), "a red dog"), ((40, 58), "two &amp; cats !"), ((16, 16), "boat " * 40), ((9, 13), "snow")]
)]  # fmt: skip


def assert_embeds_as_transformers(name, folder, pairs, bound=1e-5):
    with torch.no_grad():
        theirs = transformers.AutoModel.from_pretrained(folder).eval()(**published.inputs(folder, pairs))
    encoder = load(name, device="cpu")
    ours = [encoder.encode_images([data for data, _ in pairs]), encoder.encode_texts([text for _, text in pairs])]
    errors = [
        float((own - other).abs().max())
        for own, other in zip(ours, (theirs.image_embeds, theirs.text_embeds), strict=True)
    ]
    print(errors)
    assert max(errors) < bound


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_model_embeds_steps_and_exports_as_in_transformers(job, kind):
    folder = published.write_model(job.folder / kind, kind)
    assert_embeds_as_transformers(folder, folder, RAW)
    model = load_model(ModelConfig(name=str(folder)))
    assert isinstance(model.towers().text.stack, BlockStack)
    assert tokenize(model.tokenizer, [text for _, text in RAW])[1] == 1

    out = job.train(ds_config(16, 4, stage=2, lr=0.05), world=2, model__name=folder)
    stock = transformers.AutoModel.from_pretrained(folder)
    assert steps(out)[0]["loss"] == pytest.approx(published.sgd_step(stock, folder, job, 16, 0.05), rel=1e-5)
    exported = job.folder / "exported"
    dsclip(f"export {out}", {"out": exported})
    assert not (exported / "open_clip_config.json").exists()
    for result in (out / "model", exported):
        found = load_file(result / "model.safetensors")
        published.assert_same_change(load_file(folder / "model.safetensors"), found, stock.state_dict())
        assert float(found["logit_scale"]) == pytest.approx(stock.logit_scale.item(), abs=1e-6)
        assert_embeds_as_transformers(result, result, RAW)
    assert 'padding="max_length"' in (exported / "README.md").read_text()


def test_another_size_and_a_longer_context_go_back_too(job):
    runs = []
    for kind in ("clip", "siglip"):
        folder = published.write_model(job.folder / kind, kind)
        runs.append(job.flags(ds_config(8, lr=0), model__name=folder, model__image_size=24, model__context_length=20))
    job.train_many(runs)
    for flags in runs:
        assert_embeds_as_transformers(flags["out"] / "model", flags["out"] / "model", RAW)
    before, after = (load(name).encode_texts("a red dog") for name in (job.folder / "clip", runs[0]["out"] / "model"))
    torch.testing.assert_close(before, after)


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("DSCLIP_TEST_SIGLIP"), reason="DSCLIP_TEST_SIGLIP=1 downloads 800 MB")
def test_the_real_siglip(job, real_data):
    from dsclip.config import DataConfig
    from dsclip.data.find.resolver import open_dataset

    name = "google/siglip-base-patch16-224"
    dataset = open_dataset(f"{real_data}/flickr8k/test::split=all", DataConfig())
    photographs = [(sample.image, sample.captions[0]) for sample in map(dataset.read, range(4))]
    assert_embeds_as_transformers(f"hf-hub:{name}", name, photographs, 1e-4)

    job.use(photographs)
    out = job.train(ds_config(4, 2, lr=1e-3), model__name=f"hf-hub:{name}", save__keep=0)
    stock = transformers.AutoModel.from_pretrained(name)
    start = {key: tensor.clone() for key, tensor in stock.state_dict().items()}
    assert steps(out)[0]["loss"] == pytest.approx(published.sgd_step(stock, name, job, 4, 1e-3), rel=1e-4)
    published.assert_same_change(start, load_file(out / "model/model.safetensors"), stock.state_dict(), 1e-3)
    assert_embeds_as_transformers(out / "model", out / "model", photographs, 1e-4)


SIGLIP2 = "google/siglip2-base-patch16-224"


def test_siglip2_reads_lower_case_here_and_wherever_it_is_saved(job):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SIGLIP2)
    except OSError:
        pytest.skip("the model hub cannot be reached")
    folder = published.write_model(job.folder / "siglip2", "siglip", tokenizer)
    expected = tokenizer(["a red dog"], padding="max_length", max_length=16, return_tensors="pt")["input_ids"]
    model = job.train(ds_config(8, lr=0), model__name=folder, save__keep=0) / "model"
    for read in (load_model(ModelConfig(str(folder))).tokenizer, open_clip.get_tokenizer(f"local-dir:{model}")):
        assert torch.equal(read(["A Red Dog"]), expected)
    assert torch.equal(published.inputs(model, [(RAW[0][0], "A Red Dog")])["input_ids"], expected)
