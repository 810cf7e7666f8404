"""`dsclip embed`, `dsclip search` and `dsclip.load`."""

import io
import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from support import reference
from support.harness import dsclip, simulate_gpu, start
from support.samples import WORDS, contents, image, rows, write_model
from support.shop import assert_same_index, embed, killed_after_pieces, write_shop

from dsclip import UserError, open_index
from dsclip.storage import embedding_store


def test_a_collection_is_stored_after_an_interruption_and_searched(job):
    photos, index = job.folder / "photos", job.folder / "index"
    (photos / "test").mkdir(parents=True)
    for number, (png, caption) in enumerate(job.pairs[:20]):
        (photos / f"{number:02d}.png").write_bytes(png if number != 7 else b"broken")
        if number % 2:
            (photos / f"{number:02d}.txt").write_text(f"<i>{caption}")
    (photos / "test/20.png").write_bytes(job.pairs[20][0])
    model = shutil.copytree(job.model, job.folder / "model")
    flags = {"model.name": "model", "out": "index", "data.workers": 0}
    start("embed photos", flags, before=partial(killed_after_pieces, 1), cwd=job.folder).wait()
    start(f"search {index} dog", {}).refused("is not finished")
    counts = dsclip("embed photos --json", flags, world=2, before=killed_after_pieces, cwd=job.folder).json
    assert [counts[name] for name in ("images", "captions", "bad_samples", "encoded_images")] == [20, 9, 1, 13]

    clip, transform, tokenizer = reference.load(job.model)
    pixels = torch.stack([transform(Image.open(io.BytesIO(png))) for png, _ in job.pairs[:21]])
    images, texts = (
        side.detach().numpy() for side in reference.embed(clip, pixels, tokenizer([f"<i>{job.pairs[1][1]}", "red dog"]))
    )
    images[7] = 0
    np.testing.assert_allclose(np.load(index / "images.npy"), images, atol=1e-5)
    np.testing.assert_allclose(
        np.load(index / "texts.npy")[np.load(index / "caption_starts.npy")[1]], texts[0], atol=1e-5
    )

    hits = dsclip(f"search {index} red dog --json", {"top": 30, "sheet": job.folder / "hits.html"}).json["results"]
    ranking = [row for row in np.argsort(-images @ texts[1]) if row != 7]
    assert [hit["key"][-6:] for hit in hits] == [f"{row:02d}.png" for row in ranking]
    assert [hit["score"] for hit in hits] == pytest.approx((images @ texts[1])[ranking], abs=1e-5)
    page = (job.folder / "hits.html").read_text()
    assert page.count("<img") == 20 and "<i>" not in page and "&lt;i&gt;" in page
    best = dsclip(f"search {index} {photos / '03.png'} --json", {}, before=simulate_gpu).json["results"][0]
    assert best["key"] == "03.png" and best["score"] == pytest.approx(1, abs=1e-5)

    write_model(model)  # which moves its gains again
    start(f"search {index} dog", {}).refused("is not the model that made")
    start("embed photos", flags, cwd=job.folder).refused("another model")
    dsclip(f"search {index} dog", {"model": job.model})
    assert json.loads((index / "embeddings.json").read_text())["format"] == embedding_store.FORMAT


def test_embedding_on_the_gpu_takes_smaller_chunks_when_memory_runs_out(job):
    flags = {"model.name": job.model, "data.train": job.shard, "data.workers": 0, "precision": "fp32"}
    for name, before in (("cpu", None), ("gpu", partial(simulate_gpu, fails_above=3.6 / 1024))):
        dsclip("embed", flags | {"out": job.folder / name}, before=before)
    np.testing.assert_allclose(*(np.load(job.folder / name / "images.npy") for name in ("cpu", "gpu")), atol=1e-5)


def test_the_index_follows_its_collection(tmp_path, model):
    table, index = write_shop(tmp_path, range(30)), tmp_path / "index"
    embed(table, model, index)
    opened = open_index(index)
    assert opened.search(image(4), 1)[0]["columns"] == {
        "sku": "00004",
        "title": f"{WORDS[4]} 4",
        "price": "<b>4.50",
        "cost": "secret-4",
    }

    # 30 is new and comes first, 4 is gone, 5 has another photograph, 6 another title and 7 another price.
    write_shop(tmp_path, [30, *range(4), *range(5, 30)], photo_of={5: 99})
    table.write_text(table.read_text().replace("two 6", "snow boat").replace("<b>7.50", "9"))
    counts = embed(table, model, index)
    assert [counts[name] for name in ("images", "encoded_images", "encoded_captions", "dropped_images")] == [
        30,
        2,
        2,
        2,
    ]
    embed(table, model, tmp_path / "fresh")
    assert_same_index(index, tmp_path / "fresh")
    by_text, *by_image = opened.search_many(
        ["red dog", image(30), tmp_path / "photos/7.png", np.asarray(image(99))], 40
    )
    assert {hit["columns"]["sku"] for hit in by_text} == {f"{number:05d}" for number in range(31) if number != 4}
    assert [hits[0]["columns"]["price"] for hits in by_image] == ["<b>30.50", "9", "<b>5.50"]
    assert embed(table, model, index)["encoded_images"] == 0
    with pytest.raises(UserError, match="For one, use search"):
        opened.search_many(np.asarray(image(99)))


def test_what_another_model_left_hidden_in_an_emptied_folder_is_not_used(tmp_path, model):
    table, index = write_shop(tmp_path, range(12)), tmp_path / "index"
    flags = {"model.name": model, "out": index, "data.workers": 0}
    start(f"embed {table}", flags, before=partial(killed_after_pieces, 1)).wait()
    assert list(index.glob(".work/*.npy"))
    (index / "embeddings.json").unlink()
    other = write_model(shutil.copytree(model, tmp_path / "other"))
    for out in (index, tmp_path / "fresh"):
        embed(table, other, out)
    assert_same_index(index, tmp_path / "fresh")


def test_a_mistake_empties_no_index(tmp_path, model):
    table, index = write_shop(tmp_path / "shop", range(30)), tmp_path / "index"
    embed(table, model, index)
    before, other = contents(index), write_shop(tmp_path / "other", range(40, 70))

    def refused(phrase, *given):
        with pytest.raises(UserError, match=phrase):
            embed(*given)
        assert {path: path.read_bytes() for path in before} == before

    refused("another source", other, model, index)
    refused("another source", f"{table}::ignore=1*.png", model, index)
    refused("another model", table, write_model(shutil.copytree(model, tmp_path / "model")), index)
    refused("is not empty", table, model, tmp_path / "other")
    write_shop(tmp_path / "shop", range(5))
    refused("would lose 25 of its 30 images", table, model, index)
    assert embed(other, model, index, accept_changes=True)["dropped_images"] == 30


def test_many_queries_share_a_load_and_a_page_shows_only_the_named_columns(tmp_path, model):
    embed(write_shop(tmp_path, range(12)), model, tmp_path / "index")
    (tmp_path / "queries.txt").write_text("\ufeff<i>red dog\r\n\r\n photos/3.png \r\n")
    flags = {"queries": tmp_path / "queries.txt", "columns": "Price", "top": 2, "sheet": tmp_path / "hits.html"}
    first, second = dsclip(f"search {tmp_path / 'index'} --json", flags).json["queries"]
    alone = open_index(tmp_path / "index").search("<i>red dog", 2)
    assert first == {
        "query": "<i>red dog",
        "results": [hit | {"score": pytest.approx(hit["score"], abs=1e-5)} for hit in alone],
    }
    assert second["results"][0]["columns"]["sku"] == "00003"
    page = (tmp_path / "hits.html").read_text()
    assert page.count("<img") == 4 and "price: &lt;b&gt;3.50" in page
    assert not any(text in page for text in ("<b>", "<i>", "secret", "sku", f"{WORDS[3]} 3", str(tmp_path)))
    start(f"search {tmp_path / 'index'} dog", {"columns": "prize"}).refused(
        "no column 'prize'", "sku, title, price, cost"
    )


def test_an_update_that_loses_a_part_of_the_images_stops(tmp_path, model):
    table, index = write_shop(tmp_path, range(40)), tmp_path / "index"
    embed(table, model, index)
    write_shop(tmp_path, range(40), photo_of={number: 100 + number for number in range(30)})
    assert embed(table, model, index)["dropped_images"] == 30  # each has a new photograph, so none is lost
    write_shop(tmp_path, range(12, 52), photo_of={number: 100 + number for number in range(30)})
    with pytest.raises(UserError, match="would lose 12 of its 40 images"):
        embed(table, model, index)
    for number in range(12, 24):
        (tmp_path / f"photos/{number}.png").unlink()
    with pytest.raises(UserError, match="12 of the 40 samples cannot be read"):
        embed(table, model, tmp_path / "new")
    assert embed(table, model, tmp_path / "new", max_bad_share=0.5)["encoded_images"] == 0
    assert embed(table, model, tmp_path / "new")["images"] == 28


def test_an_update_stores_no_more_columns_than_the_index_had(tmp_path, model):
    table, index = write_shop(tmp_path, range(4)), tmp_path / "index"

    def stored(columns=None):
        embed(table, model, index, columns)
        return set(rows(index, "samples.jsonl")[0].get("columns", ()))

    assert stored("none") == set()
    manifest = json.loads((index / "embeddings.json").read_text())
    del manifest["columns"]
    (index / "embeddings.json").write_text(json.dumps(manifest | {"format": 1}))  # as 7e8674d wrote it
    assert stored() == stored() == set()
    assert stored(["Price", "sku"]) == stored() == {"price", "sku"}
    assert stored("all") == stored() == {"sku", "title", "price", "cost"}
    with pytest.raises(UserError, match="Did you mean price"):
        stored("prize")
