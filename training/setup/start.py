"""All that a run needs before its first step, for a new run or a resumed one."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from bplat.card import Card, Training
from bplat.data.dataset import Dataset, Sample, digest, fingerprint
from bplat.data.related.mirrors import mirrored_classes
from bplat.data.related.seen import ImageRecord
from bplat.data.released import as_the_run_began
from bplat.data.sources import open_dataset, unlabelled_samples
from bplat.errors import BplatError, first_line, short_list
from bplat.model.anatomy import output_layers
from bplat.model.checkpoint import build_model, load_checkpoint
from bplat.model.hub import TimmSource, load_pretrained
from bplat.progress import note, warn
from bplat.training.augment import SMALL
from bplat.training.batches import reseed
from bplat.training.inherit.parent import load_parent
from bplat.training.recipe import Recipe
from bplat.training.setup.plan import Mode, Options, Plan, at_size, parent_source
from bplat.training.setup.splits import Split, Splits, prepare, taught_images

OVERSIZE = 1.5  # a student's images are kept this much larger than its input, so that a crop stays sharp


@dataclass(frozen=True)
class Teacher:
    """A checkpoint given as `--teacher`, or the ViT that an inherited BPLAT comes from."""

    model: nn.Module
    card: Card


@dataclass(frozen=True)
class Setup:
    data: str  # as the user gave it
    options: Options
    mode: Mode
    recipe: Recipe
    card: Card
    model: nn.Module
    splits: Splits
    images: Split  # that the run trains on: the training split, and a student's unlabelled images
    teacher: Teacher | None


def new_run(data: str, name: str, options: Options) -> Setup:
    options.check()
    dataset = _open(data, options)
    start_model, start = load_checkpoint(options.init) if options.init else (None, None)
    teacher = _teacher(options.teacher, dataset.classes) if options.teacher else None
    unlabelled = unlabelled_samples(options.unlabelled, options.group) if options.unlabelled else []

    plan = Plan(options, start)
    recipe = plan.recipe(len(dataset.splits["train"]) + len(unlabelled))
    card = plan.card(name, recipe, dataset, teacher.card if teacher else None)
    reseed(options.seed or 0)
    model, card = _working_model(card, recipe, plan)
    if start_model and start:
        _carry_over(start_model, start, model, card)
    ancestors = [teacher.card] if teacher else []
    if plan.mode is Mode.INHERITED:
        teacher = _parent(options, card, model)

    need_val = recipe.keep == "best" or plan.mode.distils
    if start and start.training and not need_val:  # keep=last trains on everything, even on what --init held out
        start = replace(start, training=replace(start.training, held_out=[], held_out_hashes=""))
    ancestors += [start] if start else []
    splits = prepare(dataset, card, options.seed or 0, need_val, ancestors)
    train = splits.train
    if recipe.flip and "flip" not in options.overrides and (pair := mirrored_classes(train.images, train.groups)):
        note(f"{' and '.join(pair)} look like mirror images, so no image is flipped (--set flip=true insists)")
        recipe = replace(recipe, flip=False)

    held_out, held_files = ImageRecord.of(splits.set_aside), {image.digest for image in splits.set_aside}
    for ancestor in ancestors:
        held_out |= ImageRecord.held_out_by(ancestor)
        held_files.update(ancestor.training.held_out if ancestor.training else ())
    images = _images(plan.mode, splits, unlabelled, held_out)
    seen = splits.seen | ImageRecord.of(train.images) | ImageRecord.of(images.images[len(train) :])
    seen_digests, seen_hashes = seen.to_text()
    training = Training(
        data=dataset.name,
        images=len(train),
        epochs=0,
        recipe=asdict(recipe),
        fingerprint=splits.fingerprint,
        held_out=sorted(file for file in held_files if file not in seen),
        held_out_hashes=held_out.to_text()[1],
        seen=seen_digests,
        seen_hashes=seen_hashes,
        teacher=teacher.card.version if teacher else None,
        labels_hash=_labels_hash(images, splits.val),
        groups=len(set(train.groups)),
    )
    return Setup(data, options, plan.mode, recipe, replace(card, training=training), model, splits, images, teacher)


def resumed_run(data: str, options: Options, card: Card) -> Setup:
    """The model has its shape, and the caller restores its weights."""
    card, dataset = as_the_run_began(card, _open(data, options))
    assert card.training
    if dataset.classes != card.classes:
        raise BplatError(
            f"cannot resume: {data} no longer has the classes that the run began with ({short_list(card.classes)}), "
            f"but {short_list(dataset.classes)}. If those are right, start again with --overwrite"
        )
    recipe = Recipe(**card.training.recipe)
    mode, model = options.mode(recipe.freeze), _build(card, recipe, None)
    teacher = _teacher(options.teacher, card.classes) if options.teacher else None
    if mode is Mode.INHERITED:
        teacher = _parent(options, card, model)
    if teacher and teacher.card.version != card.training.teacher:
        name = options.teacher or options.parent or teacher.card.architecture
        raise BplatError(f"cannot resume: {name} is not the teacher that the run began with")
    unlabelled = unlabelled_samples(options.unlabelled, options.group) if options.unlabelled else []

    splits = prepare(dataset, card, options.seed or 0, need_val=False, resuming=True)
    if splits.fingerprint != card.training.fingerprint:
        raise BplatError(f"cannot resume: the images in {data} are not those that the run began with")
    images = _images(mode, splits, unlabelled, None)
    if card.training.labels_hash not in (None, _labels_hash(images, splits.val)):
        changed = "labels, validation images or unlabelled images" if unlabelled else "labels or validation images"
        raise BplatError(f"cannot resume: the {changed} are not those that the run began with")
    return Setup(data, options, mode, recipe, card, model, splits, images, teacher)


def _open(data: str, options: Options) -> Dataset:
    dataset = open_dataset(data, options)
    if "train" not in dataset.splits:
        raise BplatError(f"{dataset.name} has no training split, only {' and '.join(dataset.splits)}")
    if len(dataset.classes) < 2:
        raise BplatError(f"{dataset.name} has one class, {dataset.classes[0]}: a classifier needs at least two")
    for split in dataset.splits:
        if extra := sorted(dataset.labels(split) - dataset.labels("train")):
            raise BplatError(f"the {split} split has classes that the train split lacks: {short_list(extra)}")
    for line in dataset.describe():
        note(line)
    note("images listed: " + ", ".join(f"{len(samples):,} {split}" for split, samples in dataset.splits.items()))
    note(f"classes ({len(dataset.classes):,}): {short_list(dataset.classes)}")
    return dataset


def _teacher(path: str, classes: list[str]) -> Teacher:
    model, card = load_checkpoint(path)
    if different := sorted(set(classes) ^ set(card.classes)):
        raise BplatError(f"the teacher {path} must have the data's classes, and differs in {short_list(different)}")
    return Teacher(model, card)


def _parent(options: Options, card: Card, student: Any) -> Teacher:
    return Teacher(*load_parent(parent_source(options), card, student.config))


def _images(mode: Mode, splits: Splits, unlabelled: list[Sample], held_out: ImageRecord | None) -> Split:
    size = splits.train.card.size
    is_cropped = mode is Mode.TAUGHT or (mode is Mode.INHERITED and size > SMALL)  # small ones are only shifted
    if not is_cropped and not unlabelled:
        return splits.train
    return taught_images(splits, unlabelled, round(OVERSIZE * size) if is_cropped else size, held_out)


def _build(card: Card, recipe: Recipe, weights: TimmSource | None) -> nn.Module:
    """Arguments that matter only while training stay out of the card."""
    extra = {"centroid_decay": recipe.centroid_decay, "centroid_warmup": recipe.centroid_warmup} if card.variant else {}
    if recipe.drop_path:
        extra["drop_path_rate"] = recipe.drop_path
    try:
        return load_pretrained(weights, card, **extra) if weights else build_model(card, **extra)
    except BplatError as error:
        if not recipe.drop_path or "drop_path_rate" not in str(error.__cause__):
            raise
    warn(f"{card.architecture} has no stochastic depth, so drop_path has no effect")
    return _build(card, replace(recipe, drop_path=0.0), weights)


def _working_model(card: Card, recipe: Recipe, plan: Plan) -> tuple[nn.Module, Card]:
    """A network that does not run at the size that we chose gets the size that it was made for."""
    options, source = plan.options, plan.source
    weights = source if options.pretrained and plan.mode is not Mode.INHERITED else None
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
        return _working_model(at_size(card, own_size), recipe, plan)
    return model, card


def _labels_hash(images: Split, val: Split | None) -> str:
    return fingerprint(
        digest(f"{name} {file} {sample.label}".encode())
        for name, split in (("train", images), ("val", val))
        if split
        for sample, file in zip(split.samples, split.digests, strict=True)
    )


def _carry_over(source: nn.Module, old: Card, target: nn.Module, new: Card) -> None:
    """Load what fits into a model with other classes or another image size, and say what was changed or left new."""
    if old.size != new.size and "img_size" in new.arguments and hasattr(source, "set_input_size"):
        source.set_input_size(img_size=(new.size, new.size))  # type: ignore[operator]  # resamples position embeddings
    given, weights = source.state_dict(), target.state_dict()
    layers = output_layers(target)
    heads = tuple(f"{name}." for name, module in target.named_modules() if module in layers)
    shared = [name for name in new.classes if name in old.classes]
    resized, fresh = [], []
    for name, weight in weights.items():
        before = given.get(name)
        if before is not None and name.startswith(heads) and before.shape[1:] == weight.shape[1:]:
            weight[[new.classes.index(c) for c in shared]] = before[[old.classes.index(c) for c in shared]]
        elif before is not None and before.shape == weight.shape:
            weight.copy_(before)
        elif before is not None and name.endswith(".bias_table") and before.ndim == 3 and len(before) == len(weight):
            weight.copy_(_resize(before, weight.shape[1:]))
            resized.append(name)
        else:
            fresh.append(name)
    for name in fresh:
        if name.endswith(".centroids"):  # the first batch must seed them
            weights[name.removesuffix("centroids") + "updates"].zero_()
    target.load_state_dict(weights)

    if forgotten := [name for name in old.classes if name not in shared]:
        warn(f"the new model will no longer know {short_list(forgotten)}: to keep a class, put its images in the data")
    if added := [name for name in new.classes if name not in shared]:
        note(f"not carried over: the classifier's rows for {short_list(added)}")
    if fresh:
        note(f"not carried over, since their shapes differ: {short_list(fresh)}")
    if resized:
        note(f"resized {len(resized)} position bias tables")


def _resize(table: Tensor, size: torch.Size) -> Tensor:
    return nn.functional.interpolate(table[None], size, mode="bicubic", align_corners=True)[0]
