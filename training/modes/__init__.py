"""What each mode does at a step: one file each, behind the interface in `learner.py`."""

from bplat.training.modes.frozen import Frozen
from bplat.training.modes.inherited import Inherited
from bplat.training.modes.learner import Learner
from bplat.training.modes.supervised import Supervised
from bplat.training.modes.taught import Taught
from bplat.training.setup.options import Mode

LEARNERS: dict[Mode, type[Learner]] = {
    Mode.SCRATCH: Supervised,
    Mode.FINE_TUNED: Supervised,
    Mode.FROZEN: Frozen,
    Mode.TAUGHT: Taught,
    Mode.INHERITED: Inherited,
}
