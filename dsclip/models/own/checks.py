"""Refuses towers whose gradient would be wrong, or whose ranks would wait for each other for ever."""

import random
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dsclip.dist.comm import Comm
from dsclip.errors import UserError, require
from dsclip.models.own.model import OwnModel, probe_inputs
from dsclip.models.towers.pair import SIDES, Towers
from dsclip.utils.seeds import seeded, seeded_everywhere

SAME_EMBEDDING = 1e-4
"""The distance between unit-length embeddings that another order of fp32 sums stays below."""
BRANCH_TRIALS = 4
_CPU = torch.device("cpu")


def _in_training(model: OwnModel) -> Towers:
    """The towers as they train, but with BatchNorm on its running statistics, which no check may move."""
    towers = model.towers()
    for norm in model.moving_norms():
        norm.eval()
    return towers


@torch.no_grad()
def require_exact_replay(model: OwnModel) -> None:
    """The gradient cache runs each chunk twice, and needs a row's embedding to depend on nothing but that row."""
    for side, inputs in probe_inputs(model).items():
        _require_no_state(model, side, inputs)
        _require_independent_rows(model, side, inputs)


def _require_no_state(model: OwnModel, side: str, inputs: Tensor) -> None:
    towers, module = _in_training(model), model.module(side)
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    with seeded_everywhere(0):
        before = _other_random_states()
        first = towers(side, inputs)
        draws_elsewhere = _other_random_states() != before
    with seeded_everywhere(0):
        second = towers(side, inputs)
    moved = [name for name, now in module.named_buffers() if name in buffers and not now.equal(buffers[name])]
    require(
        not moved,
        f"The {side} tower changes its buffer {', '.join(moved[:3])} as it runs. Each chunk runs twice, so only "
        "BatchNorm may keep running statistics.",
    )
    require(first.isfinite().all(), f"The {side} tower gives embeddings that are not finite.")
    require(
        not draws_elsewhere and _distance(first, second) <= SAME_EMBEDDING,
        f"The {side} tower gives other embeddings when a chunk is run again, so its gradient would be wrong.\n"
        "Draw its random numbers from torch's own generator, and keep no state between calls.",
    )


def _other_random_states() -> tuple[Any, ...]:
    of_numpy: Any = np.random.get_state()
    return random.getstate(), of_numpy[1].tobytes(), of_numpy[2]


def _require_independent_rows(model: OwnModel, side: str, inputs: Tensor) -> None:
    towers = _in_training(model)

    def first_row(rows: list[int]) -> Tensor:
        with seeded(0, _CPU):  # equal shapes then get equal dropout
            return towers(side, inputs[rows])[:1]

    in_training = _distance(first_row([0, 1, 2, 3]), first_row([0, 2, 2, 2]))
    towers.eval()
    in_evaluation = _distance(towers(side, inputs)[2:3], towers(side, inputs[2:3]))
    require(
        max(in_training, in_evaluation) <= SAME_EMBEDDING,
        f"In the {side} tower, an input's embedding depends on the other rows of its chunk, so the gradient would "
        "depend on the chunks' size.\nLook for a mean or a softmax over the first dimension, or for attention without "
        "batch_first=True.",
    )


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).norm(dim=1).max())


def require_new_modules(model: OwnModel, again: OwnModel) -> None:
    """`again` is from a second call of the user's function."""
    require(
        set(model.clip.parameters()).isdisjoint(again.clip.parameters()),
        "towers= must build new modules at each call, since DeepSpeed takes over those that it trains.\n"
        "Create or load them inside the function.",
    )


def require_same_on_all_ranks(model: OwnModel, comm: Comm) -> None:
    """Every rank must call it. Sums stand for the tensors, since machines may round random weights otherwise."""
    weights = {name: tensor.double().nan_to_num(0, 0, 0) for name, tensor in model.state_dict().items()}
    sums = {name: [float(tensor.abs().sum()), float(tensor.sum())] for name, tensor in weights.items()}
    first, *others = comm.exchange("own weights", sums)
    for rank, theirs in enumerate(others, 1):
        for name in first | theirs:
            is_same = name in first and name in theirs
            require(
                is_same and np.allclose(first[name], theirs[name], rtol=0, atol=1e-7 * first[name][0]),
                f"Rank {rank} built other towers than rank 0: they differ in {name}.\n"
                "dsclip seeds torch, numpy and random before it calls towers=. Draw from those, or load the same file.",
            )


class _FixedPath:
    """Stops a tower before it calls another layer than it did at the start, and so before that layer's collective."""

    def __init__(self, side: str, module: nn.Module, stage: int) -> None:
        self._side, self._stage = side, stage
        self._expected: dict[bool, list[str]] = {}
        """The layers' names in order, in training and in evaluation."""
        self._called: list[str] | None = None
        self._is_training = False
        module.register_forward_pre_hook(self._begin)
        for name, layer in module.named_modules():
            if any(True for _ in layer.parameters(recurse=False)):
                layer.register_forward_pre_hook(partial(self._note, name or "the tower itself"))
        module.register_forward_hook(self._end)

    def _begin(self, module: nn.Module, _: object) -> None:
        self._called, self._is_training = [], module.training

    def _note(self, name: str, *_: object) -> None:
        if self._called is None:  # a checkpointed block is recomputed outside the tower's call
            return
        position, expected = len(self._called), self._expected.get(self._is_training)
        if expected is not None and expected[position : position + 1] != [name]:
            self._refuse(name)
        self._called.append(name)

    def _end(self, *_: object) -> None:
        called, self._called = self._called or [], None
        expected = self._expected.setdefault(self._is_training, called)
        if len(called) < len(expected):
            self._refuse(expected[len(called)])

    def _refuse(self, layer: str) -> None:
        self._called = None
        raise UserError(
            f"The {self._side} tower does not always run the same layers, such as {layer}. At ZeRO stage "
            f'{self._stage} all ranks must.\nSet "zero_optimization.stage" to 0, or always run each layer.'
        )


@torch.no_grad()
def forbid_branches(model: OwnModel, stage: int) -> None:
    """Refuse towers that choose their layers by the data or at random: now if the probe shows it, or when they do."""
    inputs = probe_inputs(model)
    for side in SIDES:
        if stage < 3 and not model.trained_parameters(side):
            continue
        _FixedPath(side, model.module(side), stage)
        towers = _in_training(model)
        for trial in range(BRANCH_TRIALS):
            with seeded(trial, _CPU):
                towers(side, inputs[side][trial : trial + 1])
        towers.eval()(side, inputs[side])
