"""No score counts an image that was trained on, however the data to score on is given."""

import io
import json
import math
import random
import shutil

import pytest
import torch
from PIL import Image
from support.harness import dsclip, start
from support.samples import ds_config, encoded, image, pairs, rows, steps, write_shard
from support.sources import delimited, lay_out

from dsclip.evaluate.ranking import chance_of_hit
from dsclip.evaluate.scores import best_evaluation_index

NAMES = ("dog", "cats", "boat", "snow")


def altered(data, turn=0):
    """Resized, or encoded again, or both."""
    original = Image.open(io.BytesIO(data))
    scale = (1, 0.6, 2.5)[turn % 3]
    resized = original.resize((round(original.width * scale), round(original.height * scale)))
    return encoded(resized, "JPEG", quality=70)


def test_with_arbitrary_labels_every_way_to_validate_stays_at_chance(job):
    rng = random.Random(0)
    files = {f"{rng.choice(NAMES)}/{n}.png": encoded(image(n, (64, 64), cells=8)) for n in range(160)}
    trained = dict(list(files.items())[:100])
    both = lay_out(job.folder / "both", files | {f"{name}.jpg": altered(data) for name, data in trained.items()})
    train = lay_out(job.folder / "train-only", trained)
    copies = lay_out(job.folder / "copies", {name: altered(data, n) for n, (name, data) in enumerate(files.items())})
    table = job.folder / "table.csv"
    table.write_text(delimited([(f"both/{name}", name.split("/")[0]) for name in files], ("image", "label")))
    ways = [
        {"data__train": both, "eval__zero_shot": both, "data__val": both},
        {"data__train": both, "eval__zero_shot": both, "data__val_fraction": 0.5},
        {"data__train": table, "eval__zero_shot": shutil.copytree(both, job.folder / "again")},
        {"data__train": train, "eval__zero_shot": copies, "data__val": copies},
    ]
    config, options = (
        ds_config(32, 16, optimizer=None),
        {"steps": 120, "optim__lr": 7e-4, "optim__warmup": 20, "save__keep": 0},
    )
    runs = [job.flags(config, eval__every=0, **options, **way) for way in ways]
    job.train_many(runs)
    runs.append({"out": job.train(config, 2, eval__every=0, **options, **ways[-1])})
    for flags in runs:
        scores = rows(flags["out"])[-1]
        for name, count in (("zero_shot_top1", "zero_shot_images"), ("image_to_text_R@1", "val_pictures")):
            if name in scores:
                noise = 3 * math.sqrt(0.25 * 0.75 / scores[count])
                assert scores[name] <= 0.25 + noise < 0.7, flags
    assert [rows(flags["out"])[-1]["zero_shot_images"] for flags in runs[-2:]] == [80, 80]

    out = runs[-1]["out"]
    assert len(rows(out, "overlap.jsonl")) == 80
    assert dsclip(f"evaluate {out}/model --json", {"eval.zero_shot": copies}).json["zero_shot_images"] == 80
    unaware = shutil.copytree(out / "model", job.folder / "unaware")
    assert dsclip(f"evaluate {unaware} --json", {"eval.zero_shot": train}).json["zero_shot_top1"] > 0.7


def test_a_set_for_both_is_split_once_and_for_all(job):
    job.use(pairs(40))
    out = job.train(data__val=job.shard)
    record = json.loads((out / "run.json").read_text())
    assert record["summary"]["data"].startswith("32 samples") and rows(out)[-1]["val_pictures"] == 8
    both = {"data.train": job.shard, "data.val": job.shard}
    assert dsclip(f"evaluate {out}/model --json", both).json["val_pictures"] == 8
    (out / "overlap.jsonl").unlink()  # the scores do not rest on this list
    job.train(out=out, steps=2, data__val=job.shard)
    assert len({(row["scored_on"], row["val_pictures"]) for row in rows(out) if "scored_on" in row}) == 1
    job.train(out=out, steps=3, data__val=job.val)
    assert "32 samples" in job.last.text and "resuming" in job.last.text

    on_all = job.train()
    job.train(out=on_all, steps=2, data__val=job.shard)
    assert "gets no score" in job.last.text and all("loss" in row for row in rows(on_all))


def test_a_set_of_altered_copies_is_split_too(job):
    job.use([(encoded(image(n, (64, 64))), f"kite {n}") for n in range(40)])
    copies = write_shard(job.folder / "copies.tar", [(altered(png), caption) for png, caption in job.pairs])
    assert rows(job.train(data__val=copies))[-1]["val_pictures"] == 8 and "32 samples" in job.last.text
    start(
        "train",
        job.flags(
            data__train=write_shard(job.folder / "one.tar", job.pairs[:1] * 9),
            data__val=write_shard(job.folder / "same.tar", job.pairs[:1]),
        ),
    ).refused("Every image of")


def test_images_that_were_trained_on_before_anything_was_scored_do_not_count_later(job):
    out = job.train()
    start(f"evaluate {out}/model", {"data.val": job.shard}).refused("trained on every one")
    copies = [(altered(png), caption) for png, caption in job.pairs[:30]]
    mixed = write_shard(job.folder / "mixed.tar", copies + pairs(40, 500))
    assert dsclip(f"evaluate {out}/model --json", {"data.val": mixed}).json["val_pictures"] == 40
    foreign = {"data.train": job.shard, "data.val": mixed}
    assert dsclip(f"evaluate {job.model} --json", foreign).json["val_pictures"] == 40
    job.train(out=out, steps=2, data__val=mixed)
    assert [row["step"] for row in rows(out, "overlap.jsonl")] == [1] * 30
    assert rows(out)[-1]["val_pictures"] == 40 and steps(out)[-1]["skipped_copies"] == 0


def test_a_run_knows_its_own_sources_from_any_folder(job):
    """Scored on the table that it was trained on, it takes the images that it held out."""
    lay_out(job.folder, {f"{n}.png": png for n, (png, _) in enumerate(job.pairs)})
    table = job.folder / "table.csv"
    table.write_text(delimited([(f"{n}.png", caption) for n, (_, caption) in enumerate(job.pairs)]))
    flags = job.flags(data__train="table.csv", data__val_fraction=0.3)
    dsclip("train", flags, cwd=job.folder)
    found, own = dsclip(f"evaluate {flags['out']}/model --json", {"data.val": table}).json, rows(flags["out"])[-1]
    assert found == {name: own[name] for name in found} and 3 < found["val_pictures"] < 16


def test_the_limit_on_bad_samples_holds_for_what_is_scored(job):
    cut_off = [(png[:-60] if n >= 5 else png, caption) for n, (png, caption) in enumerate(pairs(40, 500))]
    val = write_shard(job.folder / "cut.tar", cut_off)
    flags = job.flags(data__val=val)
    start("train", flags).refused("35 of the 40 samples", "--data.max_bad_share")
    assert not flags["out"].exists()
    start(f"evaluate {job.model}", {"data.val": val}).refused("35 of the 40 samples")
    allowed = {"data.val": val, "data.max_bad_share": 0.9}
    assert dsclip(f"evaluate {job.model} --json", allowed).json["val_pictures"] == 5


def test_a_score_stands_beside_its_chance_and_its_count(job):
    found = dsclip(f"evaluate {job.model} --json", {"data.val": write_shard(job.folder / "five.tar", pairs(5))})
    assert [found.json[f"text_to_image_R@{depth}_chance"] for depth in (1, 5, 10)] == pytest.approx([0.2, 1, 1])
    assert "among 5 images" in found.text and "(chance 20.0% 100.0% 100.0%)" in found.text
    assert chance_of_hit(torch.tensor([5]), 50, 10) == pytest.approx(1 - math.comb(45, 10) / math.comb(50, 10))


def test_the_loss_breaks_a_tie():
    tied = [{"zero_shot_top1": 1.0, "zero_shot_loss": loss} for loss in (0.4, 0.1, 0.2)]
    assert best_evaluation_index([*tied, {"zero_shot_top1": 0.9, "zero_shot_loss": 0.01}]) == 1
