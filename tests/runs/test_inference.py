"""Every command that embeds takes a GPU's fast precision, and retries where that or the memory fails."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.harness import on_ranks, simulate_gpu
from support.samples import WEIGHTS, weights, write_model

from dsclip import UserError, load

CAPTIONS = ["a dog", "two red boats on a beach"]


def _precisions_on_a_gpu(typed, model):
    """The types that the towers' products come in, under a command or else under `load`."""
    simulate_gpu()
    from dsclip.cli.main import run
    from dsclip.models.towers.image import FastViT
    from dsclip.models.towers.text import CausalText

    seen = set()

    def noting(forward):
        def noted(*arguments):
            output = forward(*arguments)
            seen.add(output.dtype)
            return output

        return noted

    FastViT.forward, CausalText.forward = noting(FastViT.forward), noting(CausalText.forward)
    run(typed.split()) if typed else load(model).encode_texts(CAPTIONS)
    return seen


def test_on_a_gpu_every_command_embeds_in_fp16_unless_told_otherwise(job):
    model, out = f"--model.name {job.model}", job.folder
    commands = [
        f"embed {job.shard} {model} --out {out}/fast",
        f"search {out}/fast dog",
        f"evaluate {job.model} --data.val {job.shard}",
        f"filter {job.shard} {model} --top 0.5 --out {out}/filtered",
        f"check {job.shard} {model} --out {out}/check",
        "",
        f"embed {job.shard} {model} --out {out}/exact --precision fp32",
        f"search {out}/fast dog --precision bf16",
    ]
    commands = [typed + " --data.workers 0" * (str(job.shard) in typed) for typed in commands]
    found = [on_ranks(1, _precisions_on_a_gpu, typed, job.model)[0] for typed in commands]
    assert found == [{torch.float16}] * 6 + [{torch.float32}, {torch.bfloat16}]
    fast, exact = (np.load(out / name / "images.npy") for name in ("fast", "exact"))
    assert fast.dtype == np.float32 and 0 < np.linalg.norm(fast - exact, axis=1).max() < 5e-3


def test_a_model_that_overflows_fp16_runs_in_fp32(tmp_path, capsys):
    folder = write_model(tmp_path / "model")
    state = weights(folder)
    state["transformer.resblocks.0.mlp.c_fc.bias"] += 1e5
    save_file(state, folder / WEIGHTS)
    exact, fast = (load(folder, device="cpu", precision=name).encode_texts(CAPTIONS) for name in ("fp32", "fp16"))
    assert torch.equal(fast, exact) and exact.isfinite().all() and "overflows fp16" in capsys.readouterr().err
    with pytest.raises(UserError, match="precision must be one of auto, fp32"):
        load(folder, precision="half")


def test_the_encoder_takes_smaller_chunks_when_memory_runs_out(job, monkeypatch):
    encoder, images = load(job.model, device="cpu"), [png for png, _ in job.pairs]
    expected, forward = encoder.encode_images(images), encoder._embedder.encode

    def with_room_for_three(side, inputs):
        if len(inputs) > 3:
            raise torch.OutOfMemoryError("out of memory")
        return forward(side, inputs)

    monkeypatch.setattr(encoder._embedder, "encode", with_room_for_three)
    torch.testing.assert_close(encoder.encode_images(images), expected)


def test_an_array_that_the_caller_refills_is_embedded_as_it_was(job):
    frame, encoder = np.zeros((16, 16, 3), np.uint8), load(job.model, device="cpu")
    levels = range(0, 250, 10)
    refilled = encoder.encode_images(frame for level in levels if frame.fill(level) is None)
    assert torch.equal(refilled, encoder.encode_images([np.full_like(frame, level) for level in levels]))
