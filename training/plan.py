"""From what a user asked for, and the data, to a recipe and a card."""

from dataclasses import replace
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from bplat.card import Card
from bplat.data.samples import Dataset
from bplat.errors import BplatError
from bplat.families import family_of
from bplat.model.hub import BACKBONE_SIZE, DEFAULT_BACKBONE, Source, find_source, is_default_backbone
from bplat.progress import warn
from bplat.training import recipe as recipes
from bplat.training.options import Options
from bplat.training.recipe import Recipe
from bplat.training.splits import typical_side

BACKBONE_RATE = 3e-6  # for fine-tuning the default backbone, which the usual rate would wreck
FROZEN_SETTINGS = ("freeze", "balance", "smoothing", "keep", "model")  # the others are about gradient steps


def choose_source(options: Options, start: Card | None) -> Source:
    """`start`, here and below, is the card of `--init`."""
    asked = options.arch or (f"bplat_{options.variant}" if options.variant else None)
    if start is None:
        return find_source(asked or (DEFAULT_BACKBONE if options.pretrained else "bplat_n"))
    if asked and find_source(asked).architecture != start.architecture:
        raise BplatError(f"{options.init} is a {start.architecture}, not a {asked}")
    return replace(find_source(start.architecture), arguments=start.arguments)


def choose_recipe(options: Options, source: Source, images: int, start: Card | None) -> Recipe:
    """`images` counts the unlabelled pictures too."""
    frozen_before = bool(start and start.training and start.training.recipe.get("freeze"))
    usually_frozen = (options.pretrained and not options.arch) or (frozen_before and not options.teacher)
    if options.overrides.get("freeze", usually_frozen):
        return _frozen(options)

    if options.recipe == "paper":
        recipe = recipes.paper(family_of(source.architecture).variant, options.overrides.get("batch_size"))
    else:
        # On a CPU, Muon's iteration on a hub model's wide layers costs more than the gradients do.
        optimizer: Any = "adamw" if options.pretrained or frozen_before else "muon"
        fine_tuning = bool(start or options.pretrained)
        recipe = recipes.fast(images, fine_tuning, optimizer)
        if fine_tuning and is_default_backbone(source.architecture):
            recipe = replace(recipe, optimizer="adamw", lr=BACKBONE_RATE, classifier_first=True)
    if options.teacher:
        recipe = recipes.taught(recipe, images)
    recipe = replace(recipe, **options.overrides)
    if options.teacher and (recipe.augment != "light" or recipe.mixup or recipe.cutmix):
        raise BplatError("a teacher's maps follow only crops and flips: leave out --recipe paper, mixup and cutmix")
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
    arguments = family_of(source.architecture).arguments_for(size, source.arguments | recipe.model)

    mean, std = IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
    if start:
        mean, std = start.mean, start.std
    elif options.pretrained:
        mean, std = source.config.mean, source.config.std
    if ancestor := start or teacher:
        resize = options.resize or ancestor.resize
    else:
        resize = options.resize or ("crop" if options.recipe == "paper" and size > 32 else "squash")
    card = Card(name, source.architecture, arguments, size, resize, list(mean), list(std), dataset.classes, True)
    return at_size(card, size)  # a hub model or a checkpoint may have brought an `img_size` of its own


def at_size(card: Card, size: int) -> Card:
    arguments = card.arguments | {"img_size": size} if "img_size" in card.arguments else card.arguments
    return replace(card, size=size, arguments=arguments)


def _frozen(options: Options) -> Recipe:
    if options.teacher:
        raise BplatError("a student's backbone cannot be frozen: leave out --freeze, or --teacher")
    if not options.pretrained and not options.init:
        warn("--freeze without --pretrained or --init keeps a backbone of random weights")
    unused = [name for name in options.overrides if name not in FROZEN_SETTINGS] + ["recipe"] * bool(options.recipe)
    if unused:
        warn(f"a frozen backbone is fitted in one pass, so {', '.join(unused)} has no effect: see --no-freeze")
    return replace(recipes.frozen(), **{name: value for name, value in options.overrides.items() if name not in unused})


def _size(options: Options, source: Source, recipe: Recipe, dataset: Dataset) -> int:
    if options.pretrained and is_default_backbone(source.architecture):
        return BACKBONE_SIZE
    if options.pretrained and recipe.freeze:
        return source.config.input_size[-1]  # it cannot adapt to another
    size = family_of(source.architecture).default_size(typical_side(dataset.splits["train"]))
    return max(size, source.config.min_input_size[-1]) if source.config.min_input_size else size
