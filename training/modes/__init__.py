"""The ways to train: one file each, behind the interface in `mode.py`."""

from pathlib import Path

from bplat.training.modes.fine_tuned import FineTuned
from bplat.training.modes.frozen import Frozen
from bplat.training.modes.inherited import Inherited
from bplat.training.modes.mode import Mode
from bplat.training.modes.scratch import Scratch
from bplat.training.modes.taught import Taught
from bplat.training.processes import Processes
from bplat.training.setup import Setup


def mode_of(setup: Setup, cache: Path, processes: Processes) -> Mode:
    options = setup.options
    if setup.recipe.freeze:
        return Frozen(setup, cache, processes)
    if options.inherits:
        return Inherited(setup, cache, processes)
    if options.teacher:
        return Taught(setup, cache, processes)
    if options.pretrained or options.init:
        return FineTuned(setup, cache, processes)
    return Scratch(setup, cache, processes)
