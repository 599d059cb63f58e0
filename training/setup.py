"""All that a run needs before its first step, for a new run or a resumed one. Nothing here writes a file."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import nn

from bplat.card import Card, Training
from bplat.data.released import as_first_read
from bplat.data.samples import Dataset, Sample, digest, fingerprint
from bplat.data.seen import Seen
from bplat.data.sources import open_dataset, unlabelled_samples
from bplat.data.summary import short_summary
from bplat.errors import BplatError, first_line
from bplat.families import family_of
from bplat.model.checkpoint import build_model, load_checkpoint
from bplat.model.hub import Source, load_pretrained
from bplat.progress import note, short_list, warn
from bplat.training.augment import SMALL
from bplat.training.batches import reseed
from bplat.training.carry_over import carry_over
from bplat.training.inherit.parent import load_parent
from bplat.training.options import Options
from bplat.training.plan import at_size, choose_card, choose_parent, choose_recipe, choose_source
from bplat.training.recipe import Recipe, stored
from bplat.training.splits import Split, Splits, check_classes, prepare, taught_images


@dataclass(frozen=True)
class Teacher:
    """A checkpoint given as `--teacher`, or the ViT that an inherited BPLAT comes from."""

    model: nn.Module
    card: Card


@dataclass(frozen=True)
class Setup:
    data: str  # as the user gave it
    options: Options
    recipe: Recipe
    card: Card
    model: nn.Module
    splits: Splits
    images: Split  # that the run trains on: the training split, and a student's unlabelled pictures
    teacher: Teacher | None


def new_run(data: str, name: str, options: Options) -> Setup:
    options.check()
    dataset = _open(data, options)
    start_model, start = load_checkpoint(options.init) if options.init else (None, None)
    teacher = _teacher(options.teacher, dataset.classes) if options.teacher else None
    unlabelled = unlabelled_samples(options.unlabelled, options.group) if options.unlabelled else []

    source = choose_source(options, start)
    recipe = choose_recipe(options, source, len(dataset.splits["train"]) + len(unlabelled), start)
    card = choose_card(name, options, source, recipe, dataset, start, teacher.card if teacher else None)
    reseed(options.seed or 0)
    model, card = _working_model(card, recipe, source, options)
    if start_model and start:
        for line in carry_over(start_model, start, model, card):
            note(line)
    ancestors = [teacher.card] if teacher else []
    if options.inherits:
        teacher = _parent(options, card, model)

    need_val = recipe.keep == "best" or teacher is not None
    if start:
        # keep=last asks to train on everything, so it takes back what --init held out.
        ancestors.append(start if need_val else _without_held_out(start))
    splits = prepare(dataset, card, options.seed or 0, need_val, ancestors)
    images = _images(options, dataset, splits, unlabelled)
    training = Training(
        data=dataset.name,
        images=len(splits.train),
        epochs=0,
        recipe=asdict(recipe),
        fingerprint=splits.fingerprint,
        held_out=sorted(splits.withheld),
        seen=(splits.seen_before | Seen.of_files(images.digests)).to_text(),
        teacher=teacher.card.version if teacher else None,
        labels_hash=_labels_hash(images, splits.val),
        groups=len(set(splits.train.groups)),
    )
    return Setup(data, options, recipe, replace(card, training=training), model, splits, images, teacher)


def resumed_run(data: str, options: Options, card: Card) -> Setup:
    """The model has its shape, and the caller restores its weights."""
    assert card.training
    dataset, recipe = _open(data, options), stored(card.training.recipe)
    if card.training.labels_hash is None:
        dataset = as_first_read(dataset, card)
    if dataset.classes != card.classes:
        raise BplatError(
            f"cannot resume: {data} no longer has the classes that the run began with ({short_list(card.classes)}), "
            f"but {short_list(dataset.classes)}. If those are right, start again with --overwrite"
        )
    model = _build(card, recipe, None)
    teacher = _teacher(options.teacher, card.classes) if options.teacher else None
    if options.inherits:
        teacher = _parent(options, card, model)
    if teacher and teacher.card.version != card.training.teacher:
        name = options.teacher or options.parent or teacher.card.architecture
        raise BplatError(f"cannot resume: {name} is not the teacher that the run began with")
    unlabelled = unlabelled_samples(options.unlabelled, options.group) if options.unlabelled else []

    splits = prepare(dataset, card, options.seed or 0, need_val=False, resuming=True)
    if splits.fingerprint != card.training.fingerprint:
        raise BplatError(f"cannot resume: the images in {data} are not those that the run began with")
    images = _images(options, dataset, splits, unlabelled)
    if card.training.labels_hash not in (None, _labels_hash(images, splits.val)):
        changed = "labels, validation images or unlabelled pictures" if unlabelled else "labels or validation images"
        raise BplatError(f"cannot resume: the {changed} are not those that the run began with")
    return Setup(data, options, recipe, card, model, splits, images, teacher)


def _open(data: str, options: Options) -> Dataset:
    dataset = open_dataset(data, options.reading)
    check_classes(dataset)
    for line in short_summary(dataset):
        note(line)
    return dataset


def _teacher(path: str, classes: list[str]) -> Teacher:
    model, card = load_checkpoint(path)
    if different := sorted(set(classes) ^ set(card.classes)):
        raise BplatError(f"the teacher {path} must have the data's classes, and differs in {short_list(different)}")
    return Teacher(model, card)


def _parent(options: Options, card: Card, student: Any) -> Teacher:
    return Teacher(*load_parent(choose_parent(options), card, student.config))


def _images(options: Options, dataset: Dataset, splits: Splits, unlabelled: list[Sample]) -> Split:
    test = dataset.splits.get("test", [])
    if options.inherits and splits.train.card.size <= SMALL:  # they are shifted, not cropped
        return taught_images(splits, unlabelled, test, oversize=1) if unlabelled else splits.train
    return taught_images(splits, unlabelled, test) if options.inherits or options.teacher else splits.train


def _build(card: Card, recipe: Recipe, weights: Source | None) -> nn.Module:
    extra = family_of(card.architecture).training_arguments(recipe)
    if recipe.drop_path:
        extra["drop_path_rate"] = recipe.drop_path
    try:
        return load_pretrained(weights, card, **extra) if weights else build_model(card, **extra)
    except BplatError as error:
        if not recipe.drop_path or "drop_path_rate" not in str(error.__cause__):
            raise
    warn(f"{card.architecture} has no stochastic depth, so drop_path has no effect")
    return _build(card, replace(recipe, drop_path=0.0), weights)


def _working_model(card: Card, recipe: Recipe, source: Source, options: Options) -> tuple[nn.Module, Card]:
    """A network that does not run at the size that we chose gets the size that it was made for."""
    weights = source if options.pretrained and not options.inherits else None
    model, own_size = _build(card, recipe, weights), source.config.input_size[-1]
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, card.size, card.size))
    except (RuntimeError, ValueError, AssertionError) as error:
        problem = f"{card.architecture} does not run at {card.size} px"
        if card.size == own_size:
            raise BplatError(f"{problem}: {first_line(error)}") from error
        if options.img_size:
            raise BplatError(f"{problem}: try --img-size {own_size}, which it was made for") from error
        note(f"{problem}: using {own_size}")
        return _working_model(at_size(card, own_size), recipe, source, options)
    return model, card


def _without_held_out(card: Card) -> Card:
    return replace(card, training=replace(card.training, held_out=[])) if card.training else card


def _labels_hash(images: Split, val: Split | None) -> str:
    return fingerprint(
        digest(f"{name} {file} {sample.label}".encode())
        for name, split in (("train", images), ("val", val))
        if split
        for sample, file in zip(split.samples, split.digests, strict=True)
    )
