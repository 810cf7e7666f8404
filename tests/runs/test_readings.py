"""Every command reads a source alike, a run records its reading, and Python's data is a source like any other."""

import json
import resource
import shutil

import datasets
import numpy as np
import pillow_heif
import pytest
import torch
from support import harness
from support.harness import dsclip, start, wait_until
from support.layouts import CLASSES, PHOTOS, SYNSETS, TEST, TRAIN, images, prompted, samples
from support.samples import ds_config, encoded, image, pairs, rows, steps, weights, write_model, write_shard
from support.sources import lay_out, read

from dsclip.data.find.resolver import Purpose


def labelled(job):
    return lay_out(job.folder / "set", images(lambda p: f"seg_{p.split}/seg_{p.split}/{SYNSETS[p.cls]}/{p.n}.png"))


def test_all_commands_agree_on_one_source(job):
    source, model = labelled(job), {"model.name": job.model}
    checked = dsclip(f"check {source} --json", model | {"out": job.folder / "check"})
    assert [checked.json[key] for key in ("samples", "classes", "splits")] == [12, [*CLASSES], {"test": 6, "train": 12}]
    reading = checked.json["sources"][0]["reading"]
    assert reading == f"{source}::split=train::label=folder" and reading in checked.text

    teacher = {"distill__teacher": job.model, "data__embeddings_dir": job.folder / "stores"}
    out = job.train(ds_config(12, 12), data__train=source, eval__zero_shot=source, **teacher)
    (recorded,) = json.loads((out / "run.json").read_text())["train"]
    assert recorded == {"reading": reading, "classes": [*CLASSES], "splits": {"test": 6, "train": 12}}
    assert [len(np.load(path)) for path in job.folder.glob("stores/*/images.npy")] == [12]

    scored = dsclip("evaluate --json", model | {"eval.zero_shot": source}).json
    assert (
        list(scored["zero_shot_per_class"]) == [*CLASSES] and scored["zero_shot_top1"] == rows(out)[0]["zero_shot_top1"]
    )
    dsclip(f"filter {source}", model | {"out": job.folder / "kept", "top": 1})
    assert samples(job.folder / "kept") == prompted(TRAIN)
    dsclip(f"pack {source}", {"out": job.folder / "packed"})
    assert sorted(caption for _, caption in read(job.folder / "packed")) == sorted(text for _, text in prompted(TRAIN))
    for named, photos in ((reading, TRAIN), (source, PHOTOS)):
        index = job.folder / f"index-{len(photos)}"
        dsclip(f"embed {named}", model | {"out": index})
        assert sorted(int(row["key"].split("/")[-1][:-4]) for row in rows(index, "samples.jsonl")) == [
            p.n for p in photos
        ]
    assert len(samples(source, Purpose.CLASSIFICATION)) == len(TEST)


def test_a_resume_refuses_classes_that_are_now_named_otherwise(job):
    names = lay_out(job.folder, {"names.txt": "\n".join(CLASSES)}) / "names.txt"
    flags = job.flags(ds_config(12, 12), data__train=labelled(job), data__class_names=names)
    dsclip("train", flags)
    names.write_text("carp\nlemon\nhill")
    start("train", flags | {"steps": 2}).refused(
        "would be read otherwise", "a photo of a goldfish", "a photo of a carp"
    )
    assert "resuming" in dsclip("train", flags | {"steps": 2, "data.accept_changes": True}).text


def test_two_sets_that_number_from_zero_keep_their_own_classes(job):
    sources = []
    for name, names in (("fish", CLASSES), ("birds", ("wren", "owl", "crow"))):
        files = images(lambda p: f"{p.cls}/{p.n}.png", TRAIN) | {"classnames.txt": "\n".join(names)}
        sources.append(lay_out(job.folder / name, files))
    both, *alone = (
        dsclip("evaluate --json", {"model.name": job.model, "eval.zero_shot": each}).json
        for each in (sources, *sources)
    )
    assert [both[f"{name}/zero_shot_top1"] for name in ("fish", "birds")] == [each["zero_shot_top1"] for each in alone]
    assert both["fish/zero_shot_classes"] == 3 and "birds/owl" in both["zero_shot_per_class"]


def test_what_dsclip_writes_keeps_every_caption_and_is_never_taken_for_data(job):
    five = [[f"{start} kite {photo.n}" for start in ("a", "one", "the", "some", "no")] for photo in TRAIN]
    files = {f"{photo.n}.json": json.dumps({"captions": five[photo.n]}) for photo in TRAIN}
    photos, model = (
        lay_out(job.folder / "photos", files | images(lambda p: f"{p.n}.png", TRAIN)),
        {"model.name": job.model},
    )
    before = read(photos)
    dsclip(f"pack {photos}", {"out": photos / "packed"})
    dsclip(f"filter {photos}", model | {"out": photos / "kept", "top": 1})
    dsclip(f"embed {photos}", model | {"out": photos / "index"})
    dsclip(f"check {photos}", model | {"out": photos / "checked"})
    job.train(ds_config(12, 12), data__train=photos, out=photos / "run")
    assert read(photos) == before
    assert sorted(list(captions) for _, *captions in read(photos / "packed")) == sorted(five)
    assert sorted(list(captions) for _, *captions in read(photos / "kept")) == sorted(five)

    pillow_heif.register_heif_opener()
    (job.folder / "IMG_1.HEIC").write_bytes(encoded(image(7).resize((96, 80)), "HEIF", quality=95))
    (hit,) = dsclip(f"search {photos}/index {job.folder}/IMG_1.HEIC --json", {"top": 1}).json["results"]
    assert hit["key"] == "7.png" and hit["score"] > 0.99


def test_all_five_of_flickr8ks_captions_are_read(real_data):
    assert {len(captions) for _, *captions in read(real_data / "flickr8k/train/00000.tar")} == {5}


def _stall_after_one_shard():
    import time

    from dsclip.storage import run_folder

    write = run_folder.write_json
    run_folder.write_json = lambda *arguments: write(*arguments) or time.sleep(60)


def test_an_interrupted_filter_refuses_another_model_of_the_same_name(job):
    model = shutil.copytree(job.model, job.folder / "model")
    flags = {"model.name": model, "out": job.folder / "kept", "top": 0.5, "shard_samples": 4}
    ranks = start(f"filter {job.shard}", flags, before=_stall_after_one_shard)
    wait_until((job.folder / "kept/.unfinished/.progress.json").exists)
    ranks.kill()
    shutil.rmtree(model)
    write_model(model, embed_dim=8)
    start(f"filter {job.shard}", flags).refused("unfinished job")


def _limit_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))


def test_pack_on_a_full_disk_says_so_and_goes_on_later(tmp_path):
    command, flags = f"pack {write_shard(tmp_path / 'a.tar', pairs(200))}", {"out": tmp_path / "out"}
    start(command, flags, before=_limit_files).refused("too large")
    assert dsclip(f"{command} --json", flags).json["samples"] == 200


def _python_data(kind):
    made = pairs(40)
    if kind == "pairs":
        return [(image(n) if n % 2 else np.asarray(image(n)), caption) for n, (_, caption) in enumerate(made)]
    columns = {"image": [{"bytes": png, "path": None} for png, _ in made], "text": [text for _, text in made]}
    return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())


def _fit(words, kind, stop_at=None):
    import dsclip
    from dsclip.cli.parsing import parse
    from dsclip.run.loop import Run

    take = Run._take_step
    Run._take_step = lambda run, batch, number: 1 / 0 if number == stop_at else take(run, batch, number)
    data = _python_data(kind)
    try:
        dsclip.fit(parse("train", words)[0], train=data, val=[(image(n), f"kite {n}") for n in range(50, 58)])
    except ZeroDivisionError:
        return "stopped"


@pytest.mark.parametrize("kind", ["pairs", "datasets"])
def test_pythons_data_trains_as_a_shard_does_and_resumes_exactly(job, kind):
    job.use(pairs(40))
    options = {"steps": 4, "data__augment": True, "data__workers": 1, "save__every": 1}
    expected = job.train(ds_config(16, 8), **options)
    flags = job.flags(ds_config(16, 8), **options)
    del flags["data.train"]
    assert harness.on_ranks(1, _fit, harness.words(flags), kind, 3) == ["stopped"]
    harness.on_ranks(1, _fit, harness.words(flags), kind)
    assert [row["loss"] for row in steps(flags["out"])] == [row["loss"] for row in steps(expected)]
    torch.testing.assert_close(weights(flags["out"] / "model"), weights(expected / "model"), rtol=0, atol=0)
    assert "image_to_text_R@1" in rows(flags["out"])[-1]
