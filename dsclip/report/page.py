"""The page. Every piece of text from a run's records passes through `_tag`, which keeps it text."""

import itertools
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from dsclip.report.charts import COLOURS, DASHES, Line, line_chart
from dsclip.report.record import Record
from dsclip.utils.console import GIB, counted

# A chart's title, its metrics, and the factor on them.
_CHARTS: list[tuple[str, tuple[str, ...], float]] = [
    ("Loss", ("loss",), 1),
    ("Learning rate", ("lr",), 1),
    ("Logit scale (1 / temperature)", ("logit_scale",), 1),
    ("Text to image: recall at 10, 5 and 1 (%)", tuple(f"text_to_image_R@{k}" for k in (10, 5, 1)), 100),
    ("Image to text: recall at 10, 5 and 1 (%)", tuple(f"image_to_text_R@{k}" for k in (10, 5, 1)), 100),
    ("Zero-shot top-5 and top-1 (%)", ("zero_shot_top5", "zero_shot_top1"), 100),
    ("Similarity of positives and negatives", ("positive_similarity", "negative_similarity"), 1),
    ("Gradient norm", ("grad_norm",), 1),
    ("Speed (pairs per second)", ("pairs_per_second",), 1),
    ("Peak memory (GiB)", ("peak_memory_bytes",), 1 / GIB),
    ("Bad samples, truncated captions, filtered pairs", ("bad_samples", "truncated_captions", "filtered_pairs"), 1),
]
_TOTALS = {
    "skipped": "skipped step",
    "bad_samples": "bad sample",
    "truncated_captions": "truncated caption",
    "filtered_pairs": "filtered pair",
}
TITLE = "<title>dsclip report</title>"
_HEAD = f"""<!doctype html><html lang="en"><meta charset="utf-8">{TITLE}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""
_STYLE = """<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1380px; margin: 2em auto; padding: 0 1em; color: #222 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(360px, 1fr)); gap: 1em }
td { padding: 2px 1.2em 2px 0; vertical-align: top; overflow-wrap: anywhere } td:first-child { white-space: nowrap }
figure { display: inline-block; width: 540px; margin: 0 1em 1em 0; vertical-align: top; overflow-wrap: anywhere }
img { border: 4px solid transparent } img.right { border-color: #009e73 }
</style>"""


def _tag(name: str, text: object = "", **attributes: str) -> str:
    written = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    return f"<{name}{written}>" + ("" if name == "img" else f"{escape(str(text))}</{name}>")


def _table(rows: Iterable[Iterable[object]]) -> str:
    return "<table>" + "".join(f"<tr>{''.join(_tag('td', cell) for cell in row)}</tr>" for row in rows) + "</table>"


def _charts(runs: Sequence[tuple[Record, str]]) -> Iterable[str]:
    # Runs may differ in batch, so several are compared by what they have seen.
    along = "step" if len(runs) == 1 else "samples"
    for title, names, factor in _CHARTS:
        lines = [
            Line(run.curve(name, along) * (1, factor), colour, dash)
            for run, colour in runs
            for name, dash in zip(names, DASHES, strict=False)
            if name in run.curves
        ]
        if lines:
            yield line_chart(title, along, lines)


def _details(run: Record, colour: str) -> Iterable[str]:
    yield _tag("h2", run.name, style=f"color: {colour}")
    totals = (counted(run.totals[name], noun) for name, noun in _TOTALS.items())
    yield _table([*run.summary.items(), ("reached", f"step {run.last_step:,}"), ("lost", ", ".join(totals))])
    if run.causes:
        yield _tag("h3", "Bad samples, by cause")
        yield _table((f"{count:,}", cause, example) for count, cause, example in run.causes)
    if run.examples.get("examples"):
        yield _tag("h3", f"What captions retrieve at step {run.examples['step']:,}, the right image in green")
        for example in run.examples["examples"]:
            images = (
                _tag("img", src=f"data:image/jpeg;base64,{image['jpeg']}", class_="right" * image["right"], alt="")
                for image in example["pictures"]
            )
            yield f"<figure>{''.join(images)}{_tag('figcaption', example['caption'])}</figure>"


def page(folders: Sequence[Path]) -> str:
    """The report on the runs in these folders."""
    charted = [name for _, names, _ in _CHARTS for name in names]
    records = [Record(folder, charted, list(_TOTALS)) for folder in folders]
    runs = list(zip(records, itertools.cycle(COLOURS), strict=False))
    legend = " · ".join(_tag("b", run.name, style=f"color: {colour}") for run, colour in runs)
    parts = [_HEAD, _STYLE, "<h1>dsclip report</h1>", f"<p>{legend}</p>"]
    parts += ["<p>Where a title names several figures, they are drawn solid, dashed and dotted, in that order.</p>"]
    parts += ['<div class="charts">', *_charts(runs), "</div>"]
    return "\n".join(parts + [part for run, colour in runs for part in _details(run, colour)]) + "\n</html>\n"
