import dataclasses
from typing import Any

from dsclip import rundir
from dsclip.comm import cores_per_rank
from dsclip.commands import PackConfig
from dsclip.console import counted, notice, say
from dsclip.data.order import Order
from dsclip.data.packing import ShardFolder, reduced
from dsclip.data.sample import Sample
from dsclip.data.sources import open_dataset


def run(config: PackConfig) -> dict[str, Any]:
    dataset = open_dataset(config.data.train, config.data)
    job = dataclasses.asdict(dataclasses.replace(config, out=".", data=dataclasses.replace(config.data, workers=0)))
    order = Order(dataset.starts, dataset.window, config.seed)
    result = ShardFolder(str(config.out), job | {"source": dataset.fingerprint()}).write(
        dataset,
        len(dataset),
        lambda position: next(order.candidates(position)),
        lambda _, sample: Sample(reduced(sample.picture, config.size, config.quality), sample.captions),
        config.shard_samples,
        cores_per_rank() if config.data.workers is None else config.data.workers,
    )
    if result["bad_samples"]:
        notice(f"Left out {counted(result['bad_samples'], 'bad sample')}. See {result['out'] / rundir.BAD_SAMPLES}.")
    say(f"Wrote {counted(result['samples'], 'sample')} in {counted(result['shards'], 'shard')} to {result['out']}.")
    return result
