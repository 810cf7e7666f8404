"""Recall and zero-shot accuracy equal open_clip's own."""

import json

import open_clip
import pytest
import reference
import torch
from harness import dsclip, start
from samples import ds_config, pairs, rows, write_tar
from test_objective import unit

from dsclip.config import EvalConfig
from dsclip.data import classes
from dsclip.data.images import open_image
from dsclip.errors import UserError
from dsclip.evaluate.ranking import hit_rates
from dsclip.planner.trace import trace_peak
from dsclip.utils.comm import Comm

pytestmark = pytest.mark.cuda

DEPTHS = (1, 5, 10)


@torch.no_grad()
def stock_embeddings(model, images, captions):
    clip, transform, tokenizer = reference.load(model)
    return reference.embed(clip.eval(), torch.stack([transform(open_image(p)) for p in images]), tokenizer(captions))


@pytest.mark.parametrize("world", [1, 3])
def test_recall_equals_open_clips(job, world):
    from open_clip_train.metrics import get_clip_metrics

    job.use(pairs(50))
    out = job.train(ds_config(optimizer=None), steps=6, optim__lr=3e-3, data__val=job.shard)
    found = dsclip(f"evaluate {out}/model --json", {"data.val": job.shard, "chunk": 7}, world=world).json
    expected = get_clip_metrics(*stock_embeddings(out / "model", *zip(*job.pairs, strict=True)), torch.tensor(1.0))
    for name in (f"{way}_R@{depth}" for way in ("text_to_image", "image_to_text") for depth in DEPTHS):
        assert found[name] == rows(out)[-1][name] == pytest.approx(float(expected[name]))


def test_several_captions_a_image_and_a_bad_sample(job):
    images, captions = [png for png, _ in pairs(21)], [caption for _, caption in pairs(63)]
    members = [(f"{n}.png", png) for n, png in enumerate(images)] + [("bad.png", b"x"), ("bad.txt", "a")]
    members += [(f"{n}.json", json.dumps({"captions": captions[3 * n : 3 * n + 3]})) for n in range(21)]
    shard = write_tar(job.folder / "several.tar", members)
    found = dsclip(f"evaluate {job.model} --json", {"data.val": shard}, world=2).json
    images, texts = stock_embeddings(job.model, images, captions)
    scores, right = texts @ images.T, torch.arange(63)[:, None] // 3 == torch.arange(21)
    for way, (s, r) in {"text_to_image": (scores, right), "image_to_text": (scores.T, right.T)}.items():
        expected = [r.gather(1, s.topk(depth).indices).any(1).float().mean().item() for depth in DEPTHS]
        assert [found[f"{way}_R@{depth}"] for depth in DEPTHS] == pytest.approx(expected)
    assert (found["val_pictures"], found["val_bad_samples"]) == (21, 1)


def test_zero_shot_on_folders_and_shards_equals_open_clips(job):
    from open_clip_train.eval_utils import accuracy

    names, images = ["big dog", "boat", "cats", "green", "red", "snow", "two"], [png for png, _ in pairs(42)]
    targets = torch.arange(42) % 7
    for number, png in enumerate(images):
        folder = job.folder / "classes" / names[number % 7].replace(" ", "_")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.PNG").write_bytes(png)
    members = [member for n, png in enumerate(images) for member in ((f"{n}.png", png), (f"{n}.cls", str(n % 7)))]
    shard = write_tar(job.folder / "labelled.tar", members)
    (job.folder / "names.txt").write_text("\r\n\r\n".join(names), "utf-16")
    (job.folder / "templates.txt").write_text("a {}\n{} on a beach\n")

    clip, _, tokenizer = reference.load(job.model)
    weights = open_clip.build_zero_shot_classifier(clip, tokenizer, names, ["a {}", "{} on a beach"])
    expected = [hits / 42 for hits in accuracy(stock_embeddings(job.model, images, "")[0] @ weights, targets, (1, 5))]
    flags = {"model.name": job.model, "eval.templates": job.folder / "templates.txt"}
    for source, listed, world in ((job.folder / "classes", None, 1), (shard, job.folder / "names.txt", 2)):
        found = dsclip(
            "evaluate --json", flags | {"eval.zero_shot": source, "eval.class_names": listed}, world=world
        ).json
        assert [found["zero_shot_top1"], found["zero_shot_top5"]] == pytest.approx(expected)
        assert found["zero_shot_classes"] == 7
    start("train", job.flags(eval__zero_shot=shard)).refused("--eval.class_names")


def test_imagenets_names_and_templates_are_built_in():
    config = EvalConfig(class_names="ImageNet")
    names, class_of = classes.match([f"n{number:08d}" for number in range(1000)], classes.given_names(config, "utf-8"))
    assert (names[class_of["n00000001"]], len(classes.templates(config, "utf-8"))) == ("goldfish", 80)


@pytest.mark.parametrize(
    ("labels", "names", "message"),
    [
        (["1", "2"], ["a", "b"], "count from 0"),
        (["x", "y"], ["a"], "2 labels and 1"),
        (["a", "b"], ["b", "c"], "would pair"),
        (["photos"], None, "only class would be photos"),
        (["Train", "test"], None, "one folder for each class"),
    ],
)
def test_class_names_that_do_not_fit_are_refused(labels, names, message):
    with pytest.raises(UserError, match=message):
        classes.match(labels, names)


def test_ranking_equals_the_dense_one_and_needs_little_memory(monkeypatch):
    torch.manual_seed(0)
    ids, images = torch.arange(100_000), unit(100_000, 8)
    texts = images + 0.3 * unit(100_000, 8)
    assert trace_peak(lambda: hit_rates(texts[:2000], ids[:2000], images, ids, DEPTHS, Comm())) < 2**27
    monkeypatch.setattr("dsclip.evaluate.ranking.TILE_ELEMENTS", 70_000)
    ids, images, texts = ids[:1000], images[:1000], texts[:1000]
    dense = [((texts @ images.T).topk(depth).indices == ids[:, None]).sum().item() / 1000 for depth in DEPTHS]
    assert hit_rates(texts, ids, images, ids, DEPTHS, Comm()) == dense
    assert hit_rates(texts, ids, 0 * images, ids, DEPTHS, Comm()) == [0.001, 0.005, 0.01]
