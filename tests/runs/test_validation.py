"""Validation that can be trusted: held out by content, apart from training, and fair to equal captions."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.faults import SlowStore
from support.harness import dsclip, on_ranks
from support.samples import ds_config, pairs, rows, write_shard, write_shards, write_tar
from support.scoring import DEPTHS, stock_embeddings
from support.sources import delimited, lay_out, parquet

from dsclip.config import DataConfig, EvalConfig
from dsclip.data.find.train_eval import open_train_eval_data
from dsclip.dist.comm import Comm, join_ranks
from dsclip.errors import UserError
from dsclip.evaluate import ranking
from dsclip.evaluate.scores import RECALL_NAMES


def sides(*sources, comm=None, fraction=0.25):
    """The images on each side."""
    both = open_train_eval_data(
        DataConfig(list(map(str, sources)), workers=0, val_fraction=fraction), EvalConfig(), comm or Comm()
    )
    return [
        [dataset.read(number).image for number in range(len(dataset))] for dataset in (both.training, both.validation)
    ]


def test_held_out_images_take_their_copies_along_and_stay_where_data_is_added(tmp_path):
    first = write_shards(tmp_path / "first", [70, 50, 80])
    training, validation = sides(first)
    assert sorted(training + validation) == sorted(png for png, _ in pairs(200)) and 30 < len(validation) < 70

    more = pairs(100, 150)  # half are copies, under other names and captions
    table = parquet(tmp_path / "more.parquet", image=[png for png, _ in more], text=["another caption"] * 100)
    new_training, new_validation = map(set, sides(table, first))
    assert new_training.isdisjoint(new_validation) and len(new_training | new_validation) == 250
    assert new_training > set(training) and new_validation > set(validation)
    assert set(sides(first, fraction=0.1)[1]) < set(validation)
    with pytest.raises(UserError, match="holds out none of the 200 images"):
        sides(first, fraction=1e-9)


def _sides_in_short_messages(source):
    from dsclip.data.find import survey

    survey.MESSAGE_CHARACTERS = 20
    comm = join_ranks()
    if comm.rank:  # a slow rank still polls the store when the first one is done
        comm.store = SlowStore(comm.store, 0.02)
    return sides(source, comm=comm)


def test_ranks_share_the_work_and_agree(tmp_path):
    source = write_shards(tmp_path / "shards", [30, 20, 25])
    assert on_ranks(2, _sides_in_short_messages, source) == [sides(source)] * 2


def test_a_run_holds_out_names_overlap_and_scores_each_source(job):
    job.use(pairs(64))
    other = write_shard(job.folder / "other.tar", pairs(30, 100) + pairs(8))
    flags = job.flags(ds_config(lr=0.01), data__val=other, data__val_fraction=0.3)
    training, held_out = sides(job.shard, fraction=0.3)
    shared = len(set(training) & {png for png, _ in pairs(8)})
    said = dsclip("train", flags, world=2).text
    assert said.count("Training skips its copies") == bool(shared) == 1

    row, name = rows(flags["out"])[-1], f"{job.shard.stem}-held-out"
    assert (row["other/val_pictures"], row[f"{name}/val_pictures"]) == (38, len(held_out))
    alone = dsclip(f"evaluate {flags['out']}/model --json", {"data.train": job.shard, "data.val_fraction": 0.3}).json
    for recall in RECALL_NAMES:
        assert row[f"{name}/{recall}"] == alone[recall]
        assert row[recall] == pytest.approx((row[f"other/{recall}"] + alone[recall]) / 2)


def dense_recalls(similarities, right):
    both_ways = ((similarities, right), (similarities.T, right.T))
    tops = ((mask, scores.argsort(stable=True, descending=True)) for scores, mask in both_ways)
    return [mask.gather(1, top[:, :depth]).any(1).float().mean().item() for mask, top in tops for depth in DEPTHS]


def test_an_equal_caption_is_a_hit_and_every_container_scores_alike(job):
    images = [png for png, _ in pairs(24)]
    captions = [[("a red dog", "A  red dog", "a green boat")[n % 3], f"{n} cats in snow"] for n in range(24)]
    each = [(n, caption) for n in range(24) for caption in captions[n]]
    files = {f"{n:02d}.png": png for n, png in enumerate(images)}
    described = files | {f"{n:02d}.json": json.dumps({"captions": captions[n]}) for n in range(24)}
    table = {"metadata.csv": delimited([(f"{n:02d}.png", caption) for n, caption in each])}
    sources = [
        lay_out(job.folder / "folder", described),
        write_tar(job.folder / "shard.tar", described.items()),
        lay_out(job.folder / "table", files | table),
        parquet(job.folder / "rows.parquet", image=[images[n] for n, _ in each], text=[text for _, text in each]),
    ]
    image_embeddings, text_embeddings = stock_embeddings(job.model, images, [caption for _, caption in each])
    similarities = text_embeddings @ image_embeddings.T
    own = torch.tensor([[n == image for image in range(24)] for n, _ in each])
    equal = own | torch.tensor(
        [[k == 0 and (n % 3 == 2) == (m % 3 == 2) for m in range(24)] for n in range(24) for k in (0, 1)]
    )

    found = dsclip(f"evaluate {job.model} --json", {"data.val": sources}, world=2)
    assert "--eval.equal_captions false" in found.text
    for name in ("folder", "shard", "table", "rows"):
        assert [found.json[f"{name}/{recall}"] for recall in RECALL_NAMES] == pytest.approx(
            dense_recalls(similarities, equal)
        )
        assert found.json[f"{name}/val_pictures"] == 24
    published = dsclip(f"evaluate {job.model} --json", {"data.val": sources[1], "eval.equal_captions": False}).json
    assert [published[recall] for recall in RECALL_NAMES] == pytest.approx(dense_recalls(similarities, own))
    assert published["text_to_image_R@1"] < found.json["text_to_image_R@1"]


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 11)), min_size=1, max_size=40))
def test_ranking_by_links_equals_the_dense_one(links):
    torch.manual_seed(len(links))
    links = torch.tensor(links)
    query_ids, queries, candidates = links[:, 0].contiguous(), torch.randn(len(links), 4), torch.randn(12, 4)
    right = torch.zeros(7, 12, dtype=torch.bool).index_put_(tuple(links.T), torch.tensor(True))[query_ids]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "TILE_ELEMENTS", 60)
        found = ranking.hit_rates(queries, query_ids, candidates, torch.arange(12), DEPTHS, Comm(), links)
    assert found == pytest.approx(dense_recalls(queries @ candidates.T, right)[:3])


def test_clip_benchmarks_classes_bring_their_names_and_templates(job):
    members = {}
    for number, (png, _) in enumerate(pairs(24)):
        members |= {f"s{number:02d}.cls": str(number % 4), f"s{number:02d}.png": png}
    described = {
        "classnames.txt": "red\ngreen\nsnow\nboat\n",
        "zeroshot_classification_templates.txt": "a {c}.\n{c} dog",
    }
    root = lay_out(job.folder / "benchmark", described | {"test/nshards.txt": "1", "plain.txt": "a {}.\n{} dog"})
    write_tar(root / "test/0.tar", members.items())
    write_tar(root / "train/0.tar", list(members.items())[:8])
    found = dsclip(f"evaluate {job.model} --json", {"eval.zero_shot": root}).json
    named = {"eval.class_names": root / "classnames.txt", "eval.templates": root / "plain.txt"}
    unpacked = lay_out(job.folder / "unpacked", members)
    assert found == dsclip(f"evaluate {job.model} --json", {"eval.zero_shot": unpacked} | named).json
    assert found["zero_shot_classes"] == 4


def test_check_reads_the_validation_data_too(job):
    validation = lay_out(job.folder / "val", {"0.png": job.pairs[3][0], "1.png": b"x", "2.png": pairs(1, 99)[0][0]})
    lay_out(validation, {"0.txt": "a", "1.txt": "b", "3.png": pairs(1, 98)[0][0], "3.txt": "c"})
    found = dsclip(
        f"check {job.shard} --json", {"model.name": job.model, "data.val": validation, "out": job.folder / "c"}
    )
    assert (found.json["samples"], found.json["shared_images"]) == (32, 1)
    checked = found.json["validation"]
    assert (checked["samples"], checked["bad_samples"], checked["left_out"][0]["count"]) == (3, 1, 1)
    assert [fault["key"] for fault in rows(job.folder / "c", "bad_samples.jsonl")] == ["1.png"]
