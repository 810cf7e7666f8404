"""check, pack and filter."""

import json
import time

import pytest
import torch
import webdataset
from PIL import Image
from support import reference
from support.harness import dsclip, start, wait_until, words
from support.samples import encoded, image, pairs, rows, write_shard
from support.sources import read

from dsclip.cli import filter as filter_command
from dsclip.cli import pack
from dsclip.cli.parsing import parse
from dsclip.data.images import open_image
from dsclip.errors import UserError


def test_check_reports_what_training_would_meet(job):
    job.use(
        [*pairs(20), (pairs(1)[0][0], "long " * 30), (b"broken", "a"), (encoded(image(99, (8, 9))), pairs(1)[0][1])]
    )
    flags = {"model.name": job.model, "out": job.folder / "check"}
    found = dsclip(f"check {job.shard} --json", flags).json
    counts = ("samples", "bad_samples", "duplicate_pictures", "duplicate_captions", "truncated_captions")
    assert [found[name] for name in counts] == [23, 1, 1, 1, 1]
    assert (found["shorter_side"]["least"], found["small_pictures"], found["caption_tokens"]["most"]) == (8, 1, 32)
    assert rows(flags["out"], "bad_samples.jsonl")[0]["key"] == "00021"
    assert len(Image.open(found["contact_sheet"]).getcolors(2**24)) > 1000
    job.use([(b"broken", "a")] * 10 + pairs(3))
    start(f"check {job.shard}", flags).refused("Training would stop")


def test_check_finds_near_duplicates_and_the_pairs_that_fit_worst(job):
    smaller = encoded(image(3, (96, 80)).resize((48, 40)), "JPEG", quality=90)
    job.use(
        [*((encoded(image(n, (96, 80))), caption) for n, (_, caption) in enumerate(pairs(12))), (smaller, "<i>copy")]
    )
    flags = {"model.name": job.model, "out": job.folder / "check", "worst": 13, "data.workers": 0}
    found = dsclip(f"check {job.shard} --json", flags).json
    (group,) = rows(flags["out"], "near_duplicates.jsonl")
    assert found["near_duplicates"] == 1 and [sample["key"] for sample in group["samples"]] == ["00003", "00012"]
    clip, transform, tokenizer = reference.load(job.model)
    pixels = torch.stack([transform(open_image(data).convert("RGB")) for data, _ in job.pairs])
    images, texts = reference.embed(clip, pixels, tokenizer([caption for _, caption in job.pairs]))
    scores, order = (images * texts).sum(1).sort()
    assert [int(pair["key"]) for pair in found["worst_pairs"]] == order.tolist()
    assert [pair["score"] for pair in found["worst_pairs"]] == pytest.approx(scores.tolist(), abs=0.01)
    page = (flags["out"] / "contact_sheet.html").read_text()
    assert [part.count("<img") for part in page.split("<h2")[1:]] == [13, 2, 13] and "<i>" not in page


def test_pack_shuffles_resizes_and_counts(tmp_path):
    samples = [(encoded(image(number, (90, 60))), f"caption {number}") for number in range(25)]
    source, out = write_shard(tmp_path / "source.tar", [*samples, (b"broken", "a")]), tmp_path / "packed"
    flags = {"out": out, "size": 20, "shard_samples": 10, "data.workers": 2}
    assert dsclip(f"pack {source} --json", flags).json["bad_samples"] == 1
    packed, captions = read(out), [caption for _, caption in samples]
    assert [c for _, c in packed] != captions and sorted(c for _, c in packed) == sorted(captions)
    assert {open_image(jpeg).size for jpeg, _ in packed} == {(30, 20)}
    sizes = json.loads((out / "sizes.json").read_text())
    assert sizes == {name: len(list(webdataset.WebDataset(str(out / name), shardshuffle=False))) for name in sizes}
    start(f"pack {source}", flags).refused("is not empty")


def _slow_images():
    from dsclip.cli import pack

    downscaled_jpeg = pack.downscaled_jpeg
    pack.downscaled_jpeg = lambda *arguments: time.sleep(0.03) or downscaled_jpeg(*arguments)


def test_an_interrupted_pack_shows_no_shard_and_goes_on(tmp_path):
    command, flags = f"pack {write_shard(tmp_path / 'a.tar', pairs(200))}", {"shard_samples": 20}
    ranks = start(command, flags | {"out": tmp_path / "broken"}, before=_slow_images)
    wait_until((tmp_path / "broken/.unfinished/00001.tar").exists)
    ranks.kill()
    assert not list(tmp_path.glob("broken/*.tar"))
    for name in ("broken", "whole"):
        dsclip(command, flags | {"out": tmp_path / name})
    broken, whole = ({p.name: p.read_bytes() for p in (tmp_path / name).iterdir()} for name in ("broken", "whole"))
    assert broken == whole and len(whole) == 12


def test_filter_keeps_the_pairs_that_open_clip_scores_highest(job):
    clip, transform, tokenizer = reference.load(job.model)
    pixels = torch.stack([transform(open_image(png)) for png, _ in job.pairs])
    scores = torch.mul(*reference.embed(clip, pixels, tokenizer([caption for _, caption in job.pairs]))).sum(1)
    best, cut = sorted(scores.topk(8).indices.tolist()), scores.topk(9).values[-2:].mean().item()
    for name, value in (("top", 0.25), ("threshold", cut)):
        out = job.folder / name
        found = dsclip(f"filter {job.shard} --json", {"model.name": job.model, "out": out, name: value}).json
        assert read(out) == [job.pairs[number] for number in best] and sum(found["histogram"]["counts"]) == 32
    assert [row["score"] for row in rows(out, "scores.jsonl")] == pytest.approx(scores.tolist(), abs=1e-5)
    assert (out / "histogram.svg").read_text().startswith("<svg")
    flags = {"model.name": "dsclip-small", "out": job.folder / "none", "top": 1}
    start(f"filter {job.shard}", flags).refused("no trained weights")


def test_check_groups_missing_images_and_shows_where_it_looked(job):
    table = job.folder / "bare.csv"
    table.write_text("image,caption\n" + "".join(f"{number}.jpg,a dog\n" for number in range(12)))
    start(f"check {table}", {"model.name": job.model}).refused("no image that was found, such as 0.jpg")
    (job.folder / "8.jpg").write_bytes(job.pairs[0][0])
    start(f"check {table}", {"model.name": job.model}).refused("11 x the image is missing", str(job.folder / "0.jpg"))


def test_pack_and_filter_hide_no_loss_that_training_would_stop_on(tmp_path, model):
    shard = write_shard(tmp_path / "val.tar", pairs(12) + [(b"broken", "a dog")] * 12)
    for command, flags in ((pack, {}), (filter_command, {"model.name": model, "top": 1})):
        name = command.__name__.rpartition(".")[2]
        given = [str(shard), *words(flags | {"out": tmp_path / name, "data.workers": 0})]
        with pytest.raises(UserError, match="12 of the 24 samples cannot be read"):
            command.run(parse(name, given)[0])
        assert not list((tmp_path / name).glob("*.tar"))
        assert command.run(parse(name, [*given, "--data.max_bad_share", "0.6"])[0])["samples"] == 12


def test_check_fails_data_from_which_nothing_can_be_learnt(job):
    job.use([(png, "a product photo from the spring catalogue") for png, _ in pairs(16)])
    flags = {"model.name": job.model, "out": job.folder / "check", "worst": 0, "data.workers": 0}
    start(f"check {job.shard}", flags).refused("cannot learn from this data", "did not pass")
