"""From what a user asked for, and the data, to a mode, a recipe and a card."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from enum import Enum, auto
from statistics import median
from typing import Any, get_args

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from bplat.card import Card, Geometry, Resize, variant_of
from bplat.data.dataset import DataOptions, Dataset, Sample
from bplat.errors import BplatError, ImageError
from bplat.images.decode import MAX_PIXELS, open_image
from bplat.model.checkpoint import arguments_for
from bplat.model.config import VARIANTS, default_patch
from bplat.model.hub import BACKBONE_SIZE, DEFAULT_BACKBONE, TimmSource, find_source, is_default_backbone
from bplat.progress import warn
from bplat.training import recipe as recipes
from bplat.training.inherit.parent import PARENTS
from bplat.training.recipe import Recipe

CHOICES = {"variant": tuple(VARIANTS), "resize": get_args(Resize), "recipe": ("fast", "paper")}
MOVABLE = ("teacher", "parent", "unlabelled")  # paths whose contents are checked instead

BACKBONE_RATE = 3e-6  # for fine-tuning the default backbone, which a higher rate would wreck
PUBLISHED_RATE = 2e-4  # for any other published weights
INHERITED_GRID = 8  # tokens a side; coarser than from scratch, so that a step costs a quarter
FROZEN_SETTINGS = ("freeze", "balance", "smoothing", "keep", "model")  # the others are about gradient steps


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
    """What the user asked for. None means that it was left to us."""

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


class Plan:
    """The choices for a new run. `start` is the card of `--init`."""

    def __init__(self, options: Options, start: Card | None) -> None:
        self.options, self.start = options, start
        self.earlier_recipe = start.training.recipe if start and start.training else {}
        usually_frozen = (options.pretrained and not options.arch and not options.variant) or (
            self.earlier_recipe.get("freeze") and not options.teacher
        )
        self.mode = options.mode(frozen=options.overrides.get("freeze", usually_frozen))

        asked = options.arch or (f"bplat_{options.variant}" if options.variant else None)
        if start is None:
            self.source = find_source(asked or (DEFAULT_BACKBONE if options.pretrained else "bplat_n"))
        elif asked and find_source(asked).architecture != start.architecture:
            raise BplatError(f"{options.init} is a {start.architecture}, not a {asked}")
        else:
            self.source = replace(find_source(start.architecture), arguments=start.arguments)
        self.variant = variant_of(self.source.architecture)

    def recipe(self, images: int) -> Recipe:
        """`images` counts the unlabelled ones too."""
        options = self.options
        if self.mode is Mode.FROZEN:
            return self._frozen_recipe()
        recipe = usual = self._fast(images)
        if options.recipe == "paper":
            recipe = recipes.paper(self.variant, options.overrides.get("batch_size"))
        if self.mode is Mode.TAUGHT:
            recipe = recipes.taught(recipe, images)
        recipe = replace(recipe, **options.overrides)
        if self.mode.distils and (recipe.augment != "light" or recipe.mixup or recipe.cutmix):
            raise BplatError("distillation takes only crops and flips: leave out --recipe paper, mixup and cutmix")
        if recipe.optimizer == "relative" and usual.optimizer != "relative":
            raise BplatError("the relative optimizer is only for a BPLAT that inherits from a ViT")
        return recipe

    def card(self, name: str, recipe: Recipe, dataset: Dataset, teacher: Card | None) -> Card:
        options, start, published, given = self.options, self.start, self.source, self.source.arguments
        size = options.img_size or (start.size if start else self._size(dataset.splits["train"]))
        if self.mode is Mode.INHERITED:
            variant = replace(VARIANTS[options.variant or ""], small_grid=INHERITED_GRID)
            published, given = parent_source(options), given | {"patch_size": default_patch(variant, size)}
        arguments = arguments_for(self.source.architecture, size, given | recipe.model)

        mean, std = IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
        if start:
            mean, std = start.mean, start.std
        elif options.pretrained:
            mean, std = published.config.mean, published.config.std
        geometry = Geometry(size, options.resize or ("crop" if options.recipe == "paper" and size > 32 else "squash"))
        if (ancestor := start or teacher) and options.resize in (None, ancestor.resize):
            geometry = ancestor.geometry
        card = Card(name, self.source.architecture, arguments, size, "squash", [*mean], [*std], dataset.classes, True)
        return at_size(card.with_geometry(geometry), size)  # a hub model or a checkpoint may bring its own `img_size`

    def _fast(self, images: int) -> Recipe:
        """Weights go on with the optimiser that suits them."""
        pretrained, earlier = bool(self.options.pretrained), self.earlier_recipe
        if self.mode is Mode.INHERITED:
            return recipes.inherited(images)
        if not pretrained and not self.start:
            return recipes.fast(images)
        if earlier.get("optimizer") == "relative":
            recipe = recipes.inherited(images)
            return replace(recipe, lr=recipe.lr / 10, keep="best")
        if is_default_backbone(self.source.architecture):
            return replace(recipes.published(images, BACKBONE_RATE), classifier_first=True)
        if earlier.get("optimizer") == "muon" and not earlier.get("freeze"):
            return recipes.fine_tuned(images)
        # Imported weights have no recipe, and are treated as published ones.
        return replace(recipes.published(images, PUBLISHED_RATE), classifier_first=not earlier)

    def _frozen_recipe(self) -> Recipe:
        options = self.options
        if options.mode(frozen=False).distils:
            raise BplatError("a student's backbone cannot be frozen: leave out --freeze")
        if options.mode(frozen=False) is Mode.SCRATCH:
            warn("--freeze without --pretrained or --init keeps a backbone of random weights")
        used = {name: value for name, value in options.overrides.items() if name in FROZEN_SETTINGS}
        if unused := [name for name in options.overrides if name not in used] + ["recipe"] * bool(options.recipe):
            warn(f"a frozen backbone is fitted in one pass, so {', '.join(unused)} has no effect: see --no-freeze")
        return replace(recipes.frozen(), **used)

    def _size(self, samples: list[Sample]) -> int:
        config = self.source.config
        if self.mode is Mode.INHERITED:  # the images' own size, as nearly as the grid allows
            side = _typical_side(samples)
            return INHERITED_GRID * next((patch for patch in (4, 8) if side <= patch * INHERITED_GRID), 16)
        if self.options.pretrained and is_default_backbone(self.source.architecture):
            return BACKBONE_SIZE
        if self.options.pretrained and self.mode is Mode.FROZEN:
            return config.input_size[-1]  # it cannot adapt to another
        size = max(16, min(_typical_side(samples), 64 if self.variant == "n" else 224))
        step = 2 * default_patch(VARIANTS[self.variant], size) if self.variant else 32  # BPLAT's grid must be even
        return max(math.ceil(size / step) * step, (config.min_input_size or [0])[-1])


def parent_source(options: Options) -> TimmSource:
    return find_source(options.parent or PARENTS[options.variant or ""])


def at_size(card: Card, size: int) -> Card:
    arguments = card.arguments | {"img_size": size} if "img_size" in card.arguments else card.arguments
    return replace(card, size=size, arguments=arguments)


def _typical_side(samples: list[Sample]) -> int:
    """The median shorter side, from the headers of up to 200 images."""
    sides = []
    for sample in samples[:: max(1, len(samples) // 200)]:
        with suppress(ImageError, OSError):
            sides.append(min(open_image(sample.read(), MAX_PIXELS).size))
    if not sides:
        raise BplatError(f"none of the images could be read; the first is {samples[0].file}")
    return round(median(sides))
