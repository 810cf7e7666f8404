"""The benchmarks measure what they name."""

import itertools
import statistics
import sys

import open_clip
import pytest
import torch
from support import reference
from support.harness import dsclip, on_ranks, shell, simulate_gpu
from support.samples import ds_config, encoded, image, weights, write_model

from dsclip.config import ModelConfig
from dsclip.models.loading.load import load_model
from scripts.benchmarks.shared import shards
from scripts.benchmarks.shared.sentence_transformers_peer import SAME_LOSS, Peer


def _one_sgd_step_of_sentence_transformers(exported, shard, lr):
    peer = Peer(exported, chunk=8)
    peer.gradient(itertools.islice(peer.read_chunks(str(shard), workers=0), 2))
    torch.optim.SGD(peer.model.parameters(), lr).step()
    peer.model[0].auto_model.save_pretrained(exported)


def test_sentence_transformers_takes_the_same_step(job):
    # Images of the model's size, which neither library resizes.
    job.use([(encoded(image(number, (16, 16))), caption) for number, (_, caption) in enumerate(job.pairs)])
    job.model, exported = write_model(job.folder / "long", text_cfg={"context_length": 77}), job.folder / "exported"
    dsclip(f"export {job.model}", {"format": "transformers", "out": exported})
    on_ranks(1, _one_sgd_step_of_sentence_transformers, exported, job.shard, 0.5)
    stepped = load_model(ModelConfig(str(exported))).state_dict()
    theirs = {name.removeprefix("text."): tensor for name, tensor in stepped.items()}
    ours = weights(job.train(ds_config(16, 8), **SAME_LOSS) / "model")
    errors = reference.update_errors(weights(job.model), ours, theirs)
    assert max(errors["image"], errors["text"]) < 1e-4


@pytest.mark.parametrize("is_real", [False, True])
def test_their_captions_are_distinct_and_as_long_as_the_webs(request, is_real):
    data = request.getfixturevalue("real_data") if is_real else None
    tokens = open_clip.tokenize(list(itertools.islice(shards.captions(data), 32768)))
    assert len(tokens.unique(dim=0)) > 0.999 * len(tokens)
    assert statistics.mean((tokens.argmax(1) + 1).tolist()) == pytest.approx(13.7, abs=0.5)


def _decodes_by_step(folder):
    simulate_gpu()
    from dsclip.data.transform import Transform
    from scripts.benchmarks.speed import throughput

    decode, decodes, by_step = Transform.decode, [], []
    Transform.decode = lambda *arguments: decodes.append(1) or decode(*arguments)

    class Counting(throughput.Clock):
        def tick(self):
            by_step.append(len(decodes))
            decodes.clear()
            super().tick()

    throughput.WORKERS, pattern = 0, shards.write_shards(folder, None, 2, 16)
    case = throughput.baselines(small=True)[1].versus(
        "dsclip", memory_fraction=None, steps=throughput.StepCounts(1, 1, 3)
    )
    with pytest.raises(throughput.Finished):
        throughput.train_dsclip(case, pattern, Counting(case.steps), 0)
    return by_step


def test_the_row_without_the_loader_decodes_nothing(tmp_path):
    (by_step,) = on_ranks(1, _decodes_by_step, tmp_path / "shards")
    # The first step on the held batch is not timed.
    assert by_step[1] == 16 and by_step[3:] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("simulated", ["", "1"])
def test_the_targets_table_is_written(simulated):
    words = ["-m", "scripts.benchmarks.targets", "--small", "--rounds", 1, "--only", "memory", "time"]
    assert shell(sys.executable, *words, DSCLIP_SIMULATE_GPU=simulated).count("**") >= 4
