"""What the user asked for."""

from dataclasses import asdict, dataclass, field
from enum import Enum, auto
from typing import Any, get_args

from bplat.card import Card, Resize
from bplat.data.dataset import DataOptions
from bplat.errors import BplatError
from bplat.model.config import VARIANTS

CHOICES = {"variant": tuple(VARIANTS), "resize": get_args(Resize), "recipe": ("fast", "paper")}
MOVABLE = ("teacher", "parent", "unlabelled")  # paths whose contents are checked instead


class Mode(Enum):
    """The ways to train. `training/modes` has what each does at a step."""

    SCRATCH = auto()
    FINE_TUNED = auto()  # from a checkpoint, or from published weights
    FROZEN = auto()  # only the classifier is fitted
    TAUGHT = auto()  # by a teacher with the same classes
    INHERITED = auto()  # a BPLAT takes its weights from a pretrained ViT, which then teaches it

    @property
    def distils(self) -> bool:
        return self in (Mode.TAUGHT, Mode.INHERITED)


@dataclass(frozen=True)
class Options(DataOptions):
    """None means that the user left it to us."""

    variant: str | None = None
    arch: str | None = None
    pretrained: bool | None = None
    init: str | None = None
    img_size: int | None = None
    resize: Resize | None = None
    recipe: str | None = None
    seed: int | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    teacher: str | None = None
    unlabelled: str | None = None
    parent: str | None = None

    def mode(self, frozen: object) -> Mode:
        if frozen:
            return Mode.FROZEN
        if self.pretrained and self.variant:
            return Mode.INHERITED
        if self.teacher:
            return Mode.TAUGHT
        return Mode.FINE_TUNED if self.pretrained or self.init else Mode.SCRATCH

    def check(self) -> None:
        """For a new run."""
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise BplatError(f"{name} must be {' or '.join(choices)}, not {value!r}")
        for name, least in (("img_size", 4), ("seed", 0)):
            if (value := getattr(self, name)) is not None and (type(value) is not int or value < least):
                raise BplatError(f"{name} must be a whole number of at least {least}, not {value!r}")
        if self.arch and self.variant:
            raise BplatError("pass --variant or --arch, not both")
        if self.pretrained and self.init:
            raise BplatError("pass --pretrained or --init, not both")
        if self.pretrained and (self.variant == "n" or (self.teacher and not self.arch and not self.variant)):
            raise BplatError("no pretrained ViT has n's width: train with --pretrained, then pass that as --teacher")
        mode = self.mode(frozen=False)
        if mode is Mode.INHERITED and self.teacher:
            raise BplatError("with --variant and --pretrained the parent is the teacher: leave out --teacher")
        if self.parent and mode is not Mode.INHERITED:
            raise BplatError("--parent needs --pretrained and --variant t, s or b")
        if self.unlabelled and not mode.distils:
            raise BplatError("--unlabelled needs a --teacher, or --variant with --pretrained, to label the images")

    def resumed(self, saved: "Options", card: Card) -> "Options":
        """A resumed run keeps its settings: a flag may be repeated or left out, but not changed."""
        assert card.training
        before = asdict(saved) | {"freeze": False} | card.training.recipe | saved.overrides
        before |= {"recipe": saved.recipe or "fast", "seed": saved.seed or 0}
        before |= {"variant": card.variant, "img_size": card.size, "resize": card.resize}
        moved = {name: getattr(self, name) for name in MOVABLE if getattr(self, name) and getattr(saved, name)}
        for name, value in (asdict(self) | self.overrides).items():
            if name != "overrides" and name not in moved and value is not None and value != before.get(name):
                raise BplatError(f"cannot resume with {name} {value}: the run began with {before.get(name)}")
        return Options(**asdict(saved) | moved)
