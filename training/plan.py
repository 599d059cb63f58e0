"""From what a user asked for, and the data, to a recipe and a card."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from bplat.card import Card, Resize
from bplat.data.samples import Dataset
from bplat.errors import BplatError
from bplat.model.config import VARIANTS, default_patch
from bplat.training import recipe as recipes
from bplat.training.recipe import Recipe
from bplat.training.splits import typical_side


@dataclass(frozen=True)
class Options:
    """What the user typed. None means that they left it to us."""

    variant: str | None = None
    arch: str | None = None
    pretrained: bool | None = None
    init: str | None = None
    img_size: int | None = None
    resize: Resize | None = None
    recipe: str | None = None
    seed: int | None = None
    overrides: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.arch and self.variant:
            raise BplatError("pass --variant or --arch, not both")
        if self.pretrained and (not self.arch or self.init):
            raise BplatError("--pretrained goes with --arch; to start from a checkpoint, pass --init alone")

    def check_against(self, saved: "Options", card: Card) -> None:
        """A resumed run keeps its settings: a flag may be repeated or left out, but not changed."""
        assert card.training
        before = asdict(saved) | card.training.recipe | {"recipe": saved.recipe or "fast", "seed": saved.seed or 0}
        before |= {"variant": card.architecture.removeprefix("bplat_"), "img_size": card.size, "resize": card.resize}
        for name, value in (asdict(self) | self.overrides).items():
            if name != "overrides" and value is not None and value != before.get(name):
                raise BplatError(f"cannot resume with {name} {value}: the run began with {before.get(name)}")


def plan(options: Options, dataset: Dataset, out: Path, start: Card | None) -> tuple[Recipe, Card]:
    """`start` is the card of `--init`."""
    architecture = options.arch or f"bplat_{options.variant or 'n'}"
    if start:
        if (options.arch or options.variant) and architecture != start.architecture:
            raise BplatError(f"{options.init} is a {start.architecture}, not a {architecture}")
        architecture = start.architecture
    if not timm.is_model(architecture):
        raise BplatError(f"timm knows no architecture called {architecture!r}")
    variant = architecture.removeprefix("bplat_")

    samples = dataset.splits["train"]
    if options.recipe == "paper":
        recipe = recipes.paper(variant, options.overrides.get("batch_size"))
    else:
        # On a CPU, Muon's iteration on a hub model's wide layers costs more than the gradients do.
        recipe = recipes.fast(
            len(samples), bool(start or options.pretrained), "adamw" if options.pretrained else "muon"
        )
    recipe = replace(recipe, **options.overrides)

    size = options.img_size or default_size(variant, typical_side(samples))
    if start and not options.img_size and variant in VARIANTS:
        size = start.size
    arguments = (start.arguments if start else {}) | recipe.model
    if variant in VARIANTS:
        arguments = {"patch_size": default_patch(VARIANTS[variant], size)} | arguments
    if variant in VARIANTS or _takes_img_size(architecture):
        arguments["img_size"] = size

    mean, std = IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
    if start:
        mean, std = start.mean, start.std
    elif options.pretrained:
        weights = timm.get_pretrained_cfg(architecture)
        mean, std = weights.mean, weights.std
    resize = options.resize or ("crop" if options.recipe == "paper" and size > 32 else "squash")
    name = out.resolve().name
    return recipe, Card(name, architecture, arguments, size, resize, list(mean), list(std), dataset.classes, True)


def default_size(variant: str, side: int) -> int:
    """The images' own size, up to 64 px for `n` and 224 for the rest, rounded to one that fits."""
    size = max(16, min(side, 64 if variant == "n" else 224))
    step = 2 * default_patch(VARIANTS[variant], size) if variant in VARIANTS else 32
    return -(-size // step) * step


def _takes_img_size(architecture: str) -> bool:
    """timm marks the architectures that are built for one size; the others would refuse the argument."""
    config = timm.get_pretrained_cfg(architecture)
    return bool(config and config.fixed_input_size)
