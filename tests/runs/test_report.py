"""The report."""

import json
import os
import re
import shutil
import sys
from html.parser import HTMLParser

import pytest
from PIL import Image, ImageColor
from support.harness import ROOT, dsclip, shell, start
from support.samples import VAL_PAIRS, ds_config, rows, write_model, write_shard

from dsclip.evaluate.scores import ranking_key
from dsclip.report.charts import COLOURS, GREY
from dsclip.report.page import page as report_page

HOSTILE = '<script>document.title="run"</script><img src=x onerror="document.title=1"> & "more"'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def report(job):
    job.use([*job.pairs, (b"broken", "a")])
    validation = write_shard(job.folder / "val.tar", [(VAL_PAIRS[0][0], HOSTILE), *VAL_PAIRS[1:]])
    options = {"config": ds_config(lr=0.01), "steps": 3, "data__val": validation, "eval__every": 0}
    runs = [
        job.flags(**options, queue__size=32, seed=seed, out=job.folder / name) for seed, name in enumerate(("a", "<b>"))
    ]
    job.train_many(runs)
    return dsclip("report --json", {"runs": [flags["out"] for flags in runs]}).json["out"]


def check(page):
    assert HOSTILE in page.texts and "dsclip report" in page.texts and any("<b>" in text for text in page.texts)
    assert sum(tag == "svg" for tag, _ in page.tags) >= 9 and all(tag != "script" for tag, _ in page.tags)
    sources = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert sources and all(source.startswith("data:image/jpeg") for source in sources)


def test_the_page_is_self_contained_and_captions_stay_text(report, tmp_path):
    with open(report, encoding="utf-8") as file:
        page = Page(file.read())
    check(page)
    before, end = (row for row in rows(tmp_path / "a") if "loss" not in row)
    best = end if ranking_key(end) > ranking_key(before) else before
    answer = [text for text in page.texts if text.strip()]
    answer = answer[answer.index(f"{tmp_path / 'a'}: Before") :]
    recalls = [f"{row['text_to_image_R@1']:.1%}" for row in (before, best, end)]
    headings = [text.rpartition(": ")[2] for text in answer[:8]]
    assert headings[:3] == ["Before", f"Best, step {best['step']}", "End, step 3"] and headings[6:] == [
        "Chance",
        "Images",
    ]
    assert answer[8:12] == ["text to image, recall at 1", *recalls] and answer[15:17] == ["3.1%", "32"]
    assert answer[answer.index("--seed") :][:3] == ["--seed", "0", "1"] and "--steps" not in answer
    assert any(attributes.get("class") == "missed" for _, attributes in page.tags)
    assert {"at 1", "at 10", "chance", "positives", "negatives", "The queue: how full it is (%)"} <= set(page.texts)
    assert any(name == "polyline" and attributes["stroke"] == GREY for name, attributes in page.tags)
    start(f"report {tmp_path}", {}).refused("has no metrics.jsonl")


def test_a_run_under_way_shows_its_progress_and_its_notices_beside_another(job):
    """The two spell the same batch, rate, length and data in other ways, and differ only in their seeds."""
    job.model = write_model(job.folder / "scratch", weights=False)
    job.use([*job.pairs, (b"broken", "a")])
    options = {"data__val": job.val, "eval__every": 2, "save__every": 1, "save__keep": 9}
    optimizer = {"optimizer": {"type": "SGD", "params": {"lr": "auto"}}}
    first = job.flags(ds_config(32, **optimizer), steps=4, **options)
    spelled = {
        "step__batch": 32,
        "optim__lr": 6.25e-5,
        "temperature__start": 0.07,
        "data__train": f"{job.folder}/./{job.shard.name}",
    }
    second = job.flags(
        ds_config(64, **optimizer, fp16={"enabled": False}), steps=None, epochs=4, seed=1, **options | spelled
    )
    job.train_many([first, second])
    under_way = job.copy_up_to(second["out"], 2)
    kept = [json.dumps(row) for row in rows(under_way) if row["step"] <= 3]
    (under_way / "metrics.jsonl").write_text("\n".join(kept))

    page = Page(report_page([first["out"], under_way]))
    texts = [text for text in page.texts if text.strip()]
    assert "finished at step 4" in texts and "not finished, at step 3 of 4" in texts
    headings = [text.rpartition(": ")[2] for text in texts[texts.index("Scores") + 1 :][:6]]
    assert [text.partition(",")[0] for text in headings] == ["Best", "End", "Best", "Latest", "Chance", "Images"]
    assert sum(text.startswith("A bad sample was replaced") for text in texts) == 2
    assert texts[texts.index("Settings that differ") + 3 : texts.index("Curves")] == ["--seed", "0", "1"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_a_browser_without_a_network_draws_the_plots(report, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    browser = ["chromium", *flags.split(), "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    browser += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    check(Page(shell(*browser, "--dump-dom", f"file://{report}")))
    shell(*browser, f"--screenshot={tmp_path / 'page.png'}", "--window-size=1300,900", f"file://{report}")
    colours = {colour: count for count, colour in Image.open(tmp_path / "page.png").convert("RGB").getcolors(2**24)}
    assert colours[ImageColor.getrgb(COLOURS[1])] > 1000


def write_long_run(folder, steps):
    """The stored run's first row for each step, with one spike, and a bad sample a step."""
    first = rows(ROOT / "tests/stored/format-1/run")[0]
    line = json.dumps(first | {"step": "%d", "samples": "%d", "loss": "%d", "bad_samples": 1}).replace('"%d"', "%d")
    with (folder / "metrics.jsonl").open("w") as file:
        file.writelines(line % (n, 8 * n, 77 if n == steps // 3 else 2) + "\n" for n in range(1, steps + 1))
    fault = '{"step": %d, "source": "a.tar", "key": "%d", "cause": "the caption is empty"}\n'
    with (folder / "bad_samples.jsonl").open("w") as file:
        file.writelines(fault % (n, n) for n in range(1, steps + 1))


def test_a_long_run_takes_little_memory_and_keeps_its_spikes(tmp_path):
    """DSCLIP_REPORT_STEPS=1000000 gives the figure in the docs. Fewer steps get their part of its 0.5 GiB."""
    count = int(os.environ.get("DSCLIP_REPORT_STEPS", 50_000))
    write_long_run(tmp_path, count)
    script = "import sys; from dsclip.cli.main import main; main(sys.argv[1:]); print(open('/proc/self/status').read())"
    status = shell(sys.executable, "-c", script, "report", tmp_path)
    peak_mib = int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) / 1024
    print(f"{count:,} steps: {peak_mib:.0f} MiB")
    assert peak_mib < 100 + 400 * count / 10**6
    page = Page((tmp_path / "report.html").read_text())
    assert {f"step {count:,}", f"{count:,}", "80"} <= set(page.texts)  # the loss's axis reaches the spike
    assert any(f"{count:,} bad samples" in text for text in page.texts)
