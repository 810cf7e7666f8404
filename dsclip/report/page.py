"""The page. Every piece of text from a run's records passes through `tag`, which keeps it text."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from dsclip.evaluate.scores import CHANCE, RECALLS
from dsclip.report.charts import COLOURS, DASHES, GREY, Line, line_chart
from dsclip.report.markup import head, jpeg_tag, tag
from dsclip.report.record import Record
from dsclip.report.settings import differing_settings
from dsclip.utils.units import GIB, counted

# A chart's title, its metrics with their labels in the legend, and the factor on them.
_CHARTS: list[tuple[str, dict[str, str], float]] = [
    ("Loss", {"loss": ""}, 1),
    ("Distillation loss", {"distill_loss": ""}, 1),
    ("Validation loss", {"val_loss": ""}, 1),
    ("Learning rate", {"lr": ""}, 1),
    ("Logit scale (1 / temperature)", {"logit_scale": ""}, 1),
    ("Text to image: recall (%)", {f"text_to_image_R@{k}": f"at {k}" for k in (10, 5, 1)}, 100),
    ("Image to text: recall (%)", {f"image_to_text_R@{k}": f"at {k}" for k in (10, 5, 1)}, 100),
    ("Zero-shot accuracy (%)", {"zero_shot_top5": "top-5", "zero_shot_top1": "top-1"}, 100),
    ("Similarity", {"positive_similarity": "positives", "negative_similarity": "negatives"}, 1),
    ("The queue: how full it is (%)", {"queue_fill": ""}, 100),
    ("The queue: mean age (steps)", {"queue_age": ""}, 1),
    ("The queue: drift (healthy near 0)", {"queue_drift": ""}, 1),
    ("Gradient norm", {"grad_norm": ""}, 1),
    ("Speed (pairs per second)", {"pairs_per_second": ""}, 1),
    ("Peak memory (GiB)", {"peak_memory_bytes": ""}, 1 / GIB),
    (
        "Lost in each step",
        {"bad_samples": "bad samples", "truncated_captions": "truncated captions", "filtered_pairs": "filtered pairs"},
        1,
    ),
    ("Copies of scored images, skipped in each step", {"skipped_copies": ""}, 1),
]
_TOTALS = {
    "skipped": "skipped step",
    "bad_samples": "bad sample",
    "truncated_captions": "truncated caption",
    "filtered_pairs": "filtered pair",
}
_SCORES = {name: name.replace("_", " ").replace(" R@", ", recall at ") for name in RECALLS} | {
    "zero_shot_top1": "zero-shot top-1",
    "zero_shot_top5": "zero-shot top-5",
    "zero_shot_mean_per_class": "zero-shot mean of the classes",
    "val_loss": "validation loss",
}
SHOWN_CLASSES = 20
TITLE = "<title>dsclip report</title>"
_STYLE = """<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1380px; margin: 2em auto; padding: 0 1em; color: #222 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(360px, 1fr)); gap: 1em }
td { padding: 2px 1.2em 2px 0; vertical-align: top; overflow-wrap: anywhere } td:first-child { white-space: nowrap }
figure { display: inline-block; width: 630px; margin: 0 1em 1em 0; vertical-align: top; overflow-wrap: anywhere }
img { border: 4px solid transparent } img.right { border-color: #009e73 }
img.missed { border: 4px dashed #009e73 } th { text-align: left; padding-right: 1.2em }
.best { font-weight: bold; background: #e8f5ef }
</style>"""


def _table(rows: Iterable[Iterable[object]], header: Sequence[object] = (), marked: Collection[int] = ()) -> str:
    """`marked` are the columns to set in bold."""

    def line(kind: str, cells: Iterable[object]) -> str:
        tags = (tag(kind, cell, class_="best") if at in marked else tag(kind, cell) for at, cell in enumerate(cells))
        return f"<tr>{''.join(tags)}</tr>"

    return "<table>" + (line("th", header) if header else "") + "".join(line("td", row) for row in rows) + "</table>"


def _score_columns(run: Record) -> dict[str, dict[str, str]]:
    """By heading, the cells of one run: each score before training, at the step that best/ holds, and at the last."""
    first, best, last = run.evaluations[0], run.best(), run.evaluations[-1]
    is_comparable = first["step"] == 0 and first.get("scored_on") == last.get("scored_on")
    evaluations = {"Before": first} if is_comparable else {}
    evaluations[f"Best, step {best['step']:,}"] = best
    evaluations[f"{'End' if run.is_finished else 'Latest'}, step {last['step']:,}"] = last
    columns: dict[str, dict[str, str]] = {heading: {} for heading in (*evaluations, "Chance", "Images")}
    for name in last:
        source, _, score = name.rpartition("/")
        if score not in _SCORES:
            continue
        label = f"{source}: {_SCORES[score]}" if source else _SCORES[score]
        for heading, row in evaluations.items():
            if row.get(name) is not None:
                columns[heading][label] = f"{row[name]:.3f}" if score == "val_loss" else f"{row[name]:.1%}"
        if name + CHANCE in last:
            columns["Chance"][label] = f"{last[name + CHANCE]:.1%}"
        count = name.removesuffix(score) + ("zero_shot_images" if "zero_shot" in score else "val_pictures")
        if count in last:
            columns["Images"][label] = str(last[count])
    return {heading: cells for heading, cells in columns.items() if cells}


def _scores(runs: Sequence[Record]) -> Iterable[str]:
    """One table for all runs. A column that is the same in each, as chance may be, stands once, at the end."""
    of_each_run = [(run, _score_columns(run)) for run in runs if run.evaluations]
    if not of_each_run:
        return
    first = of_each_run[0][1]
    shared = {
        heading: first[heading]
        for heading in ("Chance", "Images")
        if heading in first and all(own.get(heading) == first[heading] for _, own in of_each_run)
    }
    columns = [
        (f"{run.name}: {heading}" if len(runs) > 1 else heading, cells)
        for run, own in of_each_run
        for heading, cells in own.items()
        if heading not in shared
    ]
    best = [at for at, (heading, _) in enumerate(columns, 1) if heading.rpartition(": ")[2].startswith("Best")]
    columns += shared.items()
    labels = dict.fromkeys(label for _, cells in columns for label in cells)
    rows = ([label, *(cells.get(label, "") for _, cells in columns)] for label in labels)
    yield tag("h2", "Scores")
    yield _table(rows, ["", *(heading for heading, _ in columns)], marked=best)


def _progress(runs: Sequence[tuple[Record, str]]) -> Iterable[str]:
    for run, colour in runs:
        yield f"<p>{tag('b', run.name, style=f'color: {colour}')}: {tag('span', run.progress())}</p>"


def _notices(runs: Sequence[tuple[Record, str]]) -> Iterable[str]:
    for run, colour in runs:
        if run.notices:
            yield tag("h2", f"Notices of {run.name}", style=f"color: {colour}")
            yield _table((f"step {step:,}" if step else "at the start", text) for text, step in run.notices.items())


def _differences(runs: Sequence[Record]) -> Iterable[str]:
    if differing := differing_settings([run.settings for run in runs]):
        rows = []
        for name in differing:
            values = (run.settings.get(name) for run in runs)
            rows.append([name, *("the default" if value is None else value for value in values)])
        yield tag("h2", "Settings that differ")
        yield _table(rows, ["", *(run.name for run in runs)])


def _charts(runs: Sequence[tuple[Record, str]]) -> Iterable[str]:
    # Runs may differ in batch, so several are compared by what they have seen.
    along = "step" if len(runs) == 1 else "samples"
    for title, names, factor in _CHARTS:
        lines = [
            Line(run.curve(name, along) * (1, factor), colour, dash, label)
            for run, colour in runs
            for (name, label), dash in zip(names.items(), DASHES, strict=False)
            if name in run.curves
        ]
        lines += [
            Line(run.curve(name + CHANCE, along) * (1, factor), GREY, dash, "" if dash else "chance")
            for run, _ in runs
            for name, dash in zip(names, DASHES, strict=False)
            if name + CHANCE in run.curves
        ]
        if lines:
            best = (run.position(run.best()["step"], along) for run, _ in runs if run.evaluations)
            yield line_chart(title, along, lines, marks_at=list(best) if names.keys() <= _SCORES.keys() else [])


def _details(run: Record, colour: str) -> Iterable[str]:
    yield tag("h2", run.name, style=f"color: {colour}")
    totals = (counted(run.totals[name], noun) for name, noun in _TOTALS.items())
    yield _table([*run.summary.items(), ("reached", f"step {run.last_step:,}"), ("lost", ", ".join(totals))])
    if run.causes:
        yield tag("h3", "Bad samples, by cause")
        yield _table((f"{count:,}", cause, example) for count, cause, example in run.causes)
    if classes := run.examples.get("classes"):
        yield tag("h3", f"The least accurate classes at step {run.examples['step']:,}, and the commonest confusions")
        worst = sorted(classes.items(), key=lambda item: item[1])[:SHOWN_CLASSES]
        yield _table((name, f"{accuracy:.1%}") for name, accuracy in worst)
        confusions = ((each["true"], each["predicted"], each["count"]) for each in run.examples["confusions"])
        yield _table(confusions, ["Class", "Taken for", "Images"])
    if run.examples.get("examples"):
        yield tag("h3", f"What captions retrieve at step {run.examples['step']:,}, the right image in green")
        for example in run.examples["examples"]:
            images = [
                jpeg_tag(image["jpeg"], class_="right" if image["right"] else "") for image in example["pictures"]
            ]
            captions = [tag("figcaption", example["caption"], dir="auto")]
            if missed := example.get("missed"):
                images.append(jpeg_tag(missed["jpeg"], class_="missed"))
                captions.append(tag("small", f"Missed: the right image, dashed, came at place {missed['place']:,}."))
            yield f"<figure>{''.join(images + captions)}</figure>"


def page(folders: Sequence[Path]) -> str:
    """The report on the runs in these folders."""
    charted = [name for _, names, _ in _CHARTS for name in names] + [name + CHANCE for name in _SCORES]
    records = [Record(folder, charted, list(_TOTALS)) for folder in folders]
    runs = list(zip(records, itertools.cycle(COLOURS), strict=False))
    legend = " · ".join(tag("b", run.name, style=f"color: {colour}") for run, colour in runs)
    parts = [head(TITLE), _STYLE, "<h1>dsclip report</h1>"]
    parts += [*_progress(runs), *_scores(records), *_notices(runs)]
    parts += [*_differences(records), "<h2>Curves</h2>", f"<p>{legend}</p>"]
    parts += ["<p>A vertical line marks the best step.</p>"]
    parts += ['<div class="charts">', *_charts(runs), "</div>"]
    return "\n".join(parts + [part for run, colour in runs for part in _details(run, colour)]) + "\n</html>\n"
