"""The fixed map from a teacher's embeddings to the student's targets, whatever the two widths."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dsclip.objective.tiles import strict_fp32

Sides = dict[str, Tensor]


def _centred(embeddings: Sides) -> Tensor:
    """Both towers' embeddings as one matrix, each less its own tower's mean."""
    return torch.cat([embeddings[side] - embeddings[side].mean(0) for side in ("image", "text")]).double()


@dataclass(frozen=True)
class Alignment:
    """One matrix serves both towers, so that the targets match each other as the teacher's embeddings do."""

    matrix: Tensor
    """The teacher's width x the student's."""
    image_shift: Tensor
    text_shift: Tensor

    def targets(self, side: str, teachers: Tensor) -> Tensor:
        """Unit-length targets for these embeddings of the teacher's."""
        with strict_fp32(teachers.device):
            return F.normalize(torch.addmm(getattr(self, f"{side}_shift"), teachers, self.matrix), dim=-1)

    @classmethod
    def identity(cls, width: int) -> "Alignment":
        """For a student that is in the teacher's space already."""
        return cls(torch.eye(width), torch.zeros(width), torch.zeros(width))

    @classmethod
    def principal(cls, teachers: Sides, width: int) -> "Alignment":
        """For a student with no space of its own yet: the directions in which the teacher's embeddings vary most.

        What all of a tower's embeddings share tells nothing about a sample, and is most of their length. It is removed.
        """
        centred = _centred(teachers)
        directions = torch.linalg.eigh(centred.T @ centred).eigenvectors.flip(1)[:, :width].float()
        matrix = F.pad(directions, (0, width - directions.shape[1]))
        return cls(matrix, -teachers["image"].mean(0) @ matrix, -teachers["text"].mean(0) @ matrix)

    @classmethod
    def nearest(cls, teachers: Sides, students: Sides) -> "Alignment":
        """For a trained student: the rotation that brings the teacher nearest to it (orthogonal Procrustes).

        The targets keep the student's own means and spread, so that its temperature still suits them.
        """
        source, goal = _centred(teachers), _centred(students)
        left, _, right = torch.linalg.svd(source.T @ goal, full_matrices=False)
        rotation = left @ right
        matrix = (rotation * goal.norm() / (source @ rotation).norm().clamp(min=1e-12)).float()
        return cls(matrix, *(students[side].mean(0) - teachers[side].mean(0) @ matrix for side in ("image", "text")))
