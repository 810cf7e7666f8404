"""Pixels reach a GPU through a thread of their own, which a pass that breaks off leaves in order."""

import threading

import pytest
import torch
from support import reference
from support.harness import PATIENCE, on_ranks, simulate_gpu, words
from support.many_runs import fit_all
from support.samples import ds_config


def _staged_chunks():
    """The threads that gathered, and the chunks that arrived. Each chunk is used only once a later one is gathered."""
    simulate_gpu()
    from dsclip.step.passes.staging import prefetch_to_gpu

    threads, gathered = set(), [threading.Event() for _ in range(6)]

    def chunks():
        for number, event in enumerate(gathered):
            threads.add(threading.current_thread().name)
            event.set()
            yield torch.full((2, 3), number, dtype=torch.uint8)

    arrived = []
    for number, chunk in enumerate(prefetch_to_gpu(chunks(), torch.device("cuda", 0))):
        # Nothing asks for a chunk here, so only another thread can gather the one after the next.
        assert gathered[min(number + 2, 5)].wait(PATIENCE / 2)
        assert not any(event.is_set() for event in gathered[number + 3 :]) and chunk.is_cuda
        arrived.append(int(chunk[0, 0]))
    return threads, arrived


def test_later_chunks_are_gathered_on_another_thread_while_one_computes():
    ((threads, arrived),) = on_ranks(1, _staged_chunks)
    assert arrived == list(range(6)) and all(name.startswith("dsclip-staging") for name in threads)


def _break_off_and_fail():
    simulate_gpu()
    from dsclip.errors import UserError
    from dsclip.memory.retry import release_memory
    from dsclip.step.passes.staging import prefetch_to_gpu

    device, may_finish, finished = torch.device("cuda", 0), threading.Event(), []

    def slow_chunks():
        yield from torch.zeros(2, 1, 3)
        finished.append(may_finish.wait(PATIENCE))
        yield torch.zeros(1, 3)

    next(prefetch_to_gpu(slow_chunks(), device))
    threading.Timer(0.5, may_finish.set).start()
    release_memory()
    assert finished == [True]

    def failing_chunks():
        yield torch.zeros(1, 3)
        raise UserError("the sample has changed")

    with pytest.raises(UserError, match="has changed"):
        list(prefetch_to_gpu(failing_chunks(), device))


def test_a_retry_waits_for_the_thread_and_the_loaders_errors_reach_the_step():
    on_ranks(1, _break_off_and_fail)


def _fit_decoding_again(flags):
    simulate_gpu()
    from dsclip.data.load.buffer import BufferPlan

    BufferPlan.for_capacity = lambda images, rows, workers: BufferPlan(
        rows, piece_size=2, kept_pieces=0, preloaded_pieces=0, streamed_pieces=1
    )
    fit_all([flags])


def test_without_workers_that_thread_reads_a_table_too(job):
    for number, (png, _) in enumerate(job.pairs):
        (job.folder / f"{number}.png").write_bytes(png)
    lines = [f"{number}.png,{caption}\n" for number, (_, caption) in enumerate(job.pairs)]
    (job.folder / "pairs.csv").write_text("file,caption\n" + "".join(lines))
    flags = job.flags(ds_config(32, 8), data__train=job.folder / "pairs.csv")
    on_ranks(1, _fit_decoding_again, words(flags))
    reference.assert_same_update(job, flags["out"], reference.train(job)[0])
