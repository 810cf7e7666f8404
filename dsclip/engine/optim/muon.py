"""Muon on ZeRO's flat fp32 vectors: each matrix's update is orthogonalised, and AdamW takes the other parameters.

A *vector* is this rank's partition of one parameter group, which ZeRO has flattened into one tensor.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from dsclip.dist.comm import Comm

MOMENTUM = 0.9
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
"""Keller Jordan's coefficients, which bring every singular value near 1 in few steps."""
ADAMW_RMS = 0.2
"""An update is scaled to about the size of AdamW's, so that both share one learning rate and one weight decay."""
MOMENTUM_KEY = "muon_momentum"
"""The momentum's key in the optimizer's state, and so in checkpoints."""
MatrixShape = tuple[int, int, int]
"""How many matrices a parameter stacks, and their rows and columns."""


def orthogonalised(matrices: Tensor) -> Tensor:
    """Returns Muon's update for a stack of momentum matrices: orthogonalised by Newton-Schulz, and scaled."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if is_tall else matrices  # wide, so that the Gram matrix is the smaller one
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-12)
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)  # cubic * gram + quintic * gram @ gram
        x = torch.baddbmm(x, polynomial, x, beta=linear)  # linear * x + polynomial @ x
        del polynomial  # the memory estimate does not allow for it in the next iteration
    scale = ADAMW_RMS * math.sqrt(x.shape[-1])  # an orthogonal matrix's RMS is 1 / sqrt(its longer side)
    return (x.mT if is_tall else x).contiguous().mul_(scale)


def orthogonalisation_flops(shape: MatrixShape) -> int:
    """Returns the floating-point operations in the matrix products of `orthogonalised`."""
    matrix_count, rows, columns = shape
    short, long = sorted((rows, columns))
    rectangular_flops = 2 * short**2 * long  # for the Gram matrix, and again for the product with x
    square_flops = 2 * short**3  # for the Gram matrix's square
    return matrix_count * NEWTON_SCHULZ_STEPS * (2 * rectangular_flops + square_flops)


@dataclass(frozen=True)
class MatrixSlice:
    """The slice of one matrix parameter that lies in one of this rank's flat vectors."""

    shape: MatrixShape
    start: int
    """The slice's first element, as an index into the flattened parameter."""
    size: int
    """The number of elements, which is 0 if other ranks hold the whole parameter."""
    offset: int
    """The slice's first element, as an index into the flat vector."""
    spans_ranks: bool
    """Whether the parameter is split between ranks."""

    def view_in(self, vector: Tensor) -> Tensor:
        """Returns this slice of the flat vector, or of a tensor laid out like it."""
        return vector.view(-1).narrow(0, self.offset, self.size)

    def view_in_whole(self, parameter: Tensor) -> Tensor:
        """Returns this slice of a tensor that has the whole parameter's shape."""
        return parameter.view(-1).narrow(0, self.start, self.size)


class Muon(torch.optim.Optimizer):
    """Muon for the flat vectors that hold matrices, and AdamW for the others. Every rank must step it together.

    Until `bind` has told it where the matrices lie, it uses AdamW for everything.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "fused": True})
        self._slices_by_vector: dict[Tensor, list[MatrixSlice]] = {}
        self._comm = Comm()

    def bind(self, matrices: dict[Tensor, list[MatrixSlice]], comm: Comm) -> None:
        """Tells the optimizer which matrices each flat vector holds.

        A vector's list has every matrix of its parameter group, also those on other ranks, in the same order on
        every rank.
        """
        self._slices_by_vector, self._comm = matrices, comm

    def has_state(self, kind: str, vector: Tensor) -> bool:
        """Returns whether this kind of state exists for this vector: Muon's momentum for matrices, else AdamW's."""
        if vector in self._slices_by_vector:
            return kind == MOMENTUM_KEY
        return kind != MOMENTUM_KEY

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            vectors = [vector for vector in group["params"] if vector.grad is not None]
            self._adamw_step([vector for vector in vectors if vector not in self._slices_by_vector], group)
            for vector in vectors:
                if vector in self._slices_by_vector:
                    self._muon_step(vector, group)

    def _adamw_step(self, vectors: list[Tensor], group: dict[str, Any]) -> None:
        """Updates these vectors with torch's fused AdamW, and creates their state on first use."""
        tensors_by_kind = defaultdict(list)
        for vector in vectors:
            if not (state := self.state[vector]):
                state["step"] = torch.zeros((), device=vector.device)
                state |= {kind: torch.zeros_like(vector) for kind in ("exp_avg", "exp_avg_sq")}
            for kind, value in (state | {"grad": vector.grad}).items():
                tensors_by_kind[kind].append(value)
        options = {name: group[name] for name in ("lr", "eps", "weight_decay", "fused")}
        beta1, beta2 = group["betas"]
        options |= {"beta1": beta1, "beta2": beta2, "amsgrad": False, "maximize": False}
        adamw(
            vectors,
            tensors_by_kind["grad"],
            tensors_by_kind["exp_avg"],
            tensors_by_kind["exp_avg_sq"],
            [],  # the maxima that only AMSGrad keeps
            tensors_by_kind["step"],
            **options,
        )

    def _muon_step(self, vector: Tensor, group: dict[str, Any]) -> None:
        """Updates every matrix of this vector's parameter group. Every rank must call it."""
        gradient, state, comm = vector.grad, self.state[vector], self._comm
        assert gradient is not None
        if MOMENTUM_KEY not in state:
            state[MOMENTUM_KEY] = torch.zeros_like(vector)
        momentum = state[MOMENTUM_KEY]
        torch.add(gradient, momentum, alpha=MOMENTUM, out=momentum)
        vector.mul_(1 - group["lr"] * group["weight_decay"])

        def nesterov_momentum(matrix_slice: MatrixSlice) -> Tensor:
            return matrix_slice.view_in(gradient).add(matrix_slice.view_in(momentum), alpha=MOMENTUM).to(comm.device)

        def apply_update(matrix_slice: MatrixSlice, update: Tensor) -> None:
            local_update = matrix_slice.view_in_whole(update)
            matrix_slice.view_in(vector).sub_(local_update.to(vector.device), alpha=group["lr"])

        for matrix_slice in self._slices_by_vector[vector]:
            if matrix_slice.size and not matrix_slice.spans_ranks:
                apply_update(matrix_slice, orthogonalised(nesterov_momentum(matrix_slice).view(matrix_slice.shape)))

        # A matrix that spans ranks is assembled on one of them, its owner, which computes the update and broadcasts
        # it. In each round every rank owns one matrix, so that they work in parallel.
        split_slices = [matrix_slice for matrix_slice in self._slices_by_vector[vector] if matrix_slice.spans_ranks]
        for first in range(0, len(split_slices), comm.world):
            round_slices = split_slices[first : first + comm.world]
            owned_momentum = None
            for owner_rank, matrix_slice in enumerate(round_slices):
                whole_matrix = torch.zeros(matrix_slice.shape, device=comm.device)
                matrix_slice.view_in_whole(whole_matrix).copy_(nesterov_momentum(matrix_slice))
                comm.reduce_to_(owner_rank, whole_matrix)
                if owner_rank == comm.rank:
                    owned_momentum = whole_matrix
            owned_update = None if owned_momentum is None else orthogonalised(owned_momentum)
            for owner_rank, matrix_slice in enumerate(round_slices):
                if owned_update is not None and owner_rank == comm.rank:
                    whole_matrix = owned_update
                else:
                    whole_matrix = torch.empty(matrix_slice.shape, device=comm.device)
                apply_update(matrix_slice, comm.broadcast_from_(owner_rank, whole_matrix))
