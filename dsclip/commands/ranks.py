"""For the commands that run on several ranks."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from dsclip.errors import UserError, first_line
from dsclip.training.supervisor import Supervisor
from dsclip.utils.comm import COLLECTIVE_TIMEOUT, Comm, join


@contextmanager
def supervised(timeout: float = 60) -> Iterator[tuple[Comm, Supervisor]]:
    """Join the other ranks. Whatever goes wrong on one then ends them all, with its cause."""
    comm = join()
    supervisor = Supervisor(comm, timeout)
    supervisor.watch()
    try:
        yield comm, supervisor
        supervisor.finish()
    except (UserError, OSError) as error:
        supervisor.give_up(str(error))
    except Exception as error:
        if "Timed out waiting" in str(error):  # gloo's words. The other ranks live, or the supervisor would have said
            supervisor.give_up(
                f"Rank {comm.rank} waited {COLLECTIVE_TIMEOUT.seconds // 60} minutes for the others. "
                "One of them is stuck, or the run was paused for that long."
            )
        if isinstance(error, dist.DistError) or "gloo" in str(error):
            supervisor.lost_contact(first_line(error))
        traceback.print_exc()
        supervisor.give_up(f"Rank {comm.rank} failed with {type(error).__name__}: {first_line(error)}")
    dist.destroy_process_group()
