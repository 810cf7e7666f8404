"""Maps each parameter to its fp32 master weights and optimizer state on this rank, at any ZeRO stage.

ZeRO flattens the parameters of a group into one fp32 tensor, and gives each rank a partition of it. Here such a
partition is called a *vector*. At stage 0 each parameter is its own vector. A method that takes `vectors` takes any
list laid out in the same way, such as the weights, an Adam moment or the EMA.

Checkpoints and the EMA encoders are built on this one map, so neither knows about stages.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dsclip.dist.comm import Comm
from dsclip.engine.optim.muon import MatrixShape, MatrixSlice, Muon
from dsclip.engine.startup import deepspeed
from dsclip.utils.state import Pieces, SliceReader


@dataclass(frozen=True)
class Fragment:
    """The contiguous part of one parameter that this rank holds in one of its vectors."""

    name: str
    """The parameter's name."""
    start: int
    """The fragment's first element, as an index into the flattened parameter."""
    size: int
    """The number of elements."""
    vector_index: int
    """The index of the vector that holds the fragment."""
    offset: int
    """The fragment's first element, as an index into that vector."""


class MasterWeights:
    """The map from each trained parameter to the optimizer's flat fp32 vectors on this rank."""

    def __init__(self, zero: Any, stage: int, parameters: dict[str, nn.Parameter], comm: Comm) -> None:
        """`zero` is the optimizer of DeepSpeed's engine. From stage 1 on, it wraps torch's."""
        self._zero, self._stage, self._parameters, self._comm = zero, stage, parameters, comm
        self.optimizer: torch.optim.Optimizer = zero.optimizer if stage else zero
        # ZeRO 3 empties a parameter, and keeps its real shape in `ds_shape`.
        self.shapes = {name: tuple(getattr(p, "ds_shape", p.shape)) for name, p in parameters.items()}
        self._vectors: list[Tensor]
        if stage == 0:
            self._vectors = list(parameters.values())
        elif stage == 3:
            self._vectors = list(zero.fp32_partitioned_groups_flat)
        else:
            self._vectors = [group["params"][0] for group in self.optimizer.param_groups]
        self.weights = [vector.detach() for vector in self._vectors]
        """The trained weights. These views keep them even while `copy_to_towers` points the vectors elsewhere."""
        self.fragments = [fragment for fragment in self._locate_fragments(parameters) if fragment.size > 0]
        self._needs_recovery = False
        """Whether an error has left weights other than the trained ones in the towers."""

    def _locate_fragments(self, parameters: dict[str, Any]) -> Iterator[Fragment]:
        """Yields this rank's fragment of each parameter, from DeepSpeed's own records. Some may be empty."""
        for index, (name, parameter) in enumerate(parameters.items()):
            if self._stage == 0:
                yield Fragment(name, start=0, size=parameter.numel(), vector_index=index, offset=0)
            elif self._stage == 3:
                # Every parameter is padded and split evenly. Its weights lie where `grad_position` has its gradient.
                vector_index, offset, partition_size = self._zero.grad_position[self._zero.get_param_id(parameter)]
                start = partition_size * self._comm.rank
                size = min(partition_size, parameter.ds_numel - start)
                yield Fragment(name, start=start, size=size, vector_index=vector_index, offset=offset)
            elif (mapping := parameter._hp_mapping) is not None:
                # At stages 1 and 2, "lp" (low precision) is the parameter, and "hp" (high precision) the fp32 vector.
                in_parameter, in_vector = mapping.lp_fragment_address, mapping.hp_fragment_address
                yield Fragment(
                    name,
                    start=int(in_parameter.start),
                    size=int(in_parameter.numel),
                    vector_index=mapping.param_group_index,
                    offset=int(in_vector.start),
                )

    def _views(self, vectors: Sequence[Tensor | None]) -> Iterator[tuple[Fragment, Tensor]]:
        """Yields each fragment with a view of it in `vectors`. Vectors that are None are skipped."""
        for fragment in self.fragments:
            if (vector := vectors[fragment.vector_index]) is not None:
                yield fragment, vector.view(-1).narrow(0, fragment.offset, fragment.size)

    def matrices(self, shapes: dict[str, MatrixShape]) -> dict[Tensor, list[MatrixSlice]]:
        """Returns, for `Muon.bind`, this rank's slices of these parameters by vector. Every rank must call it."""
        local_fragments = {fragment.name: fragment for fragment in self.fragments if fragment.name in shapes}
        local_index_and_size = {
            name: [fragment.vector_index, fragment.size] for name, fragment in local_fragments.items()
        }
        # Any one rank's fragment tells a matrix's vector, and by its size whether the matrix is split.
        index_and_size_by_name: dict[str, list[int]] = {}
        for rank_index_and_size in self._comm.exchange("matrices", local_index_and_size):
            index_and_size_by_name |= rank_index_and_size

        slices = defaultdict(list)
        for name, shape in shapes.items():
            vector_index, size_on_one_rank = index_and_size_by_name[name]
            empty_fragment = Fragment(name, start=0, size=0, vector_index=vector_index, offset=0)
            fragment = local_fragments.get(name, empty_fragment)
            spans_ranks = size_on_one_rank < math.prod(shape)
            matrix = MatrixSlice(shape, fragment.start, fragment.size, fragment.offset, spans_ranks)
            slices[self._vectors[vector_index]].append(matrix)
        return dict(slices)

    def pieces(self, vectors: Sequence[Tensor | None]) -> Pieces:
        """Returns this rank's slices of `vectors` to save, by parameter name and start. No element is on two ranks."""
        if self._stage == 0 and self._comm.rank > 0:  # rank 0 has the same values
            return {}
        return {(fragment.name, fragment.start): view for fragment, view in self._views(vectors)}

    def fill(self, vectors: Sequence[Tensor | None], read: SliceReader) -> None:
        """Fills this rank's `vectors` in place, reading each fragment from its whole parameter."""
        for fragment, view in self._views(vectors):
            view.copy_(read(fragment.name, fragment.start, fragment.size))

    def _whole_parameters(self, vectors: Sequence[Tensor | None], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Yields each name and whole parameter on every rank's device, assembled from all ranks' `pieces`."""
        local_pieces = {name: (start, view) for (name, start), view in self.pieces(vectors).items()}
        for name, shape in self.shapes.items():
            whole = torch.zeros(shape, dtype=dtype, device=self._comm.device)
            if name in local_pieces:
                start, view = local_pieces[name]
                whole.view(-1)[start : start + len(view)].copy_(view)
            yield name, self._comm.sum_(whole)

    def gather(self, vectors: Sequence[Tensor | None]) -> dict[str, Tensor]:
        """Returns the whole parameters on rank 0's host, and an empty dict elsewhere. Every rank must call it."""
        whole_parameters = self._whole_parameters(vectors, torch.float32)
        # Every rank goes through all of them, since each is assembled by a collective.
        return {name: whole.cpu() for name, whole in whole_parameters if self._comm.rank == 0}

    @torch.no_grad()
    def mismatches(self, vectors: Sequence[Tensor]) -> list[str]:
        """Returns the names of the parameters that, assembled from `vectors`, differ from the towers' own.

        Every rank must call it, between steps, and all get the same answer.
        """
        if self._stage == 3:
            self._zero._partition_all_parameters()
        dtype = next(iter(self._parameters.values())).dtype
        differs_on_this_rank = []
        for name, rebuilt in self._whole_parameters(vectors, dtype):
            parameter = self._parameters[name]
            gathered = deepspeed().zero.GatheredParameters(parameter) if self._stage == 3 else nullcontext()
            with gathered:
                differs_on_this_rank.append(not _identical(rebuilt, parameter.detach()))
        if self._stage == 0 and self._comm.rank > 0:
            # Each rank updates a copy of its own, which another kind of GPU may round differently.
            differs_on_this_rank = [False] * len(differs_on_this_rank)
        differs_on_any_rank = self._comm.max(torch.tensor(differs_on_this_rank, dtype=torch.int32)).tolist()
        return [name for name, is_different in zip(self.shapes, differs_on_any_rank, strict=True) if is_different]

    def optimizer_state(self) -> dict[str, list[Tensor | None]]:
        """Returns the optimizer's state by kind, such as "exp_avg", with each kind laid out like the weights."""
        states = [self.optimizer.state.get(vector, {}) for vector in self._vectors]
        kinds = sorted({kind for state in states for kind in state if state[kind] is not None} - {"step"})
        return {kind: [state.get(kind) for state in states] for kind in kinds}

    def update_count(self) -> float | None:
        """Returns how many updates the optimizer has counted, or None if it keeps no count."""
        states = [self.optimizer.state.get(vector, {}) for vector in self._vectors]
        return max((float(state["step"]) for state in states if "step" in state), default=None)

    def has_unmapped_state(self) -> bool:
        """Returns whether the optimizer keeps state for a tensor outside the map, which no checkpoint would hold."""
        mapped_ids = {id(vector) for vector in self._vectors}
        return any(state and id(tensor) not in mapped_ids for tensor, state in self.optimizer.state.items())

    def _has_state(self, kind: str, vector: Tensor) -> bool:
        """Returns whether this vector has this kind of state. Only under Muon do the vectors differ in that."""
        return not isinstance(self.optimizer, Muon) or self.optimizer.has_state(kind, vector)

    def load_optimizer_state(self, readers: dict[str, SliceReader], update_count: float | None) -> None:
        """Loads the optimizer's state from a reader for each kind, and sets its count of updates."""
        for kind, read in readers.items():
            state_vectors = [
                torch.zeros_like(vector) if self._has_state(kind, vector) else None for vector in self._vectors
            ]
            self.fill(state_vectors, read)
            for vector, state_vector in zip(self._vectors, state_vectors, strict=True):
                if state_vector is not None:
                    self.optimizer.state[vector][kind] = state_vector
        if update_count is not None:
            is_fused = self.optimizer.defaults.get("fused")
            for vector in self._vectors:
                if self._has_state("step", vector):
                    device = vector.device if is_fused else "cpu"
                    self.optimizer.state[vector]["step"] = torch.tensor(update_count, device=device)

    @contextmanager
    def swapped_into_towers(self, vectors: Sequence[Tensor]) -> Iterator[None]:
        """Copies these weights into the towers for the block, and the trained ones after it. Every rank must enter it.

        Copying back takes all ranks, and an error may occur on only one. So after an error in a run with several
        ranks, the towers get the trained weights back later, in `recover`, before they are next used.
        """
        try:
            self.copy_to_towers(vectors)
            yield
        except BaseException:
            self._needs_recovery = True
            if self._stage == 0 or self._comm.world == 1:
                self.recover()
            raise
        self.copy_to_towers(self.weights)

    def recover(self) -> None:
        """Copies the trained weights back into the towers, if an error left others. Every rank must call it."""
        if self._needs_recovery:
            self.copy_to_towers(self.weights)

    @torch.no_grad()
    def copy_to_towers(self, vectors: Sequence[Tensor]) -> None:
        """Copies these weights into the towers, and leaves the trained weights intact. Every rank must call it.

        If it raises, the optimizer's vectors are as they were, but the towers may hold a mixture of weights until
        the next call.
        """
        self._needs_recovery = False
        # Running out of memory is likeliest here, where nothing has changed yet.
        on_vector_devices = [values.to(vector.device) for vector, values in zip(self._vectors, vectors, strict=True)]
        if self._stage == 0:
            self._set_vector_data(on_vector_devices)  # the vectors are the towers' own parameters
            return
        try:
            self._set_vector_data(on_vector_devices)
            if self._stage == 3:
                self._zero._partition_all_parameters()
                for index in range(len(self._vectors)):  # copies each vector into the towers' partitions
                    self._zero._reassign_or_swap_out_partitioned_parameters(index)
            else:
                self._zero.update_lp_params()  # copies the vectors into the towers' ("low precision") parameters
        finally:
            self._set_vector_data(self.weights)

    def _set_vector_data(self, values: Sequence[Tensor]) -> None:
        """Points the optimizer's vectors at other tensors, without copying."""
        for vector, value in zip(self._vectors, values, strict=True):
            vector.data = value


def _identical(first: Tensor, second: Tensor) -> bool:
    """Returns whether all elements are equal. NaN equals NaN here, since divergence is not a fault of the map."""
    if torch.equal(first, second):
        return True
    is_equal = first.eq(second)
    is_equal |= first.isnan() & second.isnan()
    return bool(is_equal.all())
