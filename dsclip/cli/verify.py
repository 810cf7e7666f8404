"""`dsclip verify`: checks two small training steps against plain PyTorch."""

from typing import Any

from dsclip.cli.options import VerifyConfig
from dsclip.dist.supervisor import supervised
from dsclip.verify.comparison import compare_with_plain_pytorch


def run(config: VerifyConfig) -> dict[str, Any]:
    """Runs the comparison on every rank, and returns the first rank's verdict."""
    with supervised(config.timeout) as (comm, _):
        verdict = compare_with_plain_pytorch(config, config.pairs, comm)
        verdicts_by_rank = comm.exchange("verdict", verdict)
        return verdicts_by_rank[0]
