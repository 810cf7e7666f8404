"""Detects and unscrambles what dsclip 0.1 saved under DeepSpeed's "round_robin_gradients".

With that key, ZeRO 1 and 2 deal each group's parameters out to the ranks like cards before they flatten them, while
DeepSpeed's map of the flat vector still gives the first order. So the stored pieces hold all of the flat vector,
under the wrong names. In 16 bits, the fp32 weights were also filled through that map, so the first update scrambled
the very weights under training. In later releases, the key does not reach DeepSpeed.

A piece is the slice of one parameter that one rank wrote.
"""

import math
from enum import Enum
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsclip.errors import UserError, require
from dsclip.storage import run_folder
from dsclip.utils.state import SliceReader

ROUND_ROBIN_KEY = '"round_robin_gradients"'
"""The DeepSpeed key, quoted for use in messages."""
SETTING_NAME = "ds_config.zero_optimization.round_robin_gradients"
"""The name under which a run's recorded settings hold that key."""
PieceLayout = set[tuple[str, int, int]]
"""For each stored piece of a parameter: (the parameter's name, the piece's start, the rank that wrote it)."""


class Harm(Enum):
    """What "round_robin_gradients" scrambled in a run."""

    SAVES = "only what was saved"
    TRAINING = "the starting weights too"


def harm_to_run(identity: dict[str, Any], run: Path) -> Harm | None:
    """Returns what "round_robin_gradients" scrambled in a run, or None if nothing.

    `identity` holds the run's recorded settings, and `run` is its folder.
    """
    settings = identity.get("adjustable", {})

    def ds_setting(path: str) -> Any:
        return settings.get(f"ds_config.{path}")

    is_on = str(settings.get(SETTING_NAME)).lower() in ("true", "1", "yes", "on")
    stage = ds_setting("zero_optimization.stage")
    if not is_on or settings["ranks"] == 1 or stage == 3:
        return None
    enabled_precisions = [name for name in ("bf16", "fp16") if ds_setting(f"{name}.enabled") in (True, 1)]
    precision = enabled_precisions[0] if enabled_precisions else "fp32"
    if precision == "fp32" and "auto" in (ds_setting("bf16.enabled"), ds_setting("fp16.enabled")):
        # The settings do not show what "auto" came to, but run.json's summary does.
        summary = run_folder.read_json(run / run_folder.SUMMARY).get("summary", {})
        if "precision" not in summary:
            raise UserError(
                f"{ROUND_ROBIN_KEY} may have damaged the run in {run}, and only its run.json could tell how."
            )
        precision_in_summary = summary["precision"].split(",")[0]
        # Under autocast, the weights stayed in fp32.
        precision = "fp32" if "autocast" in precision_in_summary else precision_in_summary
    if precision == "fp32":
        return Harm.SAVES if stage in (1, 2) else None
    offloads_optimizer = ds_setting("zero_optimization.offload_optimizer.device") == "cpu"
    if precision == "bf16" and stage != 2 and not offloads_optimizer:
        return None  # DeepSpeed's bf16 optimizer does not know the key
    return Harm.TRAINING


class RoundRobin:
    """Works out where each parameter's values really lie in a scrambled checkpoint."""

    def __init__(self, sizes: dict[str, int], pieces: PieceLayout, world: int) -> None:
        """`sizes` has each trained parameter's number of elements, in the optimizer's order.

        `pieces` are those of the checkpoint, and `world` is the number of ranks that wrote it.
        """
        self._sizes, self._world = sizes, world
        self._groups = self._find_groups(pieces)
        expected_pieces = {piece for group in self._groups for piece in self._expected_pieces(group)}
        require(
            pieces == expected_pieces,
            f"A checkpoint is damaged by {ROUND_ROBIN_KEY}, in a layout that cannot be repaired.",
        )

    def _offsets(self, names: list[str]) -> dict[str, int]:
        """Returns each parameter's offset in a flat vector that holds them in this order."""
        offsets = accumulate((self._sizes[name] for name in names), initial=0)
        return dict(zip(names, offsets, strict=False))  # the last offset is the vector's end

    def _find_groups(self, pieces: PieceLayout) -> list[list[str]]:
        """Returns the parameters' names, split into the optimizer's groups.

        Each group is partitioned over all ranks in order, so a new group begins where rank 0 comes again.
        """
        groups: list[list[str]] = []
        is_past_rank_0 = True
        for name in self._sizes:
            ranks = {rank for piece_name, _, rank in pieces if piece_name == name}
            if is_past_rank_0 and (0 in ranks or not groups):
                groups.append([])
            groups[-1].append(name)
            is_past_rank_0 = any(rank > 0 for rank in ranks)
        return groups

    def _expected_pieces(self, group: list[str]) -> PieceLayout:
        """Returns the pieces that ZeRO cuts a group into. Each rank gets an equal, even number of elements."""
        group_size = sum(self._sizes[name] for name in group)
        partition_size = 2 * math.ceil(group_size / (2 * self._world))
        pieces = set()
        for name, offset in self._offsets(group).items():
            first_rank, last_rank = offset // partition_size, (offset + self._sizes[name] - 1) // partition_size
            for rank in range(first_rank, last_rank + 1):
                start_in_parameter = max(0, rank * partition_size - offset)
                pieces.add((name, start_in_parameter, rank))
        return pieces

    def repaired(self, read_stored: SliceReader) -> SliceReader:
        """Returns a reader of the true values, given a reader of the values as they are stored.

        A reader takes (a parameter's name, start, size), and returns that slice of the flattened parameter.
        """
        # For each parameter: its true offset in its group's flat vector, and the offsets that the group was saved by.
        layouts: dict[str, tuple[int, dict[str, int]]] = {}
        for group in self._groups:
            # Rank 0's parameters come first, then rank 1's, and so on, as they were dealt out.
            true_order = [name for rank in range(self._world) for name in group[rank :: self._world]]
            stored_offsets = self._offsets(group)
            layouts |= {name: (offset, stored_offsets) for name, offset in self._offsets(true_order).items()}

        def read(name: str, start: int, size: int) -> Tensor:
            if name not in layouts or size == 0:
                return read_stored(name, start, size)
            true_offset, stored_offsets = layouts[name]
            start_in_group = true_offset + start
            parts = []
            for stored_name, offset in stored_offsets.items():
                # The wanted values overlap those that were stored under this name from `low` to `high`.
                low = max(start_in_group - offset, 0)
                high = min(start_in_group + size - offset, self._sizes[stored_name])
                if low < high:
                    parts.append(read_stored(stored_name, low, high - low))
            return torch.cat(parts)

        return read
