"""The fixed linear map from a teacher's embeddings to the student's targets. The two widths may differ."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dsclip.objective.tiles import TensorsBySide, strict_fp32


def _centred(embeddings: TensorsBySide) -> Tensor:
    """Returns both towers' embeddings as one matrix, after subtracting each tower's mean."""
    return torch.cat([embeddings[side] - embeddings[side].mean(0) for side in ("image", "text")]).double()


@dataclass(frozen=True)
class Alignment:
    """A matrix and a shift for each tower: a target is the teacher's embedding @ matrix + shift, normalised.

    One matrix serves both towers, so that the targets match each other as the teacher's embeddings do.
    """

    matrix: Tensor
    """Its shape is the teacher's width x the student's."""
    image_shift: Tensor
    text_shift: Tensor

    def targets(self, side: str, teacher: Tensor) -> Tensor:
        """Returns the unit-length targets for these embeddings of the teacher."""
        shift = getattr(self, f"{side}_shift")
        with strict_fp32(teacher.device):
            return F.normalize(torch.addmm(shift, teacher, self.matrix), dim=-1)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Alignment":
        """Returns an alignment with the function applied to each of its three tensors."""
        return Alignment(function(self.matrix), function(self.image_shift), function(self.text_shift))

    @classmethod
    def identity(cls, width: int) -> "Alignment":
        """Returns the alignment that changes nothing, for a student that is in the teacher's space already."""
        return cls(torch.eye(width), torch.zeros(width), torch.zeros(width))

    @classmethod
    def principal(cls, teacher: TensorsBySide, width: int) -> "Alignment":
        """Returns the projection onto the teacher's principal directions, for a student that is not trained yet.

        Each tower's mean is removed: it says nothing about a sample, yet makes up most of an embedding's length.
        """
        centred = _centred(teacher)
        eigenvectors = torch.linalg.eigh(centred.T @ centred).eigenvectors  # columns, by rising variance
        directions = eigenvectors.flip(1)[:, :width].float()
        matrix = F.pad(directions, (0, width - directions.shape[1]))  # A wider student gets columns of zeros.
        return cls(matrix, -teacher["image"].mean(0) @ matrix, -teacher["text"].mean(0) @ matrix)

    @classmethod
    def nearest(cls, teacher: TensorsBySide, student: TensorsBySide) -> "Alignment":
        """Returns the rotation that brings the teacher nearest to a trained student (orthogonal Procrustes).

        The targets keep the student's means and spread, so that its temperature still suits them.
        """
        centred_teacher, centred_student = _centred(teacher), _centred(student)
        left, _, right = torch.linalg.svd(centred_teacher.T @ centred_student, full_matrices=False)
        rotation = left @ right
        rotated_norm = (centred_teacher @ rotation).norm().clamp(min=1e-12)
        matrix = (rotation * centred_student.norm() / rotated_norm).float()
        image_shift, text_shift = (student[side].mean(0) - teacher[side].mean(0) @ matrix for side in ("image", "text"))
        return cls(matrix, image_shift, text_shift)
