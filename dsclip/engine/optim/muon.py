"""Muon on ZeRO's flat fp32 vectors: each matrix's update is orthogonalised, and AdamW takes the other parameters."""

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
POLYNOMIAL = (3.4445, -4.7750, 2.0315)
"""Keller Jordan's coefficients, which bring every singular value near 1 in few steps."""
ADAMW_RMS = 0.2
"""An update is scaled to about the size of AdamW's, so that both share one learning rate and one weight decay."""
STATE = "muon_momentum"
MatrixShape = tuple[int, int, int]
"""How many matrices a parameter stacks, and their rows and columns."""


def orthogonalised(matrices: Tensor) -> Tensor:
    """The update for a stack of matrices, from their momentum."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-12)
    linear, cubic, quintic = POLYNOMIAL
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return (x.mT if is_tall else x).contiguous().mul_(ADAMW_RMS * math.sqrt(x.shape[-1]))


def operations(shape: MatrixShape) -> int:
    """Those of `orthogonalised`, in its matrix products."""
    count, (short, long) = shape[0], sorted(shape[1:])
    return count * NEWTON_SCHULZ_STEPS * (4 * short**2 * long + 2 * short**3)


@dataclass(frozen=True)
class Matrix:
    """One parameter, of which this rank's vector holds `size` elements: those from `start` on, at `offset`."""

    shape: MatrixShape
    start: int = 0
    size: int = 0
    offset: int = 0
    is_shared: bool = False
    """Whether it straddles ranks."""

    def part(self, vector: Tensor) -> Tensor:
        return vector.view(-1).narrow(0, self.offset, self.size)


class Muon(torch.optim.Optimizer):
    """Until `bind` has told it where the matrices lie, it is AdamW. Every rank must step it together."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "fused": True})
        self._matrices: dict[Tensor, list[Matrix]] = {}
        self._comm = Comm()

    def bind(self, matrices: dict[Tensor, list[Matrix]], comm: Comm) -> None:
        """For each vector of matrices, all that any rank's part of it holds, in the same order on every rank."""
        self._matrices, self._comm = matrices, comm

    def keeps(self, kind: str, vector: Tensor) -> bool:
        """Whether it has this kind of state for this vector."""
        return (kind == STATE) == (vector in self._matrices)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            vectors = [vector for vector in group["params"] if vector.grad is not None]
            self._adamw([vector for vector in vectors if vector not in self._matrices], group)
            for vector in vectors:
                if vector in self._matrices:
                    self._muon(vector, group)

    def _adamw(self, vectors: list[Tensor], group: dict[str, Any]) -> None:
        states = defaultdict(list)
        for vector in vectors:
            if not (state := self.state[vector]):
                state["step"] = torch.zeros((), device=vector.device)
                state |= {kind: torch.zeros_like(vector) for kind in ("exp_avg", "exp_avg_sq")}
            for kind, value in (state | {"grad": vector.grad}).items():
                states[kind].append(value)
        options = {name: group[name] for name in ("lr", "eps", "weight_decay", "fused")}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        adamw(vectors, states["grad"], states["exp_avg"], states["exp_avg_sq"], [], states["step"], **options)

    def _muon(self, vector: Tensor, group: dict[str, Any]) -> None:
        assert vector.grad is not None
        state, comm = self.state[vector], self._comm
        if STATE not in state:
            state[STATE] = torch.zeros_like(vector)
        torch.add(vector.grad, state[STATE], alpha=MOMENTUM, out=state[STATE])
        vector.mul_(1 - group["lr"] * group["weight_decay"])

        def nesterov(matrix: Matrix) -> Tensor:
            return matrix.part(vector.grad).add(matrix.part(state[STATE]), alpha=MOMENTUM).to(comm.device)  # type: ignore[arg-type]

        def apply(matrix: Matrix, update: Tensor) -> None:
            own = update.view(-1).narrow(0, matrix.start, matrix.size)
            matrix.part(vector).sub_(own.to(vector.device), alpha=group["lr"])

        for matrix in self._matrices[vector]:
            if matrix.size and not matrix.is_shared:
                apply(matrix, orthogonalised(nesterov(matrix).view(matrix.shape)))

        # A matrix that straddles ranks goes to one of them. Each takes one at a time, so that they work side by side.
        shared = [matrix for matrix in self._matrices[vector] if matrix.is_shared]
        for first in range(0, len(shared), comm.world):
            in_turn, own = shared[first : first + comm.world], None
            for owner, matrix in enumerate(in_turn):
                whole = torch.zeros(matrix.shape, device=comm.device)
                whole.view(-1).narrow(0, matrix.start, matrix.size).copy_(nesterov(matrix))
                comm.reduce_to_(owner, whole)
                own = whole if owner == comm.rank else own
            update = None if own is None else orthogonalised(own)
            for owner, matrix in enumerate(in_turn):
                whole = (
                    update
                    if update is not None and owner == comm.rank
                    else torch.empty(matrix.shape, device=comm.device)
                )
                apply(matrix, comm.broadcast_from_(owner, whole))
