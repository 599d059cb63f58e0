"""From what a user asked for, and the data, to a recipe and a card."""

from dataclasses import replace
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from bplat.card import Card
from bplat.data.samples import Dataset
from bplat.errors import BplatError
from bplat.families import family_of
from bplat.model.config import VARIANTS, default_patch
from bplat.model.hub import BACKBONE_SIZE, DEFAULT_BACKBONE, Source, find_source, is_default_backbone
from bplat.progress import warn
from bplat.training import recipe as recipes
from bplat.training.inherit.parent import PARENTS
from bplat.training.options import Options
from bplat.training.recipe import Recipe
from bplat.training.splits import typical_side

BACKBONE_RATE = 3e-6  # for fine-tuning the default backbone, which a higher rate would wreck
PUBLISHED_RATE = 2e-4  # for any other published weights
INHERITED_GRID = 8  # tokens a side
FROZEN_SETTINGS = ("freeze", "balance", "smoothing", "keep", "model")  # the others are about gradient steps


def choose_source(options: Options, start: Card | None) -> Source:
    """`start`, here and below, is the card of `--init`."""
    asked = options.arch or (f"bplat_{options.variant}" if options.variant else None)
    if start is None:
        return find_source(asked or (DEFAULT_BACKBONE if options.pretrained else "bplat_n"))
    if asked and find_source(asked).architecture != start.architecture:
        raise BplatError(f"{options.init} is a {start.architecture}, not a {asked}")
    return replace(find_source(start.architecture), arguments=start.arguments)


def choose_parent(options: Options) -> Source:
    assert options.variant
    return find_source(options.parent or PARENTS[options.variant])


def choose_recipe(options: Options, source: Source, images: int, start: Card | None) -> Recipe:
    """`images` counts the unlabelled pictures too."""
    before = start.training.recipe if start and start.training else {}
    usually_frozen = (options.pretrained and not options.arch and not options.variant) or (
        before.get("freeze") and not options.teacher
    )
    if options.overrides.get("freeze", usually_frozen):
        return _frozen(options)

    if options.recipe == "paper":
        recipe = recipes.paper(family_of(source.architecture).variant, options.overrides.get("batch_size"))
    else:
        recipe = _fast(options, source, images, before)
    if options.teacher:
        recipe = recipes.taught(recipe, images)
    recipe = replace(recipe, **options.overrides)
    if (options.teacher or options.inherits) and (recipe.augment != "light" or recipe.mixup or recipe.cutmix):
        raise BplatError("distillation takes only crops and flips: leave out --recipe paper, mixup and cutmix")
    if recipe.optimizer == "relative" and not (options.inherits or before.get("optimizer") == "relative"):
        raise BplatError("the relative optimizer is only for a BPLAT that inherits from a ViT")
    return recipe


def choose_card(
    name: str,
    options: Options,
    source: Source,
    recipe: Recipe,
    dataset: Dataset,
    start: Card | None,
    teacher: Card | None,
) -> Card:
    size = options.img_size or (start.size if start else _size(options, source, recipe, dataset))
    given = source.arguments | _patch(options, size) | recipe.model
    arguments = family_of(source.architecture).arguments_for(size, given)

    mean, std = IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
    if start:
        mean, std = start.mean, start.std
    elif options.pretrained:
        published = choose_parent(options) if options.inherits else source
        mean, std = published.config.mean, published.config.std
    if ancestor := start or teacher:
        resize = options.resize or ancestor.resize
    else:
        resize = options.resize or ("crop" if options.recipe == "paper" and size > 32 else "squash")
    card = Card(name, source.architecture, arguments, size, resize, list(mean), list(std), dataset.classes, True)
    return at_size(card, size)  # a hub model or a checkpoint may have brought an `img_size` of its own


def at_size(card: Card, size: int) -> Card:
    arguments = card.arguments | {"img_size": size} if "img_size" in card.arguments else card.arguments
    return replace(card, size=size, arguments=arguments)


def _fast(options: Options, source: Source, images: int, before: dict[str, Any]) -> Recipe:
    """`before` is the recipe of `--init`. Weights go on with the optimiser that suits them."""
    if options.inherits:
        return recipes.inherited(images)
    if before.get("optimizer") == "relative":
        recipe = recipes.inherited(images)
        return replace(recipe, lr=recipe.lr / 10, keep="best")
    if is_default_backbone(source.architecture) and (options.pretrained or options.init):
        return replace(recipes.published(images, BACKBONE_RATE), classifier_first=True)
    if options.pretrained or before.get("freeze") or before.get("optimizer") == "adamw":
        return replace(recipes.published(images, PUBLISHED_RATE), classifier_first=bool(options.pretrained))
    return recipes.fine_tuned(images) if options.init else recipes.fast(images)


def _frozen(options: Options) -> Recipe:
    if options.teacher or options.inherits:
        raise BplatError("a student's backbone cannot be frozen: leave out --freeze")
    if not options.pretrained and not options.init:
        warn("--freeze without --pretrained or --init keeps a backbone of random weights")
    unused = [name for name in options.overrides if name not in FROZEN_SETTINGS] + ["recipe"] * bool(options.recipe)
    if unused:
        warn(f"a frozen backbone is fitted in one pass, so {', '.join(unused)} has no effect: see --no-freeze")
    return replace(recipes.frozen(), **{name: value for name, value in options.overrides.items() if name not in unused})


def _size(options: Options, source: Source, recipe: Recipe, dataset: Dataset) -> int:
    if options.inherits:  # the pictures' own size, as nearly as the grid allows
        side = typical_side(dataset.splits["train"])
        return INHERITED_GRID * next((patch for patch in (4, 8) if side <= patch * INHERITED_GRID), 16)
    if options.pretrained and is_default_backbone(source.architecture):
        return BACKBONE_SIZE
    if options.pretrained and recipe.freeze:
        return source.config.input_size[-1]  # it cannot adapt to another
    size = family_of(source.architecture).default_size(typical_side(dataset.splits["train"]))
    return max(size, source.config.min_input_size[-1]) if source.config.min_input_size else size


def _patch(options: Options, size: int) -> dict[str, int]:
    """An inherited BPLAT gets a coarser grid than one from scratch, on which a step costs a quarter."""
    if not options.inherits:
        return {}
    assert options.variant
    return {"patch_size": default_patch(replace(VARIANTS[options.variant], small_grid=INHERITED_GRID), size)}
