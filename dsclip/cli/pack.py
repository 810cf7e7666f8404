"""`dsclip pack`: writes any sources as shuffled, resized WebDataset shards."""

import dataclasses
from typing import Any

from dsclip.cli.options import PackConfig
from dsclip.config import DataConfig
from dsclip.data.find.resolver import Resolver
from dsclip.data.sample import Sample
from dsclip.data.tools.packing import ShardFolder, downscaled_jpeg
from dsclip.dist.machine import cores_per_rank
from dsclip.storage import run_folder
from dsclip.utils.console import notice, say
from dsclip.utils.redaction import public_flags
from dsclip.utils.units import pluralize


def run(config: PackConfig) -> dict[str, Any]:
    """Writes the shards, or resumes an interrupted job, and returns the counts."""
    dataset = Resolver(config.data, allow_held_out=True).dataset(config.data.train)
    # An interrupted job resumes only with the same flags. Those that change nothing in a shard are set to fixed
    # values here, so that they may differ.
    job_data_config = dataclasses.replace(config.data, workers=0, max_bad_share=DataConfig.max_bad_share)
    job_config = dataclasses.replace(config, out=".", data=job_data_config)
    job = public_flags(dataclasses.asdict(job_config))  # with credentials hidden, since it is written to a file
    order = dataset.order(config.seed)
    folder = ShardFolder(str(config.out), job | {"source": [dataset.fingerprint(), dataset.content_digests()]})

    def sample_id_at(position: int) -> int:
        return next(order.candidates(position))  # the later candidates are substitutes for a bad sample

    def downscale(_sample_id: int, sample: Sample) -> Sample:
        return dataclasses.replace(sample, image=downscaled_jpeg(sample.image, config.size, config.quality))

    result = folder.write(
        dataset,
        count=len(dataset),
        sample_id_at=sample_id_at,
        transform=downscale,
        shard_samples=config.shard_samples,
        workers=cores_per_rank() if config.data.workers is None else config.data.workers,
        max_bad_share=config.data.max_bad_share,
    )
    if bad_count := result["bad_samples"]:
        notice(f"Left out {pluralize(bad_count, 'bad sample')}. See {result['out'] / run_folder.BAD_SAMPLES}.")
    say(f"Wrote {pluralize(result['samples'], 'sample')} in {pluralize(result['shards'], 'shard')} to {result['out']}.")
    return result
