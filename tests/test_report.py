"""The report, and the JSON's own monitors."""

import os
import shutil
from html.parser import HTMLParser

import pytest
from harness import dsclip, shell, start
from PIL import Image, ImageColor
from samples import ds_config, steps

from dsclip.report.charts import COLOURS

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
    job.use([(job.pairs[0][0], HOSTILE), *job.pairs[1:], (b"broken", "a")])
    runs = [job.flags(ds_config(lr=0.01), steps=3, data__val=job.shard, out=job.folder / name) for name in ("a", "<b>")]
    job.train_many(runs)
    return dsclip("report --json", {"runs": [flags["out"] for flags in runs]}).json["out"]


def check(page):
    assert HOSTILE in page.texts and "dsclip report" in page.texts and any("<b>" in text for text in page.texts)
    assert sum(tag == "svg" for tag, _ in page.tags) >= 9 and all(tag != "script" for tag, _ in page.tags)
    sources = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert sources and all(source.startswith("data:image/jpeg") for source in sources)


def test_the_page_is_self_contained_and_captions_stay_text(report, tmp_path):
    with open(report, encoding="utf-8") as file:
        check(Page(file.read()))
    start(f"report {tmp_path}", {}).refused("has no metrics.jsonl")


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_a_browser_without_a_network_draws_the_plots(report, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    browser = ["chromium", *flags.split(), "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    browser += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    check(Page(shell(*browser, "--dump-dom", f"file://{report}")))
    shell(*browser, f"--screenshot={tmp_path / 'page.png'}", "--window-size=1300,900", f"file://{report}")
    colours = {colour: count for count, colour in Image.open(tmp_path / "page.png").convert("RGB").getcolors(2**24)}
    assert colours[ImageColor.getrgb(COLOURS[1])] > 1000


def test_monitors_get_the_real_loss(job):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    block = {"enabled": True, "output_path": str(job.folder / "logs"), "job_name": "a"}
    losses = [row["loss"] for row in steps(job.train(ds_config(tensorboard=block, csv_monitor=block), 2, steps=3))]
    lines = (job.folder / "logs/a/Train_loss.csv").read_text().split()
    assert [float(line.split(",")[1]) for line in lines[1:]] == losses
    events = EventAccumulator(str(job.folder / "logs/a")).Reload().Scalars("Train/loss")
    assert [event.value for event in events] == pytest.approx(losses)
