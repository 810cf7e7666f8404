"""The CUDA path, on the simulated GPU of pretend_cuda.py, gives what the CPU gives."""

import json
import os
import signal
import subprocess
import threading
from functools import partial

import pytest
from support.harness import ROOT, dsclip, launcher, on_ranks, shell, simulate_gpu, start, wait_until, words
from support.many_runs import fit_all
from support.reference import assert_same_update, load
from support.samples import BERT, ds_config, needs_hub, rows, steps, weights

SHIPPED = sorted((ROOT / "ds_configs").glob("*.json"))


def _fit_all_on_gpu(runs):
    simulate_gpu()
    fit_all(runs)


def _small(path, on_gpu, world):
    """A shipped config at a batch of 8, with SGD, since Adam would hide a gradient of the wrong size."""
    config = json.loads(path.read_text()) | {"train_batch_size": 8, "optimizer": {"type": "SGD", "params": {"lr": 0.1}}}
    if config["train_micro_batch_size_per_gpu"] != "auto":
        config["train_micro_batch_size_per_gpu"] = 4 // world
    if config.get("bf16", {}).get("enabled") == "auto" and not on_gpu:  # what a GPU makes of it
        config["bf16"]["enabled"] = True
    if config.get("fp16", {}).get("enabled") is True:
        config["fp16"]["initial_scale_power"] = 8  # so that no step is skipped
    return config


@pytest.mark.parametrize("world", [1, 2])
def test_every_shipped_config_trains_as_on_the_cpu(job, world):
    job.use(job.pairs[:8])
    options = {"steps": 2, "queue__size": 8, "data__val": job.val, "save__keep": 0}
    on_cpu, on_gpu = ([job.flags(_small(path, gpu, world), **options) for path in SHIPPED] for gpu in (False, True))
    on_ranks(world, fit_all, [words(flags) for flags in on_cpu])
    on_ranks(world, _fit_all_on_gpu, [words(flags) for flags in on_gpu])
    for path, cpu, gpu in zip(SHIPPED, on_cpu, on_gpu, strict=True):
        assert "on cuda" in json.loads((gpu["out"] / "run.json").read_text())["summary"]["batch"]
        assert not any(row["skipped"] for row in steps(gpu["out"]))
        # A GPU cuts captions into other chunks, which rounds 16-bit gradients otherwise.
        assert_same_update(job, gpu["out"], weights(cpu["out"] / "model"), 1e-5 if path.stem == "cpu" else 5e-2)
        if path.stem == "cpu":
            assert rows(gpu["out"])[-1] == rows(cpu["out"])[-1]


@pytest.mark.parametrize("world", [1, 2])
def test_every_command_that_uses_the_gpu_gives_what_the_cpu_gives(job, world):
    def on_both(command, flags, outs=(None, None)):
        return [
            dsclip(f"{command} --json", flags | {"out": out}, world=world, before=before).json
            for before, out in zip((None, simulate_gpu), outs, strict=True)
        ]

    given = {"model.name": job.model, "data.workers": 0, "precision": "fp32"}
    cpu, gpu = on_both("evaluate", given | {"data.val": job.val})
    assert cpu == gpu and cpu["text_to_image_R@10"] > 0
    verdict = dsclip("verify --json", job.flags(queue__size=8, pairs=4), world=world, before=simulate_gpu).json
    assert verdict["passed"] and verdict["bound"] == 1e-4
    if world == 1:
        outs = [job.folder / "cpu", job.folder / "gpu"]
        on_both("filter", given | {"data.train": job.shard, "top": 0.5}, outs)
        (cpu_shard,), (gpu_shard,) = (list(out.glob("*.tar")) for out in outs)
        assert cpu_shard.read_bytes() == gpu_shard.read_bytes()


def _waits_in_second_steps(runs):
    simulate_gpu()
    from pretend_cuda import Gpu

    from dsclip.memory.retry import OutOfMemoryRetry
    from dsclip.run.loop import Run

    take_step, waits = Run._take_step, []

    def counting(run, batches, number):
        Gpu.waits.clear()
        row = take_step(run, batches, number)
        waits.extend([Gpu.waits.total()] if number == 2 else [])
        return row

    Run._take_step, OutOfMemoryRetry.rehearse = counting, lambda fitting: None
    fit_all(runs)
    return waits


@pytest.mark.parametrize("world", [1, 2])
def test_the_hosts_waits_do_not_grow_with_the_chunks(job, world):
    layouts = [{"stage": 0}, {"stage": 1, "bf16": {"enabled": True}}]
    layouts += [{"stage": 1, "fp16": {"enabled": True, "initial_scale_power": 4}}] * (world == 1)
    configs = [ds_config(8, micro, lr=0.01, **layout) for layout in layouts for micro in (4, 1)]
    options = {"steps": 2, "queue__size": 8, "save__keep": 0}
    runs = [words(job.flags(config, **options)) for config in configs]
    runs += [words(job.flags(config, queue__sides="text", step__cache=False, **options)) for config in configs[:2]]
    for waits in on_ranks(world, _waits_in_second_steps, runs):
        assert waits[0::2] == waits[1::2] and min(waits) > 0


@pytest.mark.slow
def test_the_gpu_check_runs_to_its_end(tmp_path):
    shell(ROOT / "scripts/gpu_check.sh", "--simulate", "--out", tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    assert report.count("\n## ") == 4 and "Failed" not in report and "Simulated" in report


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "precision"), [("main", "bf16"), ("dynamic", "fp16")])
def test_the_main_recipe_trains_on_real_photographs_is_killed_and_resumes(tmp_path, real_data, recipe, precision):
    flags = {"config": f"recipes/{recipe}.yaml", "data.train": real_data / "flickr8k", "out": tmp_path}
    flags |= {"step.batch": 4, "epochs": 0.002, "save.every": 1}
    program = [ROOT / "tests/pretend_cuda.py", "-m", "dsclip.train", *words(flags)]
    first = subprocess.Popen(list(map(str, [*launcher(1), *program])), cwd=ROOT, start_new_session=True)
    try:
        wait_until(lambda: any(tmp_path.glob("checkpoints/step-*")), "a checkpoint")
    finally:
        os.killpg(first.pid, signal.SIGKILL)
        first.wait()
    text = shell(*launcher(1), *program)
    assert "resuming after step 1" in text and "a queue of 65,536 captions" in text and "on cuda" in text
    assert [row["step"] for row in steps(tmp_path)] == [1, 2, 3] and f"precision  {precision}" in text
    assert not all(row["skipped"] for row in steps(tmp_path))
    assert load(tmp_path / "model")[0].visual.proj.isfinite().all()


def _stop_while_gpu_calls_are_noted(log):
    simulate_gpu()
    import torch

    from dsclip.run.health import HealthMonitor

    def set_device(device):
        with open(log, "a") as file:
            thread = threading.current_thread()
            role = "main" if thread is threading.main_thread() else "staging" if "staging" in thread.name else "saving"
            print(os.environ["RANK"], role, device, file=file)

    torch.cuda.set_device = set_device
    HealthMonitor.check_step = lambda *_: os.kill(os.getpid(), signal.SIGTERM)


def test_the_threads_that_stage_and_that_save_on_a_stop_use_their_ranks_gpu(job):
    log = job.folder / "calls"
    ranks = start("train", job.flags(ds_config(4, 2), steps=1000), 2, partial(_stop_while_gpu_calls_are_noted, log))
    ranks.refused("is saved")
    expected = {f"{rank} {role} cuda:{rank}" for rank in range(2) for role in ("staging", "saving")}
    assert expected <= set(log.read_text().splitlines())


def _streams_by_step(flags):
    """How many streams there are after each step, in a run that saves at every one."""
    simulate_gpu()
    import torch

    from dsclip.run.loop import Run

    stream, take_step, streams, counts = torch.cuda.Stream, Run._take_step, [], []

    def counting(*arguments):
        row = take_step(*arguments)
        counts.append(len(streams))
        return row

    torch.cuda.Stream, Run._take_step = lambda *_: streams.append(stream()) or streams[-1], counting
    os.umask(0o002)
    fit_all([flags])
    return counts


def test_saves_share_a_stream_and_their_files_follow_the_umask(job):
    flags = job.flags(ds_config(4, 2), steps=3, save__every=1, queue__size=8)
    (counts,) = on_ranks(1, _streams_by_step, words(flags))
    assert len(counts) == 3 and len(set(counts)) == 1
    modes = {path.stat().st_mode & 0o777 for path in flags["out"].rglob("*") if path.is_file()}
    assert modes == {0o664}


def _kernel_swaps_on_a_gpu():
    simulate_gpu()
    from dsclip.config import ModelConfig
    from dsclip.models.loading.load import load_model

    towers = load_model(ModelConfig(image_tower="timm/resnet18.a1_in1k", text_tower=BERT)).towers().cuda()
    swaps = []
    towers.text.text.transformer.set_use_kernels = lambda *arguments, **_: swaps.append(str(arguments))
    with towers.evaluating():
        pass
    return swaps


def test_a_tower_from_transformers_downloads_no_kernels_when_it_changes_mode():
    needs_hub("timm/resnet18.a1_in1k", BERT)
    assert on_ranks(1, _kernel_swaps_on_a_gpu) == [[]]
