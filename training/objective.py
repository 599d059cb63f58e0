"""The loss of one batch."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from bplat.families import Family
from bplat.model.anatomy import logits_and_map
from bplat.training.recipe import Recipe


class Objective(nn.Module):
    """With a teacher, `projection` predicts the teacher's map from the student's. It is no part of the checkpoint."""

    def __init__(self, model: nn.Module, family: Family, recipe: Recipe, projection: nn.Module | None = None) -> None:
        super().__init__()
        self.model, self.family, self.recipe, self.projection = model, family, recipe, projection

    def forward(self, images: Tensor, targets: Tensor, teacher_maps: Tensor | None = None) -> Tensor:
        if self.projection is None or teacher_maps is None:
            loss = cross_entropy(self.model(images).float(), targets)
        else:
            logits, maps = logits_and_map(self.model, images)
            predicted = self.projection(maps.movedim(1, -1)).movedim(-1, 1)
            loss = cross_entropy(logits.float(), targets)
            loss = loss + self.recipe.map_loss * mse_loss(predicted.float(), teacher_maps)
        return loss + self.family.extra_loss(self.model, self.recipe)
