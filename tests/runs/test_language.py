"""A run on sentences: a new text tower learns the original one's embeddings, and the image tower stays as it is."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import published, reference
from support.harness import ROOT, dsclip, on_ranks, simulate_gpu, start
from support.resuming import ADAM, assert_identical
from support.samples import VAL_PAIRS, WORDS, ds_config, image, rows, steps, weights, write_model

from dsclip import ModelConfig, TrainConfig, UserError, fit, load, load_recipe, open_index
from dsclip.migrate.runs import upgraded_identity
from dsclip.models.formats import onnx_encoder
from dsclip.models.loading.starting_model import starting_model
from dsclip.utils.seeds import digest

LEARNING_RATE = 0.05
TO_MADE_UP = dict(zip(WORDS, WORDS[3:] + WORDS[:3], strict=True))


def sentences(count, first=0):
    """Rows in English, in a language that exchanges its words, and in one that reverses them."""
    table = []
    for number in range(first, first + count):
        rng = random.Random(number)
        words = rng.choices(WORDS, k=rng.randrange(1, 9))
        languages = {"en": words, "xx": map(TO_MADE_UP.get, words), "yy": reversed(words)}
        table.append({name: " ".join([str(number), *text]) for name, text in languages.items()})
    return table


def write_table(path, table):
    path.write_text("".join(json.dumps(row) + "\n" for row in table))
    return path


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return published.write_towers(tmp_path_factory.mktemp("towers"))[1]


def language(job, encoder, config=None, count=16, **changes):
    """Flags for a run on two languages. With the default count, each batch is all of the data."""
    table = job.folder / f"sentences-{count}.jsonl"
    if not table.exists():
        write_table(table, sentences(count))
    flags = {
        "model__text_tower": encoder,
        "data__train": [f"{table}::caption=xx", f"{table}::caption=yy"],
        "data__source_text": "en",
        "data__embeddings_dir": job.folder / "stores",
    }
    return job.flags(config or ds_config(lr=LEARNING_RATE, scheduler=reference.CONSTANT), **flags | changes)


def plain_twin(original_folder, start_folder, table, step_count):
    """Returns the weights and losses of whole-batch SGD in stock open_clip, with the teacher run at every step."""
    (teacher, _, teacher_tokenizer), (student, _, tokenizer) = map(reference.load, (original_folder, start_folder))
    sources = teacher_tokenizer([row["en"] for row in table] * 2)
    translations = tokenizer([row[name] for name in ("xx", "yy") for row in table])
    blocks = [p for name, p in student.text.transformer.named_parameters() if "word_embeddings" not in name]
    groups = [{"params": blocks, "lr": 0.4 * LEARNING_RATE}, {"params": student.text.proj.parameters()}]
    optimizer, losses = torch.optim.SGD(groups, LEARNING_RATE), []
    for _ in range(step_count):
        targets = teacher.eval().encode_text(sources, normalize=True).detach()
        loss = (student.eval().encode_text(translations, normalize=True) - targets).square().sum(1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return student.state_dict(), losses


@pytest.mark.parametrize(("world", "stages"), [(1, (0,)), (2, (1, 2, 3))])
@pytest.mark.cuda
def test_the_step_equals_the_plain_twins_also_across_a_resume(job, encoder, world, stages):
    configs = [ds_config(micro=2, lr=LEARNING_RATE, stage=stage, scheduler=reference.CONSTANT) for stage in stages]
    runs = [language(job, encoder, each, data__val=job.val, steps=3, save__every=1, save__keep=9) for each in configs]
    job.train_many(runs, world)
    resumed = runs[0] | {"out": job.copy_up_to(runs[0]["out"], 1)}
    job.train_many([resumed], 3 - world)

    first_folder = runs[0]["out"] / "checkpoints/start"
    expected, losses = plain_twin(job.model, first_folder, sentences(16), 3)
    for flags in [*runs, resumed]:
        trained = weights(flags["out"] / "model")
        assert reference.update_errors(weights(first_folder), trained, expected)["text"] < 1e-3
        assert [row["loss"] for row in steps(flags["out"])] == pytest.approx(losses, rel=1e-4)
        unchanged = {
            name: tensor for name, tensor in weights(job.model).items() if name.startswith(("visual", "logit"))
        }
        assert all(torch.equal(trained[name], weights(job.model)[name]) for name in unchanged)
    # One store for the sentences, which has each of them once, and one for the validation images.
    manifests = [json.loads(path.read_text()) for path in job.folder.glob("stores/*/embeddings.json")]
    assert sorted((each["sides"], each["samples"]) for each in manifests) == [(["image"], 32), (["text"], 16)]


def _forbid_embedding_with_the_original():
    from dsclip.embeddings.embedder import Embedder

    assert Embedder.for_model
    Embedder.for_model = None


def test_held_out_sentences_are_scored_beside_the_original_and_a_resume_is_exact(job, encoder):
    config = ds_config() | ADAM
    flags = language(job, encoder, config, count=200, steps=4, save__every=2, eval__every=2, data__workers=1)
    output = dsclip("train", flags).text
    resumed = job.copy_up_to(flags["out"], 1)
    dsclip("train", flags | {"out": resumed}, before=_forbid_embedding_with_the_original)
    assert_identical(resumed, flags["out"])

    record, last = json.loads((resumed / "run.json").read_text()), rows(resumed)[-1]
    assert record["summary"]["data"].startswith("360 samples") and last["xx-held-out/val_sentences"] == 20
    held_out = sorted(sentences(200), key=lambda row: digest(row["en"].encode()))[:20]
    original, taught = load(job.model), load(resumed / "model")
    targets = original.encode_texts([row["en"] for row in held_out])
    for name in ("xx", "yy"):
        recalls = []
        for scores, model in ((record["original_scores"], original), (last, taught)):
            embeddings = model.encode_texts([row[name] for row in held_out])
            recalls.append(((embeddings @ targets.T).argmax(1) == torch.arange(20)).float().mean().item())
            assert scores[f"{name}-held-out/translation_R@1"] == pytest.approx(recalls[-1])
            loss = (embeddings - targets).square().sum(1).mean().item()
            assert scores[f"{name}-held-out/translation_loss"] == pytest.approx(loss, abs=1e-4)
        assert f"{name}-held-out: recall at 1 of the source sentence {recalls[0]:.1%} ->" in output
    dsclip(f"report {resumed}", {})
    assert "Original model" in (resumed / "report.html").read_text()


def test_a_resume_keeps_its_training_rows_and_scores_none_of_them(job, encoder):
    table = sentences(200)
    folds = [write_table(job.folder / f"fold-{first}.jsonl", table[first : first + 20]) for first in (0, 20)]
    flags = language(job, encoder, count=200, steps=1, data__val=f"{folds[0]}::caption=xx")
    job.train_many([flags])
    start("train", flags | {"steps": 2, "data.val": f"{folds[1]}::caption=xx"}).refused("has trained on 20 sentences")
    job.train_many([flags | {"steps": 2, "data.val": job.val}])
    record = json.loads((flags["out"] / "run.json").read_text())
    assert record["finished"] == 2 and record["summary"]["data"].startswith("360 samples")


@pytest.mark.parametrize("kind", ["MT5", "M2M100"])
def test_dropout_is_off_also_where_an_encoder_keeps_it_as_a_number(job, kind):
    import transformers

    tokenizer, folder = published.word_tokenizer(True), job.folder / "encoder"
    sizes = {
        "vocab_size": len(tokenizer),
        "d_model": 16,
        "num_hidden_layers": 1,
        "pad_token_id": tokenizer.pad_token_id,
    }
    sizes |= {"decoder_layers": 1} if kind == "M2M100" else {}
    getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    flags = {"model.name": job.model, "model.text_tower": folder, "data.train": "unread.csv"}
    model = starting_model(load_recipe("language", flags))
    assert not model.towers().has_dropout("text", model.tokenizer(["red dog"]))


def test_the_projection_starts_at_the_ridge_regression(job, encoder):
    job.train_many([flags := language(job, encoder, data__val=job.val)])
    (teacher, _, teacher_tokenizer), table = reference.load(job.model), sentences(16)
    student, _, tokenizer = reference.load(flags["out"] / "checkpoints/start")
    projection, student.text.proj = student.text.proj.weight.detach(), torch.nn.Identity()
    with torch.no_grad():
        features = student.eval().encode_text(tokenizer([row[name] for name in ("xx", "yy") for row in table]))
        targets = teacher.encode_text(teacher_tokenizer([row["en"] for row in table] * 2), normalize=True)
    penalty = (30 * features.square().mean()).sqrt() * torch.eye(features.shape[1])
    solution = torch.linalg.lstsq(torch.cat([features, penalty]), F.pad(targets, (0, 0, 0, len(penalty)))).solution
    torch.testing.assert_close(projection / projection.norm(), solution.T / solution.norm(), atol=1e-4, rtol=1e-3)


def write_captioned_images(folder):
    """A table of the validation images, with a caption in each language."""
    folder.mkdir()
    table = [row | {"image": f"{number}.png"} for number, row in enumerate(sentences(32, 500))]
    for row, (png, _) in zip(table, VAL_PAIRS, strict=True):
        (folder / row["image"]).write_bytes(png)
    return write_table(folder / "captions.jsonl", table)


@pytest.mark.parametrize("kind", ["open_clip", "siglip"])
def test_an_existing_index_is_searched_in_the_new_language_and_training_goes_on(job, encoder, kind):
    clip = job.model if kind == "open_clip" else published.write_model(job.folder / "siglip", kind)
    table, index = write_captioned_images(job.folder / "photos"), job.folder / "index"
    validation = [f"{table}::caption={name}" for name in ("en", "xx")]
    flags = language(job, encoder, model__name=clip, data__val=validation, model__head="mlp")
    output, taught = dsclip("train", flags).text, flags["out"] / "model"
    original_scores = json.loads((flags["out"] / "run.json").read_text())["original_scores"]
    for scores, model in ((original_scores, clip), (rows(flags["out"])[-1], taught)):
        alone = dsclip(f"evaluate {model} --json", {"data.val": validation[1]}).json
        assert {name: scores[f"xx/{name}"] for name in alone} == pytest.approx(alone, abs=2e-4)
    assert f"xx: text-to-image recall at 1 {original_scores['xx/text_to_image_R@1']:.1%} ->" in output
    pictures = [image(1), image(2)]
    assert torch.equal(load(taught).encode_images(pictures), load(clip).encode_images(pictures))

    dsclip(f"embed {table}::caption=en", {"model.name": clip, "out": index})
    expected = np.load(index / "images.npy") @ load(taught).encode_texts("red dog")[0].numpy()
    hits = dsclip(f"search {index} red dog --json", {"model": taught}).json["results"]
    assert [hit["row"] for hit in hits] == np.argsort(-expected)[:10].tolist()
    assert open_index(index, model=taught).search("red dog") == hits
    other = write_model(job.folder / "other", embed_dim=len(np.load(index / "images.npy")[0]), quick_gelu=True)
    with pytest.raises(UserError, match="is not the model that made"):
        open_index(index, model=other)

    if kind == "siglip":
        dsclip(f"export {flags['out']}", {"format": "onnx", "out": job.folder / "onnx"})
        query = onnx_encoder.Encoder(job.folder / "onnx").encode_texts(["red dog"])[0]
        np.testing.assert_allclose(np.load(index / "images.npy") @ query, expected, atol=1e-4)
    second_run = job.train(model__name=taught, model__lock_image=True)
    assert open_index(index, model=second_run / "model").search("red dog")[0]["score"] != hits[0]["score"]


def test_with_image_pairs_a_clip_keeps_its_image_tower_and_its_loss(job, encoder):
    clip = published.write_model(job.folder / "siglip", "siglip")
    out = job.train(model__name=clip, model__text_tower=encoder)
    first, last = weights(out / "checkpoints/start"), weights(out / "model")
    original = load_file(clip / "model.safetensors")
    assert all(first[name].item() == original[name].item() for name in ("logit_scale", "logit_bias"))
    assert torch.equal(load(out / "checkpoints/start").encode_images(image(1)), load(clip).encode_images(image(1)))

    _, _, tokenizer = reference.load(out / "checkpoints/start")
    assert tokenizer.tokenizer.name_or_path != str(clip) and tokenizer(["red"])[0, 0] == 1  # the encoder's start token
    moved = [name for name in first if not torch.equal(first[name], last[name])]
    assert {name.split(".")[0] for name in moved} == {"visual", "text", "logit_scale", "logit_bias"}


def test_the_tokenizers_padding_is_masked_whatever_the_config_says_but_an_older_run_keeps_its_own(job, encoder):
    """As in the multilingual MiniLM, the config calls the start token the padding."""
    misconfigured = shutil.copytree(encoder, job.folder / "encoder")
    config = json.loads((encoder / "config.json").read_text())
    (misconfigured / "config.json").write_text(json.dumps(config | {"pad_token_id": 1}))
    out = job.train(model__text_tower=misconfigured)
    model, _, tokenizer = reference.load(out / "model")
    tokens = tokenizer(["red dog"])
    unpadded = tokens[tokens != config["pad_token_id"]][None]
    with torch.no_grad():
        features = model.eval().text.transformer(unpadded).last_hidden_state.mean(1)
        expected = F.normalize(model.text.proj(features))
        torch.testing.assert_close(model.encode_text(tokens, normalize=True), expected)
    torch.testing.assert_close(load(out / "model").encode_texts("red dog"), expected)

    older_run = ROOT / "tests/stored/c94e544/heads"
    identity = upgraded_identity(json.loads((older_run / "run.json").read_text())["identity"], older_run)
    flags = TrainConfig(model=ModelConfig(text_tower=str(misconfigured)))
    resumed = starting_model(flags, with_weights=False, pinned_settings=identity["kept"]["model"])
    assert resumed.clip.text.config.pad_token_id == 1


def _fit_on_rows(flags):
    return fit(load_recipe("language", flags), train=sentences(40))


def test_the_recipe_takes_rows_from_python_in_the_clips_language_alone(job, encoder):
    flags = {"model.name": job.model, "model.text_tower": encoder, "data.caption": "en", "out": job.folder / "run"}
    (out,) = on_ranks(1, _fit_on_rows, flags | {"data.workers": 0})
    evaluations = [row for row in rows(out) if "loss" not in row]
    assert evaluations[0]["val_sentences"] == 4 and steps(out)[-1]["loss"] < steps(out)[0]["loss"]
    # A run this short takes a lower rate, which spares the projection's first fit.
    assert max(row["lr"] for row in steps(out)) == pytest.approx(1e-3 * len(steps(out)) / 400, rel=0.05)


def test_it_is_planned_checked_and_run_on_the_simulated_gpu(job, encoder):
    flags = language(job, encoder, count=200, steps=2, ds_config="auto")
    shared = {name: flags[name] for name in ("model.name", "model.text_tower", "data.train", "data.source_text")}
    plan = dsclip("plan --json", shared).json
    assert plan["decodes_per_image"] == 0 and 0 < plan["stored_flops_per_sample"] < plan["flops_per_pair"]
    assert "--data.source_text en" in plan["command"]
    wordy = write_table(job.folder / "wordy.jsonl", [{"en": "red " * 99, "xx": "dog"}, *sentences(5, 900)])
    checked = dsclip("check --json", shared | {"data.val": f"{wordy}::caption=xx"}).json
    assert checked["validation"]["truncated_captions"] == 1
    assert checked["passed"] and [source["name"] for source in checked["sources"]] == ["xx", "yy"]
    dsclip("train", flags, before=simulate_gpu)
    assert len(steps(flags["out"])) == 2


def test_what_cannot_work_is_refused_on_every_rank(job, encoder):
    siglip = published.write_model(job.folder / "siglip", "siglip")
    unreadable = write_table(job.folder / "cs.jsonl", [{"cs": f"pes {'běží ' * n}", "en": "dog"} for n in range(1, 40)])
    swapped = language(job, encoder, model__name=siglip, data__train=unreadable, data__caption="en")
    start("train", swapped | {"data.source_text": "cs"}, world=2).refused("--data.source_text must name sentences")
    checked = {name: swapped[name] for name in ("model.name", "model.text_tower", "data.train", "data.caption")}
    start("check", checked | {"data.source_text": "cs", "out": job.folder / "check"}).refused("must name sentences")
    untrained = shutil.copy(job.model / "open_clip_config.json", job.folder / "untrained.json")
    start("train", language(job, encoder, model__name=untrained)).refused("teaches a pretrained CLIP")
