"""Checks of a user's own towers. They refuse towers whose gradient would be wrong, or whose ranks would deadlock.

A chunk is the rows of a batch that go through a tower at once. The probe is a few fixed images and captions.
"""

import random
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dsclip.dist.comm import Comm
from dsclip.errors import UserError, require
from dsclip.models.custom.model import CustomModel, probe_inputs
from dsclip.models.formats import probe
from dsclip.models.towers.pair import SIDES, Towers
from dsclip.utils.seeds import seeded, seeded_host_generators

EMBEDDING_TOLERANCE = 1e-4
"""Unit-length embeddings that differ only by the order of fp32 sums are closer than this."""
BRANCH_TRIALS = 4
"""How many inputs and seeds `forbid_branches` tries."""
_CPU = torch.device("cpu")


def _training_towers(model: CustomModel) -> Towers:
    """Returns the towers in training mode, except for BatchNorm, whose statistics no check may change."""
    towers = model.towers()
    for norm in model.updating_batch_norms():
        norm.eval()
    return towers


@torch.no_grad()
def require_exact_replay(model: CustomModel) -> None:
    """Raises UserError unless a row's embedding depends only on that row and on torch's random state.

    The gradient cache needs that, since it runs each chunk twice.
    """
    for side, inputs in probe_inputs(model).items():
        _require_no_state(model, side, inputs)
        _require_independent_rows(model, side, inputs)


def _require_no_state(model: CustomModel, side: str, inputs: Tensor) -> None:
    """Raises UserError if the tower changes a buffer, draws from another generator than torch's, or varies by call."""
    towers, module = _training_towers(model), model.module(side)
    buffers_before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    with seeded_host_generators(0):
        states_before = _python_and_numpy_random_states()
        first_embeddings = towers(side, inputs)
        uses_other_generators = _python_and_numpy_random_states() != states_before
    with seeded_host_generators(0):
        second_embeddings = towers(side, inputs)
    changed_buffers = [
        name
        for name, buffer in module.named_buffers()
        if name in buffers_before and not buffer.equal(buffers_before[name])
    ]
    require(
        not changed_buffers,
        f"The {side} tower changes its buffer {', '.join(changed_buffers[:3])} as it runs. Each chunk runs twice, "
        "so only BatchNorm may keep running statistics.",
    )
    require(first_embeddings.isfinite().all(), f"The {side} tower gives embeddings that are not finite.")
    require(
        not uses_other_generators and probe.distance(first_embeddings, second_embeddings) <= EMBEDDING_TOLERANCE,
        f"The {side} tower gives other embeddings when a chunk is run again, so its gradient would be wrong.\n"
        "Draw its random numbers from torch's own generator, and keep no state between calls.",
    )


def _python_and_numpy_random_states() -> tuple[Any, ...]:
    """Returns the states of Python's and numpy's generators, in a form that can be compared with ==."""
    numpy_state: Any = np.random.get_state()
    _, keys, position, *_ = numpy_state
    return random.getstate(), keys.tobytes(), position


def _require_independent_rows(model: CustomModel, side: str, inputs: Tensor) -> None:
    """Raises UserError if a row's embedding changes with the other rows of its chunk, in training or in evaluation."""
    towers = _training_towers(model)

    def embed_first_row(rows: list[int]) -> Tensor:
        with seeded(0, _CPU):  # with the same seed and shape, both calls get the same dropout
            return towers(side, inputs[rows])[:1]

    # Row 0 goes through the tower twice, each time with other rows beside it.
    training_distance = probe.distance(embed_first_row([0, 1, 2, 3]), embed_first_row([0, 2, 2, 2]))
    towers.eval()
    among_others, alone = towers(side, inputs)[2:3], towers(side, inputs[2:3])
    evaluation_distance = probe.distance(among_others, alone)
    require(
        max(training_distance, evaluation_distance) <= EMBEDDING_TOLERANCE,
        f"In the {side} tower, an input's embedding depends on the other rows of its chunk, so the gradient would "
        "depend on the chunks' size.\nLook for a mean or a softmax over the first dimension, or for attention without "
        "batch_first=True.",
    )


def require_new_modules(model: CustomModel, second_model: CustomModel) -> None:
    """Raises UserError if two calls of the user's `towers` function gave models that share a parameter."""
    require(
        set(model.clip.parameters()).isdisjoint(second_model.clip.parameters()),
        "towers= must build new modules at each call, since DeepSpeed takes over those that it trains.\n"
        "Create or load them inside the function.",
    )


def require_same_on_all_ranks(model: CustomModel, comm: Comm) -> None:
    """Raises UserError unless all ranks built the same weights. Every rank must call it.

    It compares each tensor's sums within a tolerance, since machines may round random weights differently.
    """
    sums = {}
    for name, tensor in model.state_dict().items():
        finite_values = tensor.double().nan_to_num(nan=0, posinf=0, neginf=0)
        sums[name] = [float(finite_values.abs().sum()), float(finite_values.sum())]
    rank_0_sums, *sums_of_other_ranks = comm.exchange("own weights", sums)

    def matches_rank_0(rank_sums: dict[str, list[float]], name: str) -> bool:
        if name not in rank_0_sums or name not in rank_sums:
            return False
        absolute_sum, _ = rank_0_sums[name]
        return np.allclose(rank_0_sums[name], rank_sums[name], rtol=0, atol=1e-7 * absolute_sum)

    for rank, rank_sums in enumerate(sums_of_other_ranks, 1):
        for name in rank_0_sums | rank_sums:
            require(
                matches_rank_0(rank_sums, name),
                f"Rank {rank} built other towers than rank 0: they differ in {name}.\n"
                "dsclip seeds torch, numpy and random before it calls towers=. Draw from those, or load the same file.",
            )


class _LayerOrderGuard:
    """Hooks that raise UserError when a tower calls other layers, or in another order, than in its first pass.

    The error comes before the unexpected layer runs, and so before its collective could make the ranks deadlock.
    """

    def __init__(self, side: str, module: nn.Module, zero_stage: int) -> None:
        self._side, self._zero_stage = side, zero_stage
        self._expected_layers: dict[bool, list[str]] = {}
        """The layers' names in the order of the first pass, by whether that pass was in training mode."""
        self._called_layers: list[str] | None = None
        """The layers that the current pass has called so far. None between passes."""
        self._is_training = False
        module.register_forward_pre_hook(self._on_tower_start)
        for name, layer in module.named_modules():
            if any(True for _ in layer.parameters(recurse=False)):
                layer.register_forward_pre_hook(partial(self._on_layer_call, name or "the tower itself"))
        module.register_forward_hook(self._on_tower_end)

    def _on_tower_start(self, module: nn.Module, _: object) -> None:
        self._called_layers, self._is_training = [], module.training

    def _on_layer_call(self, name: str, *_: object) -> None:
        if self._called_layers is None:  # a checkpointed block is recomputed outside the tower's call
            return
        position, expected = len(self._called_layers), self._expected_layers.get(self._is_training)
        # The first pass has no expectation yet. The slice is empty if this pass calls more layers than the first did.
        if expected is not None and expected[position : position + 1] != [name]:
            self._refuse(name)
        self._called_layers.append(name)

    def _on_tower_end(self, *_: object) -> None:
        called, self._called_layers = self._called_layers or [], None
        expected = self._expected_layers.setdefault(self._is_training, called)
        if len(called) < len(expected):
            self._refuse(expected[len(called)])

    def _refuse(self, layer_name: str) -> None:
        self._called_layers = None
        raise UserError(
            f"The {self._side} tower does not always run the same layers, such as {layer_name}. At ZeRO stage "
            f'{self._zero_stage} all ranks must.\nSet "zero_optimization.stage" to 0, or always run each layer.'
        )


@torch.no_grad()
def forbid_branches(model: CustomModel, stage: int) -> None:
    """Refuses towers that choose their layers by the data or at random. `stage` is the run's ZeRO stage.

    It tries a few inputs now, and leaves hooks on the towers that raise UserError if they branch later.
    """
    inputs = probe_inputs(model)
    for side in SIDES:
        if stage < 3 and not model.trained_parameters(side):  # a frozen tower has collectives only at ZeRO 3
            continue
        _LayerOrderGuard(side, model.module(side), stage)  # its hooks stay on the module
        towers = _training_towers(model)
        for trial in range(BRANCH_TRIALS):
            with seeded(trial, _CPU):
                towers(side, inputs[side][trial : trial + 1])
        towers.eval()(side, inputs[side])
