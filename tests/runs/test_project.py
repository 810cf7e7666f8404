"""The package as a whole: its layout, its recipes, its docs, and how it installs and starts."""

import os
import re
import shutil
import sys
import sysconfig

import pytest
from support.harness import ROOT, SLOW, dsclip, free_port, launcher, shell, words
from support.manual import DOCS, blocks, commands_in, dsclip_arguments
from support.samples import rows, steps


def documented(path):
    """The dsclip commands that a page shows, each as its command and flags."""
    commands = (words for block in blocks(path, "sh") for words in commands_in(block))
    return [typed for typed in map(dsclip_arguments, commands) if typed]


def lay_out_a_users_folder(job):
    """The files that the docs name."""
    from support.samples import write_shards

    (job.folder / "recipes").symlink_to(ROOT / "recipes")
    (job.folder / "val").mkdir()
    shutil.copy(job.shard, job.folder / "val/00000.tar")
    write_shards(job.folder / "shards", [8] * 4)
    for number, (png, caption) in enumerate(job.pairs):
        for folder in ("photos", f"classes/{'ab'[number % 2]}"):
            (job.folder / folder).mkdir(parents=True, exist_ok=True)
            (job.folder / folder / f"{number}.png").write_bytes(png)
        (job.folder / f"photos/{number}.txt").write_text(caption)
    lines = (f"photos/{number}.png,{caption},no {caption}\n" for number, (_, caption) in enumerate(job.pairs))
    (job.folder / "photos.csv").write_text("file,caption,wrong\n" + "".join(lines))
    lines = (f"{caption},{' '.join(reversed(caption.split()))}\n" for _, caption in job.pairs)
    (job.folder / "sentences.csv").write_text("en,cs\n" + "".join(lines))
    lines = (f"{n},photos/{n}.png,{caption},{n}.50\n" for n, (_, caption) in enumerate(job.pairs))
    (job.folder / "products.csv").write_text("sku,image,title,price\n" + "".join(lines))


def _as_typed_but_small(model):
    """The tiny model for any named one, a batch of 8, and one step."""
    import dataclasses
    import tempfile
    from pathlib import Path

    from support.harness import allow_fp16
    from support.published import write_towers

    from dsclip.cli import main as cli
    from dsclip.config import ModelConfig
    from dsclip.engine.json import settings

    allow_fp16()
    parse_typed, sizes = cli.parse, settings.batch_sizes

    def parse_small(command, typed):
        config, as_json = parse_typed(command, typed)
        if isinstance(getattr(config, "model", None), ModelConfig) and not os.path.exists(config.model.name or ""):
            locks = {"lock_image": config.model.lock_image, "lock_text": config.model.lock_text}
            if config.model.trains_only_heads:
                image_tower, text_tower = map(str, write_towers(Path(tempfile.mkdtemp(dir="."))))
                config.model = ModelConfig(image_tower=image_tower, text_tower=text_tower, image_size=21, **locks)
            else:
                text_tower = config.model.text_tower and str(write_towers(Path(tempfile.mkdtemp(dir=".")))[1])
                config.model = ModelConfig(name=str(model), text_tower=text_tower, **locks)
        if command in ("train", "plan") and config.distill.teacher:
            config.distill = dataclasses.replace(config.distill, teacher=str(model), pretrained=None)
        if command in ("train", "plan") and config.small_images.size:
            config.small_images.size = 8
        if command == "train":
            config = dataclasses.replace(config, steps=1, epochs=None)
        if command == "plan":
            config.measure = False  # it takes a minute, and has a test of its own
        return config, as_json

    cli.parse, settings.batch_sizes = parse_small, lambda *given: (8, sizes(*given)[1] and 2)


@pytest.mark.parametrize("path", [path for path in DOCS if any(documented(path))], ids=lambda path: path.stem)
def test_the_commands_in_the_docs_run(job, path):
    from functools import partial

    from support.harness import Ranks, run_command

    lay_out_a_users_folder(job)
    for typed in documented(path):
        assert Ranks(1, run_command, typed, partial(_as_typed_but_small, job.model), job.folder).succeeded().text
    if path.stem == "search":
        with_dsclip, program = blocks(path, "python")
        assert len(re.findall(r"^\S+ \d+\.50$", shell(sys.executable, "-c", with_dsclip, cwd=job.folder), re.M)) == 5
        without_torch = f"import sys; sys.modules.update(torch=None, dsclip=None)\n{program}"
        served = shell(sys.executable, "-c", without_torch, cwd=job.folder).splitlines()
        hits = dsclip("search index a red boat --json", {"top": 5}, cwd=job.folder).json["results"]
        assert [line.split(" ", 1)[1] for line in served] == [f"{hit['key']} {hit['columns']}" for hit in hits]


def test_the_python_in_the_docs_runs(job):
    examples = blocks(ROOT / "docs/reference.md", "python")
    (job.folder / "example.py").write_text(
        "\n".join(examples).replace('"ViT-B-32"', f'"local-dir:{job.model}"').replace("224", "16")
    )
    assert len(examples) == 2 and "Finished" in shell(sys.executable, "example.py", cwd=job.folder)


def test_the_ways_to_start_are_one_program(job):
    torchrun = ["torchrun", "--nproc_per_node", 2, "--master_port", free_port(), "-m", "dsclip.train"]
    expected = steps(job.train())[0]["loss"]
    for command in ([*launcher(1), "--module", "dsclip.train"], torchrun):
        flags = job.flags()
        shell(*command, *words(flags), cwd=job.folder)
        assert steps(flags["out"])[0]["loss"] == pytest.approx(expected, rel=1e-6)


def test_the_demo_learns(tmp_path):
    # This pip only records its arguments. A real one would replace the libraries that the other tests are using.
    venv, out = tmp_path / "venv", tmp_path / "out"
    (venv / "bin").mkdir(parents=True)
    (venv / "bin/activate").write_text(f'PATH="{venv}/bin:{sysconfig.get_path("scripts")}:$PATH"\n')
    (venv / "bin/pip").write_text(f'#!/bin/sh\necho "$@" >"{venv}/pip-arguments"\n')
    (venv / "bin/pip").chmod(0o755)

    shell(ROOT / "scripts/demo.sh", "--out", out, "--steps", 150, DSCLIP_VENV=venv)
    assert "--constraint constraints.txt --editable ." in (venv / "pip-arguments").read_text()
    before, *_, after = (row["text_to_image_R@10"] for row in rows(out) if "loss" not in row)
    assert before < 0.1 and after > 0.3 and steps(out)[-1]["queue_fill"] == 1


@pytest.mark.slow
def test_installed_from_a_wheel_and_from_a_git_url(tmp_path):
    source, pip = tmp_path / "source", [sys.executable, "-m", "pip"]
    for name in ("dsclip", "ds_configs", "recipes"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for step in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m all"):
        shell("git", *step.split(), cwd=source)
    shell(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, source)
    for kind, package_source in (("wheel", next(tmp_path.glob("*.whl"))), ("git", f"git+file://{source}")):
        shell(*pip, "install", "--no-deps", "--no-build-isolation", "--target", tmp_path / kind, package_source)
    listing = [
        {p.relative_to(tmp_path / kind) for p in (tmp_path / kind / "dsclip").rglob("*")} for kind in ("wheel", "git")
    ]
    assert listing[0] == listing[1]
    # Without site's start-up, the checkout's own editable install is out of sight.
    for kind, typed in (("wheel", "train --ds_config cpu --out run"), ("git", "export run --out exported")):
        paths = os.pathsep.join([str(tmp_path / kind), sysconfig.get_path("purelib")])
        shell(sys.executable, "-S", tmp_path / kind / "bin/dsclip", *typed.split(), cwd=tmp_path, PYTHONPATH=paths)
    assert (tmp_path / "exported/open_clip_model.safetensors").is_file()


@pytest.mark.parametrize("world", [1, SLOW(2)])
def test_a_small_model_learns_from_real_photographs(tmp_path, real_data, world):
    import open_clip

    flags = {"ds_config": "cpu", "model.name": "dsclip-small", "out": tmp_path, "epochs": 3, "optim.lr": 1e-3}
    flags |= {"data.train": real_data / "flickr8k/train", "data.val": real_data / "flickr8k/val"}
    dsclip("train", flags | {"data.caption": "captions", "data.workers": 0}, world=world)
    scores = rows(tmp_path)[-1]
    print(scores)
    assert min(scores["text_to_image_R@10"], scores["image_to_text_R@10"]) >= 2 * 10 / scores["val_pictures"]
    assert open_clip.create_model_from_pretrained(f"local-dir:{tmp_path}/model")[0].visual.proj.isfinite().all()


@pytest.mark.slow
def test_the_command_line_works_with_the_oldest_jsonargparse(tmp_path):
    (oldest,) = re.findall(r"jsonargparse\[signatures\]>=([\d.]+)", (ROOT / "pyproject.toml").read_text())
    shell(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, f"jsonargparse=={oldest}")
    tests = [f"tests/unit/test_{name}.py" for name in ("command_line", "settings", "recipes")]
    assert "passed" in shell(sys.executable, "-m", "pytest", "--quiet", *tests, PYTHONPATH=tmp_path)
