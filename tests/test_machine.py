"""The machine as it is: a driver that torch cannot use, and the cores and GPUs that SLURM hands out."""

import os
import warnings

import pytest
import torch

from dsclip.data.workers import default_workers
from dsclip.errors import UserError
from dsclip.utils import machine

pytestmark = pytest.mark.quick
TOO_OLD = "CUDA initialization: The NVIDIA driver on your system is too old (found version 12020)."


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    chosen = ("DS_ACCELERATOR", "CUDA_VISIBLE_DEVICES", "RANK", "LOCAL_", "WORLD_SIZE", "SLURM_")
    monkeypatch.setattr(os, "environ", {name: v for name, v in os.environ.items() if not name.startswith(chosen)})


def without_cuda(monkeypatch, warning, error):
    def is_available():
        if warning:
            warnings.warn(warning, stacklevel=1)
        return False

    def init():
        raise RuntimeError(error)

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "init", init)


def with_gpus(monkeypatch, count, capability=(8, 9)):
    facts = {"is_available": True, "device_count": count, "set_device": None, "get_device_name": "GTX 1080"}
    facts |= {"get_device_capability": capability, "get_arch_list": ["sm_75", "sm_90", "compute_120"]}
    for name, value in facts.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)


@pytest.mark.parametrize("warning", [TOO_OLD, None], ids=["first call", "torch has warned before"])
def test_a_driver_that_is_too_old_stops_the_run(monkeypatch, warning):
    without_cuda(monkeypatch, warning, TOO_OLD)
    with pytest.raises(UserError, match=r"(?s)driver on your system is too old.*pip install.*cu126"):
        machine.local_device()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert machine.local_device().type == "cpu"


def test_a_machine_without_a_gpu_uses_its_cpu(monkeypatch):
    without_cuda(monkeypatch, None, "Found no NVIDIA driver on your system.")
    assert machine.local_device().type == "cpu"


def test_a_gpu_that_torch_has_no_kernels_for_stops_the_run(monkeypatch):
    with_gpus(monkeypatch, 1, capability=(6, 1))
    with pytest.raises(UserError, match="no kernels for the GTX 1080"):
        machine.local_device()


@pytest.mark.parametrize(("bound_cores", "visible_gpus", "gpu"), [(12, 1, 0), (12, 4, 2), (48, 4, 2)])
def test_under_srun_each_rank_uses_its_cores_and_its_gpu(monkeypatch, bound_cores, visible_gpus, gpu):
    """As in scripts/train.slurm. With --gpus-per-task=1, a task sees one GPU."""
    slurm = {"PROCID": 6, "LOCALID": 2, "STEP_NUM_TASKS": 8, "STEP_TASKS_PER_NODE": "4(x2)", "CPUS_PER_TASK": 12}
    os.environ |= {f"SLURM_{name}": str(value) for name, value in slurm.items()} | {"MASTER_ADDR": "127.0.0.1"}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(bound_cores)))
    with_gpus(monkeypatch, visible_gpus)
    machine.adopt_slurm_environment()
    assert (default_workers(), machine.ranks_on_node(), machine.local_device().index) == (11, 4, gpu)


def test_under_a_launcher_the_ranks_share_the_cores(monkeypatch):
    os.environ |= {"LOCAL_SIZE": "4", "WORLD_SIZE": "4"}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(48)))
    assert default_workers() == 11
