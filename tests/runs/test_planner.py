"""Plans fit their GPU, predict real runs, and never change the gradient."""

import dataclasses
import gc
import json
import math
import re
import shlex
from contextlib import closing
from functools import partial

import pytest
import torch
from support import reference
from support.harness import ROOT, SLOW, Ranks, dsclip, on_ranks, run_command, simulate_gpu, start, words
from support.many_runs import fit_all
from support.planning import planned
from support.published import write_towers
from support.reference import assert_same_update
from support.samples import OFFLOAD, RESNET, ds_config, steps, write_model

from dsclip.cli import plan as plan_command
from dsclip.cli.parsing import parse
from dsclip.config import DataConfig, ModelConfig, TrainConfig
from dsclip.data.find.resolver import open_dataset
from dsclip.data.load.buffer import SCAN_COST
from dsclip.data.load.loader import Loader
from dsclip.data.load.readers import TrainingReader
from dsclip.data.transform import Transform
from dsclip.dist.comm import Comm
from dsclip.engine.json.file import read_ds_config
from dsclip.engine.json.settings import resolve_settings
from dsclip.errors import UserError
from dsclip.memory import forecast
from dsclip.memory.estimate import CUDA_CONTEXT_BYTES, Estimator
from dsclip.memory.host import plan_host
from dsclip.memory.layouts import DECODES_PER_SECOND, ranked_plans
from dsclip.memory.speed_model import FLOPS_PER_SECOND
from dsclip.memory.timing import LoaderTiming, StepTiming
from dsclip.memory.trace import TRACED_ROWS, LiveBytes, fake_tensors
from dsclip.models.loading.starting_model import starting_model
from dsclip.objective.queue import Queue
from dsclip.step.passes.chunks import Chunking
from dsclip.step.workload import Workload
from scripts.benchmarks.memory.check_planner import Case, compare, layouts

GIB = 2**30


def queue_bytes(width, *sides):
    """Of a real queue of 65,536, which also holds a few ids for each entry."""
    return sum(
        column.nbytes for column in Queue(65536, width, sides, Comm(device=torch.device("meta"))).columns.values()
    )


@pytest.mark.parametrize(("name", "gib", "millions"), [("ViT-B-32", 5.5, 151.3), SLOW("ViT-bigG-14", 23.5, 2539.6)])
def test_the_headline_batch_and_queue_fit(tmp_path, name, gib, millions):
    found = planned(tmp_path, "--model.name", name, "--batch", 32768, "--queue.size", 65536, "--memory", f"{gib}GiB")
    # The search holds a plan to its budget. What it may get wrong is the parts, so those are counted here.
    on_device, on_host = found["device_parts"], found["host_parts"]
    width = {"ViT-B-32": 512, "ViT-bigG-14": 1280}[name]
    assert on_device["weights"] == pytest.approx(2e6 * millions, rel=1e-3)
    assert (on_device | on_host)["optimizer state"] == pytest.approx(8e6 * millions, rel=1e-3)
    assert on_device["queue"] == pytest.approx(queue_bytes(width, "image", "text"), rel=0.01)
    assert 1 < on_host["pixels"] / (32768 * 224 * 224 * 3) < 2 and found["decodes_per_image"] == 1


@pytest.mark.parametrize(("batch", "host_gib"), [(32768, 8), SLOW(1048576, 32)])
def test_a_large_batch_fits_a_small_host(tmp_path, batch, host_gib):
    found = planned(tmp_path, "--model.name", "ViT-B-32", "--batch", batch, "--host_memory", f"{host_gib}GiB")
    kept = found["host_parts"]["pixels"] / (batch * 224 * 224 * 3)
    assert 0.1 < kept < 0.9 and found["decodes_per_image"] > 1
    assert found["host_memory_bytes"] <= host_gib * GIB


@pytest.mark.parametrize(
    ("recipe", "config"), [("main", "24gb-bf16"), ("main", "24gb-fp16"), SLOW("large", "24gb-large")]
)
def test_shipped_configs_fit_a_24_gb_gpu_with_their_recipes(tmp_path, recipe, config):
    found = planned(tmp_path, "--config", ROOT / f"recipes/{recipe}.yaml", "--ds_config", config)
    assert "--memory 23.5GiB" in found["command"] and found["ds_config"]["train_batch_size"] == 32768


def test_the_main_recipes_queue_adds_little_to_its_operations(tmp_path):
    recipe = ["--config", ROOT / "recipes/main.yaml"]
    main, without = planned(tmp_path, *recipe), planned(tmp_path, *recipe, "--queue.size", 0)
    assert 1 < main["flops_per_pair"] / without["flops_per_pair"] <= 1.07
    # open_clip counts 63.4 million parameters in this text tower.
    assert main["device_parts"]["EMA encoders"] == pytest.approx(4 * 63.43e6, rel=1e-3)
    assert main["device_parts"]["queue"] == pytest.approx(queue_bytes(512, "text"), rel=0.02)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--memory 500MiB", r"Nothing fits.*A GPU of \d"),
        ("--host_memory 1GiB", r"needs \d.* of host memory"),
        ("--ranks 3", "does not divide"),
        ("--step.cache false", "plain accumulation"),
    ],
)
def test_where_nothing_fits_the_plan_says_what_would(tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        planned(tmp_path, "--model.name", "dsclip-small", *flags.split())


def test_a_planned_json_and_command_train_unchanged(job):
    flags = {
        "model.name": job.model,
        "batch": 32,
        "precision": "fp32",
        "memory": "1GiB",
        "out": job.folder / "a b.json",
    }
    found = dsclip("plan --json", flags | {"data.train": job.shard, "steps": 2}).json
    assert json.loads(flags["out"].read_text()) == found["ds_config"]
    command = shlex.split(found["command"])
    typed = ["train", *command[command.index("dsclip.train") + 1 :]]
    said = [Ranks(1, run_command, typed, None, job.folder).succeeded().text for _ in range(2)]
    (out,) = job.folder.glob("runs/*")
    assert steps(out)[-1]["samples"] == 64 and "is finished: it has done 2 steps" in said[1]


def test_each_printed_command_keeps_its_meaning(job, monkeypatch):
    monkeypatch.chdir(job.folder)

    def command(precision, *more):
        flags = ["--model.name", str(job.model), "--batch", "32", "--precision", precision, *more]
        typed = shlex.split(plan_command.run(parse("plan", flags)[0])["command"])
        return parse("train", typed[typed.index("dsclip.train") + 1 :])[0]

    bf16, fp16, again, seeded = command("bf16"), command("fp16"), command("bf16"), command("bf16", "--seed", "1")
    assert "bf16" in read_ds_config(bf16.ds_config) and "fp16" in read_ds_config(fp16.ds_config)
    assert again == bf16 and len({bf16.out, fp16.out, seeded.out}) == 3


def test_the_plan_says_of_the_schedule_what_training_would(job, capsys):
    scratch = write_model(job.folder / "scratch", weights=False)
    found = planned(job.folder, "--model.name", scratch, "--batch", 512, "--steps", 93, "--optim.warmup", 5000)
    said = capsys.readouterr()
    assert found["learning_rate"] == 2.5e-4 and "learning rate 0.00025, 5,000 steps of warm-up" in said.out
    assert "ends before its warm-up does" in said.err


def test_without_a_gpu_the_hours_and_the_cores_are_estimated(tmp_path, capsys):
    found = planned(tmp_path, "--config", "dynamic", "--steps", 10_000)
    assert found["ds_config"]["train_batch_size"] == 2048 and found["ds_config"]["fp16"]["enabled"]
    by_operations = 10_000 * 2048 * found["flops_per_pair"] / FLOPS_PER_SECOND / 3600
    assert by_operations < found["hours"] < 1.2 * by_operations and not found["times_are_measured"]
    assert found["cores_needed"] == math.ceil(found["model_pairs_per_second"] / DECODES_PER_SECOND) + 1
    assert re.search(r"Time: [\d.]+ hours.*\(estimated\)", capsys.readouterr().out)


def test_frozen_towers_under_heads_count_once_and_are_timed_once(job):
    image_tower, text_tower = write_towers(job.folder)
    flags = {"config": "heads", "model.image_tower": image_tower, "model.text_tower": text_tower}
    flags |= {"model.image_size": 56, "data.train": job.shard, "data.workers": 0}
    stored, live = (planned(job.folder, *words(flags), "--step.shortcuts", on) for on in ("true", "false"))
    assert stored["stored_flops_per_sample"] > 10 * stored["flops_per_pair"] and not live["stored_flops_per_sample"]
    together = stored["stored_flops_per_sample"] + stored["flops_per_pair"]
    assert live["flops_per_pair"] == pytest.approx(together, rel=0.1) and stored["decodes_per_image"] == 0

    options = {"before": _measure_briefly, "environment": {"TORCHDYNAMO_DISABLE": 1}}
    found = dsclip("plan --measure --json", flags | {"out": job.folder / "plan.json"}, **options).json
    steps_alone = found["steps"] * found["ds_config"]["train_batch_size"] / found["pairs_per_second"] / 3600
    assert found["times_are_measured"] and found["hours"] > steps_alone


def test_auto_under_two_budgets_gives_the_same_step(job):
    config, plans = ds_config(256, "auto", stage=1, activation_checkpointing={}), set()
    expected = reference.train(job, 256)[0]
    for memory in ("20MiB", "1GiB"):
        assert_same_update(job, job.train(config, memory=memory), expected)
        plans.add(job.last.text.partition("chunks of")[2].partition(";")[0])
    assert len(plans) == 2
    start("train", job.flags(config, memory="1MiB")).refused("a step needs", "Raise --memory")


def test_auto_is_refused_where_it_would_change_the_gradient(job):
    start("train", job.flags(ds_config(micro="auto"), step__cache=False)).refused("plain accumulation")
    job.model = write_model(job.folder / "resnet", **RESNET)
    start("train", job.flags(ds_config(micro="auto"), model__update_batch_norm=True)).refused("BatchNorm")


def test_a_run_that_would_overflow_the_host_is_refused(job):
    start("train", job.flags(ds_config(2**34, 8)), world=2).refused("of host memory", "captions")


MOSTLY_STATE = {
    "embed_dim": 64,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "width": 256, "head_width": 64, "layers": 2},
    "text_cfg": {"width": 24, "layers": 1},
}
MOSTLY_ACTIVATIONS = {"vision_cfg": {"image_size": 64, "patch_size": 8, "width": 64, "head_width": 32, "layers": 3}}
CONVOLUTIONS = {"vision_cfg": RESNET["vision_cfg"] | {"width": 16, "image_size": 64}}
CAPTIONS = {"queue.size": 4096, "queue.sides": "text"}
SIMULATED = [(MOSTLY_STATE, case) for case in layouts("state", 1)] + [
    (MOSTLY_ACTIVATIONS, Case("activations", 48, "fp32", 0)),
    (MOSTLY_ACTIVATIONS, Case("activations", 48, "autocast")),
    (MOSTLY_ACTIVATIONS, Case("activations", 48, "bf16", options=CAPTIONS | {"step.cache": False})),
    (MOSTLY_ACTIVATIONS, Case("activations", 48, "bf16", options={"queue.size": 4096})),
    (MOSTLY_ACTIVATIONS, Case("activations", 48, "bf16", offload=True, checkpointing=True)),
    (MOSTLY_ACTIVATIONS, Case("activations", 32, "fp32", options={"memory": "1GiB"})),
    (CONVOLUTIONS, Case("convolutions", 16, "fp32", 2)),
]


def _compare_on_a_simulated_gpu(case):
    simulate_gpu()
    from dsclip.memory.retry import OutOfMemoryRetry

    if case.model.endswith("state"):  # its steps meet the same peaks, in less than half the time
        OutOfMemoryRetry.rehearse = lambda fitting: None
    return compare(case)


@pytest.mark.parametrize(("shape", "case"), SIMULATED, ids=[f"{c.model}, {c.describe()}" for _, c in SIMULATED])
def test_the_prediction_is_within_a_tenth_of_the_simulated_peak(tmp_path, shape, case):
    model = write_model(tmp_path / case.model, False, **shape)
    (found,) = on_ranks(1, _compare_on_a_simulated_gpu, dataclasses.replace(case, model=str(model)))
    print(f"error {found.error:+.1%}")
    assert abs(found.error) <= 0.1


def _compare_with_one_chunk_of_captions(case):
    from scripts.benchmarks.memory import check_planner

    check_planner.stop_trimming_captions = lambda: None
    return _compare_on_a_simulated_gpu(case)


def test_the_prediction_holds_where_short_captions_make_one_chunk(tmp_path):
    """The largest parameter's gradient then arrives only once, and is most of what an offloaded run holds."""
    model = write_model(tmp_path / "state", False, text_cfg={"width": 64, "context_length": 77})
    (found,) = on_ranks(1, _compare_with_one_chunk_of_captions, Case(str(model), 1, "bf16", offload=True))
    assert abs(found.error) <= 0.1


def _bytes_between_steps(runs):
    simulate_gpu()
    from dsclip.memory.retry import OutOfMemoryRetry
    from dsclip.run.loop import Run

    held, OutOfMemoryRetry.rehearse = [], lambda fitting: None
    Run.finish = lambda run: held.append(torch.cuda.memory_allocated() - before)
    for flags in runs:
        gc.collect()
        gc.freeze()  # what an earlier run still holds must not be freed during this one
        before = torch.cuda.memory_allocated()
        fit_all([flags])
    return held


def test_the_state_that_two_ranks_hold_is_as_planned(job):
    zero = {"reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 0}
    configs = [ds_config(4, 2, stage, zero, optimizer=None) for stage in (0, 1, 3)]
    estimator = Estimator.of(TrainConfig(model=ModelConfig(name=str(job.model))), torch.device("cuda"))
    planned = [estimator.zero_memory(resolve_settings(config, 2, estimator.device)) for config in configs]
    held = on_ranks(2, _bytes_between_steps, [words(job.flags(config, save__keep=0)) for config in configs])[0]
    assert held == pytest.approx([sum(each.resident_bytes.values()) for each in planned], rel=0.1)


def _graphs_under_autocast():
    """The planner's figure, and that under torch's own rules for CUDA, which apply to fake tensors that lie there."""
    # Without a real GPU, torch would choose no fused attention.
    torch.nn.functional.scaled_dot_product_attention = lambda q, k, v, **_: q * k[:, :, :1] * v[:, :, :1]
    estimator = Estimator.of(TrainConfig(model=ModelConfig(name="ViT-B-32")), torch.device("cuda"))
    config = ds_config(torch_autocast={"enabled": True, "dtype": "bfloat16"})
    planned = estimator.footprint("image", resolve_settings(config, 1, estimator.device)).graph_bytes(TRACED_ROWS)

    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    with torch.device("cuda"), fake_tensors(estimator.towers):
        pixels = torch.zeros(TRACED_ROWS, 224, 224, 3, dtype=torch.uint8)
        with LiveBytes() as counter:
            embeddings = estimator.towers("image", pixels)
        assert embeddings.is_cuda
        return planned, int(counter.live @ (1, TRACED_ROWS))


def test_autocast_is_traced_as_torch_does_it_on_cuda():
    ((planned, on_cuda),) = on_ranks(1, _graphs_under_autocast)
    assert planned == pytest.approx(on_cuda, rel=0.01)


def test_short_captions_and_pinned_blocks_are_counted():
    estimator = Estimator.of(TrainConfig(model=ModelConfig(name="ViT-B-32")), torch.device("cuda"))
    config = ds_config(32768, 8, 1, OFFLOAD, bf16={"enabled": True})
    estimate = estimator.estimate(resolve_settings(config, 1, estimator.device), Chunking(8, 1024 * 77))
    # Flash attention's backward pass allocates this for a chunk's 4,096 short captions, and no trace shows it.
    workspace = torch.empty(4096, 128, 8, 64, dtype=torch.float32, device="meta").nbytes
    assert workspace < estimate.margin_bytes - CUDA_CONTEXT_BYTES < workspace + estimate.tensor_bytes / 8
    # The towers' 351 MB and 254 MB of master weights take blocks of 512 and 256 MiB.
    assert (
        estimator.zero_memory(resolve_settings(config, 1, estimator.device)).host_bytes["fp32 master weights"]
        == 768 * 2**20
    )


def test_the_plan_counts_the_steps_and_warns_of_too_few(job, capsys):
    flags = ["--model.name", write_model(job.folder / "scratch", weights=False), "--data.train", job.shard]
    assert planned(job.folder, *flags, "--batch", 64, "--epochs", 2500)["steps"] == 1250
    assert "1,250 steps, and training from scratch seldom learns much" in capsys.readouterr().err
    assert planned(job.folder, *flags, "--batch", 16, "--epochs", 2500)["steps"] == 5000
    assert "seldom" not in capsys.readouterr().err


def test_the_budget_is_what_the_gpu_has_and_the_users_choice_of_gpu_stands(job):
    gpu = partial(simulate_gpu, 2)
    found = dsclip("plan --json", {"model.name": job.model, "out": job.folder / "plan.json"}, before=gpu).json
    assert "--memory 2.37GiB" in found["command"] and "--num_gpus" not in found["command"]
    job.train(ds_config(8, "auto"), before=gpu, memory="24GiB")
    assert "the GPU has 2.38 GiB free" in job.last.text and "of 2.38 GiB" in job.last.text


def test_measuring_gives_speeds_hours_and_the_fastest_json(job):
    flags = {"model.name": job.model, "data.train": job.shard, "data.workers": 0, "batch": 4, "steps": 3000}
    flags |= {"queue.size": 8, "out": job.folder / "plan.json"}
    ranks = dsclip("plan --measure --json", flags, before=_measure_briefly, environment={"TORCHDYNAMO_DISABLE": 1})
    assert ranks.text.index("pairs/s in chunks") < ranks.text.index("compiling")  # each figure is shown as it comes
    found, timed = ranks.json, re.findall(r"([\d,.]+) pairs/s in chunks of (\d+) images(.*)", ranks.text)
    assert [line.endswith("compiled") for *_, line in timed] == [False, False, False, True]
    eager = {int(chunk): float(speed.replace(",", "")) for speed, chunk, _ in timed[:3]}
    assert eager[json.loads(flags["out"].read_text())["train_micro_batch_size_per_gpu"]] == max(eager.values())
    assert found["pairs_per_second"] < min(found["model_pairs_per_second"], found["loader_pairs_per_second"])
    assert found["hours"] > 0 and found["cores_needed"] >= 2


@pytest.mark.parametrize(("workers", "seconds_a_step", "cores"), [(0, 5, 2), (2, 3, 3)])
def test_a_forecast_worked_by_hand(monkeypatch, workers, seconds_a_step, cores):
    """600 pairs take the model 3 s and the loader 2 s. Workers with cores of their own load meanwhile."""
    monkeypatch.setattr(forecast, "cores_per_rank", lambda: 8)
    estimator = Estimator.of(TrainConfig().with_default_model(), torch.device("cuda"))
    (chosen, *_) = ranked_plans(estimator, [resolve_settings(ds_config(600, 600), 1, estimator.device)], 20 * GIB)
    timings = StepTiming(chosen.chunking, False, 3.0, 0.0), LoaderTiming(300, workers, [], 0)
    found = forecast._measured(chosen, *timings, estimator.device).figures(3600)
    assert (found["hours"], found["cores_needed"]) == (pytest.approx(seconds_a_step), cores)


def test_a_real_loader_holds_and_decodes_what_the_plan_says(job, monkeypatch):
    config = TrainConfig(model=ModelConfig(str(job.model)), data=DataConfig(str(job.shard), workers=0))
    model, settings = starting_model(config), resolve_settings(ds_config(1024, 64), 1, torch.device("cpu"))
    planning = partial(plan_host, config, Workload.of(config, model), settings, {}, 64, 0)
    least = planning(0).total_bytes
    plan = planning((least + 400 * 16 * 16 * 3) / 0.9)
    work, decode, apply = [], Transform.decode, Transform.apply
    monkeypatch.setattr(Transform, "decode", lambda *given: work.append(SCAN_COST) or decode(*given))
    monkeypatch.setattr(Transform, "apply", lambda *given: work.append(1 - SCAN_COST) or apply(*given))
    reader = TrainingReader.of(config, open_dataset(config.data.train, config.data), model.preprocess, model.tokenizer)
    with closing(Loader(reader, 1024, 0, plan.buffer)) as loader:
        batch = next(loader.batches([range(1024)]))
        for _ in ("first pass", "replay"):
            batch.pixels.whole()
        assert loader._blocks.nbytes == plan.parts["pixels"]
    assert 1.5 < sum(work) / 1024 < 2.5 and sum(work) / 1024 == pytest.approx(plan.decodes_per_image)


def _measure_briefly():
    simulate_gpu()
    from dsclip.memory import timing

    timing.LOADER_SECONDS = 0.1
