"""Gradient steps from weights that are already trained: a checkpoint's, or a published model's."""

import threading

from bplat.training.modes.frozen import Frozen
from bplat.training.modes.scratch import Scratch
from bplat.training.run_folder import RunProgress


class FineTuned(Scratch):
    starts_trained = True

    def prepare(self, progress: RunProgress, stop: threading.Event) -> None:
        if self.setup.recipe.classifier_first and not progress.step:  # a random one would distort the backbone
            classifier = Frozen(self.setup, self.cache, self.processes)
            classifier.prepare(progress, stop)
            classifier.finish_epoch(stop)
        super().prepare(progress, stop)
