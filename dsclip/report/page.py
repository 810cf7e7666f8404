"""Builds the report's page. All text from a run's records passes through `tag`, which escapes it."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from dsclip.evaluate.scores import CHANCE_SUFFIX, DEPTHS, RECALL_NAMES
from dsclip.report.charts import COLOURS, DASHES, GREY, Line, line_chart
from dsclip.report.markup import head, jpeg_tag, tag
from dsclip.report.record import RunRecord
from dsclip.report.settings import differing_settings
from dsclip.utils.units import GIB, pluralize


class _Chart(NamedTuple):
    title: str
    labels: dict[str, str]
    """The metrics that the chart shows, each with its label in the legend."""
    factor: float = 1
    """Converts the metrics to the unit in the title."""


_CHARTS = [
    _Chart("Loss", {"loss": ""}),
    _Chart("Distillation loss", {"distill_loss": ""}),
    _Chart("Validation loss", {"val_loss": ""}),
    _Chart("Learning rate", {"lr": ""}),
    _Chart("Logit scale (1 / temperature)", {"logit_scale": ""}),
    _Chart("Text to image: recall (%)", {f"text_to_image_R@{k}": f"at {k}" for k in (10, 5, 1)}, factor=100),
    _Chart("Image to text: recall (%)", {f"image_to_text_R@{k}": f"at {k}" for k in (10, 5, 1)}, factor=100),
    _Chart("Zero-shot accuracy (%)", {"zero_shot_top5": "top-5", "zero_shot_top1": "top-1"}, factor=100),
    _Chart("Translation to source: recall (%)", {f"translation_R@{k}": f"at {k}" for k in (10, 5, 1)}, factor=100),
    _Chart("Similarity", {"positive_similarity": "positives", "negative_similarity": "negatives"}),
    _Chart("The queue: how full it is (%)", {"queue_fill": ""}, factor=100),
    _Chart("The queue: mean age (steps)", {"queue_age": ""}),
    _Chart("The queue: drift (healthy near 0)", {"queue_drift": ""}),
    _Chart("Gradient norm", {"grad_norm": ""}),
    _Chart("Speed (pairs per second)", {"pairs_per_second": ""}),
    _Chart("Peak memory (GiB)", {"peak_memory_bytes": ""}, factor=1 / GIB),
    _Chart(
        "Lost in each step",
        {"bad_samples": "bad samples", "truncated_captions": "truncated captions", "filtered_pairs": "filtered pairs"},
    ),
    _Chart("Copies of scored images, skipped in each step", {"skipped_copies": ""}),
]
# The metrics that are summed over a run, each with the noun for what it counts.
_SUMMED_METRICS = {
    "skipped": "skipped step",
    "bad_samples": "bad sample",
    "truncated_captions": "truncated caption",
    "filtered_pairs": "filtered pair",
}
_SCORE_LABELS = {name: name.replace("_", " ").replace(" R@", ", recall at ") for name in RECALL_NAMES} | {
    "zero_shot_top1": "zero-shot top-1",
    "zero_shot_top5": "zero-shot top-5",
    "zero_shot_mean_per_class": "zero-shot mean of the classes",
    "val_loss": "validation loss",
    **{f"translation_R@{depth}": f"translation to source sentence, recall at {depth}" for depth in DEPTHS},
    "translation_loss": "loss on held-out sentences",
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


def _table(rows: Iterable[Iterable[object]], header: Sequence[object] = (), bold_columns: Collection[int] = ()) -> str:
    """Returns an HTML table. `bold_columns` are the indices of the columns to highlight."""

    def table_row(cell_tag: str, cells: Iterable[object]) -> str:
        tags = (
            tag(cell_tag, cell, class_="best") if column in bold_columns else tag(cell_tag, cell)
            for column, cell in enumerate(cells)
        )
        return f"<tr>{''.join(tags)}</tr>"

    header_row = table_row("th", header) if header else ""
    body = "".join(table_row("td", row) for row in rows)
    return f"<table>{header_row}{body}</table>"


def _score_columns(run: RunRecord) -> dict[str, dict[str, str]]:
    """Returns one run's columns of the scores table, as {heading: {a score's label: the cell's text}}.

    They give each score before training, at the step that best/ holds and at the last step, then its value at chance
    and the number of images that it was measured on.
    """
    first_row, best_row, last_row = run.evaluations[0], run.best_scores(), run.evaluations[-1]
    has_same_data = first_row.get("scored_on") == last_row.get("scored_on")  # a fingerprint of the evaluation data
    evaluations = {"Original model": run.original_scores} if run.original_scores else {}
    if first_row["step"] == 0 and has_same_data:
        evaluations["New text tower, step 0" if run.original_scores else "Before"] = first_row
    evaluations[f"Best, step {best_row['step']:,}"] = best_row
    evaluations[f"{'End' if run.is_finished else 'Latest'}, step {last_row['step']:,}"] = last_row
    columns: dict[str, dict[str, str]] = {heading: {} for heading in (*evaluations, "Chance", "Images")}
    for name in last_row:
        source, _, score_name = name.rpartition("/")  # A score on one of several sources is named SOURCE/SCORE.
        if score_name not in _SCORE_LABELS:
            continue
        label = f"{source}: {_SCORE_LABELS[score_name]}" if source else _SCORE_LABELS[score_name]
        for heading, row in evaluations.items():
            if row.get(name) is not None:
                columns[heading][label] = f"{row[name]:.3f}" if score_name.endswith("_loss") else f"{row[name]:.1%}"
        if name + CHANCE_SUFFIX in last_row:
            columns["Chance"][label] = f"{last_row[name + CHANCE_SUFFIX]:.1%}"
        count_name = "zero_shot_images" if "zero_shot" in score_name else "val_pictures"
        count_metric = name.removesuffix(score_name) + count_name
        if count_metric in last_row and not score_name.startswith("translation"):
            columns["Images"][label] = str(last_row[count_metric])
    return {heading: cells for heading, cells in columns.items() if cells}


def _scores_section(runs: Sequence[RunRecord]) -> Iterable[str]:
    """Yields one table of all runs' scores.

    The columns "Chance" and "Images" appear only once, at the end, if they are equal for all runs.
    """
    columns_by_run = [(run, _score_columns(run)) for run in runs if run.evaluations]
    if not columns_by_run:
        return
    _, first_columns = columns_by_run[0]
    shared_columns = {}
    for heading in ("Chance", "Images"):
        first_cells = first_columns.get(heading)
        if first_cells and all(run_columns.get(heading) == first_cells for _, run_columns in columns_by_run):
            shared_columns[heading] = first_cells
    columns = [
        (f"{run.name}: {heading}" if len(runs) > 1 else heading, cells)
        for run, run_columns in columns_by_run
        for heading, cells in run_columns.items()
        if heading not in shared_columns
    ]
    headings_without_run = [heading.rpartition(": ")[-1] for heading, _ in columns]
    # Column 0 holds the scores' labels.
    best_columns = [index for index, heading in enumerate(headings_without_run, 1) if heading.startswith("Best")]
    columns += shared_columns.items()
    labels = dict.fromkeys(label for _, cells in columns for label in cells)
    rows = ([label, *(cells.get(label, "") for _, cells in columns)] for label in labels)
    yield tag("h2", "Scores")
    yield _table(rows, ["", *(heading for heading, _ in columns)], bold_columns=best_columns)


def _progress_section(runs: Sequence[tuple[RunRecord, str]]) -> Iterable[str]:
    """Yields a line for each run that says how far it has come. `runs` pairs each run with its colour."""
    for run, colour in runs:
        yield f"<p>{tag('b', run.name, style=f'color: {colour}')}: {tag('span', run.describe_progress())}</p>"


def _notices_section(runs: Sequence[tuple[RunRecord, str]]) -> Iterable[str]:
    """Yields a table of each run's notices. `runs` pairs each run with its colour."""
    for run, colour in runs:
        if run.notices:
            yield tag("h2", f"Notices of {run.name}", style=f"color: {colour}")
            yield _table((f"step {step:,}" if step else "at the start", text) for text, step in run.notices.items())


def _settings_section(runs: Sequence[RunRecord]) -> Iterable[str]:
    """Yields a table of the settings in which the runs differ, if there are any."""
    if differing_names := differing_settings([run.settings for run in runs]):
        rows = []
        for name in differing_names:
            values = (run.settings.get(name) for run in runs)
            rows.append([name, *("the default" if value is None else value for value in values)])
        yield tag("h2", "Settings that differ")
        yield _table(rows, ["", *(run.name for run in runs)])


def _charts(runs: Sequence[tuple[RunRecord, str]]) -> Iterable[str]:
    """Yields each chart for which any run has data. `runs` pairs each run with its colour."""
    # Runs may differ in batch, so several are compared by the samples that they have seen.
    axis_name = "step" if len(runs) == 1 else "samples"
    for title, labels, factor in _CHARTS:
        xy_factors = (1, factor)
        lines = [
            Line(run.curve(name, axis_name) * xy_factors, colour, dash, label)
            for run, colour in runs
            for (name, label), dash in zip(labels.items(), DASHES, strict=False)
            if name in run.curves
        ]
        # Of the lines for chance, only the solid one gets an entry in the legend.
        lines += [
            Line(run.curve(name + CHANCE_SUFFIX, axis_name) * xy_factors, GREY, dash, "" if dash else "chance")
            for run, _ in runs
            for name, dash in zip(labels, DASHES, strict=False)
            if name + CHANCE_SUFFIX in run.curves
        ]
        if lines:
            best_positions = (run.position(run.best_scores()["step"], axis_name) for run, _ in runs if run.evaluations)
            shows_scores = labels.keys() <= _SCORE_LABELS.keys()
            yield line_chart(title, axis_name, lines, vertical_lines_at=list(best_positions) if shows_scores else [])


def _run_section(run: RunRecord, colour: str) -> Iterable[str]:
    """Yields one run's summary, its bad samples, its least accurate classes and its retrieval examples."""
    yield tag("h2", run.name, style=f"color: {colour}")
    totals = (pluralize(run.totals[name], noun) for name, noun in _SUMMED_METRICS.items())
    yield _table([*run.summary.items(), ("reached", f"step {run.last_step:,}"), ("lost", ", ".join(totals))])
    if run.bad_sample_causes:
        yield tag("h3", "Bad samples, by cause")
        yield _table((f"{count:,}", cause, example) for count, cause, example in run.bad_sample_causes)
    if accuracy_by_class := run.examples.get("classes"):
        yield tag("h3", f"The least accurate classes at step {run.examples['step']:,}, and the commonest confusions")
        worst_classes = sorted(accuracy_by_class.items(), key=lambda item: item[1])[:SHOWN_CLASSES]
        yield _table((name, f"{accuracy:.1%}") for name, accuracy in worst_classes)
        confusions = run.examples["confusions"]
        confusion_rows = ((confusion["true"], confusion["predicted"], confusion["count"]) for confusion in confusions)
        yield _table(confusion_rows, ["Class", "Taken for", "Images"])
    if run.examples.get("examples"):
        yield tag("h3", f"What captions retrieve at step {run.examples['step']:,}, the right image in green")
        for example in run.examples["examples"]:
            retrieved_images = example["pictures"]
            images = [jpeg_tag(image["jpeg"], class_="right" if image["right"] else "") for image in retrieved_images]
            captions = [tag("figcaption", example["caption"], dir="auto")]
            if missed_image := example.get("missed"):
                images.append(jpeg_tag(missed_image["jpeg"], class_="missed"))
                missed_note = f"Missed: the right image, dashed, came at place {missed_image['place']:,}."
                captions.append(tag("small", missed_note))
            yield f"<figure>{''.join(images + captions)}</figure>"


def page(folders: Sequence[Path]) -> str:
    """Returns the HTML of the report on the runs in these folders."""
    charted_metrics = [name for chart in _CHARTS for name in chart.labels]
    charted_metrics += [name + CHANCE_SUFFIX for name in _SCORE_LABELS]
    records = [RunRecord(folder, charted_metrics, summed_metrics=list(_SUMMED_METRICS)) for folder in folders]
    runs = list(zip(records, itertools.cycle(COLOURS), strict=False))
    legend = " · ".join(tag("b", run.name, style=f"color: {colour}") for run, colour in runs)
    parts = [head(TITLE), _STYLE, "<h1>dsclip report</h1>"]
    parts += [*_progress_section(runs), *_scores_section(records), *_notices_section(runs)]
    parts += [*_settings_section(records), "<h2>Curves</h2>", f"<p>{legend}</p>"]
    parts += ["<p>A vertical line marks the best step.</p>"]
    parts += ['<div class="charts">', *_charts(runs), "</div>"]
    for run, colour in runs:
        parts += _run_section(run, colour)
    return "\n".join(parts) + "\n</html>\n"
