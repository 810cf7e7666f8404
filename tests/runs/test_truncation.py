"""Each command says how much text it cut."""

import re
import warnings

import pytest
from support.harness import dsclip, on_ranks, words
from support.samples import ds_config, encoded, image, pairs, steps, write_model, write_shard

from dsclip import fit, open_index
from dsclip.cli.parsing import parse

LONG = " dog" * 20


def with_long_captions(samples, count):
    return [(png, caption + LONG * (number < count)) for number, (png, caption) in enumerate(samples)]


def reported(text):
    """The count, the total, the kind of text and the context in each message about cut text."""
    message = r"Cut the ends off (\d+) of (\d+) (.*), since the context is (\d+) tokens\. recipes/long-captions\.yaml"
    return [(int(cut), int(total), texts, int(context)) for cut, total, texts, context in re.findall(message, text)]


def test_a_run_reports_its_training_captions_validation_captions_prompts_and_teacher(job):
    job.use(
        [
            (png, f"{number} dog" + " dog" * (20 if number < 3 else 8 * (number < 5)))
            for number, (png, _) in enumerate(pairs(32))
        ]
    )
    validation = write_shard(
        job.folder / "val.tar", with_long_captions([(png, f"cat {n}") for n, (png, _) in enumerate(pairs(8, 100))], 7)
    )
    for number, name in enumerate(["cat", "dog", "boat"]):
        (job.folder / "classes" / name).mkdir(parents=True)
        (job.folder / "classes" / name / "a.png").write_bytes(encoded(image(200 + number)))
    (job.folder / "templates.txt").write_text(f"a {{}}\n{{}}{LONG}")
    options = {"eval__zero_shot": job.folder / "classes", "eval__templates": job.folder / "templates.txt"}
    options["distill__teacher"] = write_model(job.folder / "teacher", text_cfg={"context_length": 8})
    out = job.train(ds_config(32, 8, lr=0.01), world=2, steps=2, data__val=validation, eval__every=1, **options)
    assert reported(job.last.said()) == [
        (5, 32, "captions while running the teacher", 8),
        (7, 8, "validation captions", 16),
        (3, 6, "zero-shot prompts", 16),
        (3, 32, "training captions so far", 16),
        (6, 64, "training captions in steps 1 to 2", 16),
    ]
    assert [row["truncated_captions"] for row in steps(out)] == [3, 3]


def _warnings_of_fit(flags):
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(parse("train", flags)[0])
    return "\n".join(str(warning.message) for warning in caught)


def test_fit_warns_and_counts_hard_negatives_too(job):
    # Samples 1 to 3 have six wrong captions among them. Five are made from their own, and so are as long.
    job.use_with_negatives([(png, f"{number}{LONG * (number > 0)}") for number, (png, _) in enumerate(pairs(4))])
    (text,) = on_ranks(1, _warnings_of_fit, words(job.flags(ds_config(4, 4, lr=0.01), data__negatives="wrong")))
    assert reported(text)[-1] == (3 + 5, 4 + 6, "training captions in steps 1 to 1", 16)


def test_the_commands_that_do_not_train_report_what_they_cut(tmp_path, model):
    samples = [(png, f"dog {number}") for number, (png, _) in enumerate(pairs(8))]
    shard, index = write_shard(tmp_path / "a.tar", with_long_captions(samples, 3)), tmp_path / "index"
    (tmp_path / "queries.txt").write_text(f"a dog\nred{LONG}\ngreen{LONG}")
    flags = {"model.name": model, "data.workers": 0}

    def reported_by(command, more_flags):
        return [each[:3] for each in reported(dsclip(command, more_flags).said(streams=["err"]))]

    assert reported_by("evaluate", flags | {"data.val": shard}) == [(3, 8, "validation captions")]
    assert reported_by(f"filter {shard}", flags | {"top": 0.5, "out": tmp_path / "best"}) == [(3, 8, "scored captions")]
    checked = reported_by(f"check {shard}", flags | {"worst": 2, "out": tmp_path / "check"})
    assert checked == [(3, 8, "captions"), (3, 8, "scored captions")]
    assert reported_by(f"embed {shard}", flags | {"out": index}) == [(3, 8, "encoded captions")]
    assert reported_by(f"search {index}", {"queries": tmp_path / "queries.txt"}) == [(2, 3, "queries")]
    with pytest.warns(UserWarning, match="1 of 1 queries") as caught:
        open_index(index).search(LONG)
    assert [warning.filename for warning in caught] == [__file__]
