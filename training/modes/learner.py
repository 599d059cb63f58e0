"""What a run asks of a way to train."""

import threading
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bplat.model.pixels import PixelModel
from bplat.training.calibrate import Rows
from bplat.training.processes import Processes
from bplat.training.run.folder import RunProgress
from bplat.training.setup.splits import Split
from bplat.training.setup.start import Setup


class Learner(ABC):
    """It trains `setup.model` in place. `cache` is a folder of its own, which lasts as long as the run."""

    state: nn.Module  # the model and whatever is learnt beside it; with the optimisers, all that a resumed run needs
    optimizers: list[torch.optim.Optimizer]

    def __init__(self, setup: Setup, cache: Path, processes: Processes) -> None:
        self.setup, self.cache, self.processes = setup, cache, processes

    def begin(self) -> None:  # noqa: B027
        """Once, before a new run is first saved."""

    @abstractmethod
    def prepare(self, progress: RunProgress, stop: threading.Event) -> None:
        """Each time that the run starts or resumes: say what follows, and fill any cache."""

    @abstractmethod
    def finish_epoch(self, stop: threading.Event) -> dict[str, float]:
        """Train to the end of the epoch, and return its `loss`, `lr` and `seconds`."""

    def outputs(self, split: Split, indices: Tensor) -> tuple[Rows, Rows]:
        """The model's logits and embeddings for these images."""
        return PixelModel(self.setup.model.eval(), split.card).outputs(split.pixels(indices).cpu().numpy())

    def augmented_examples(self) -> NDArray[np.uint8] | None:
        """For the report."""
        return None
