"""A data set made ready for a run: decoded once, cached if it fits, and split so that related images stay together."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bplat.card import Card
from bplat.data.checks import pixel_warnings
from bplat.data.dataset import Dataset, DataWarning, Sample, count_of, fingerprint, skip_warnings
from bplat.data.loading import Identity, group_names, load
from bplat.data.related.holdout import hold_out, with_relatives
from bplat.data.related.seen import ImageRecord
from bplat.errors import BplatError, short_list
from bplat.evaluation.accuracy import Scores, numbered, score_predictions
from bplat.images.fit import to_input
from bplat.machine import map_ahead
from bplat.progress import note, warn

UNLABELLED = -1
CACHE_BYTES = 2 * 2**30  # a larger split is decoded again at each epoch
UNEQUAL = 1.5  # the largest class over the smallest


@dataclass(frozen=True)
class Split:
    images: list[Identity]
    groups: list[str]  # related images share one
    labels: Tensor
    cache: Tensor | None  # uint8 [n, size, size, 3]
    card: Card

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def samples(self) -> list[Sample]:
        return [image.sample for image in self.images]

    @cached_property
    def digests(self) -> list[str]:
        return [image.digest for image in self.images]

    def pixels(self, indices: Tensor) -> Tensor:
        if self.cache is not None:
            return self.cache[indices.to(self.cache.device)]
        decoded = map_ahead(lambda i: to_input(self.samples[i].read(), self.card.geometry), indices.tolist())
        return torch.from_numpy(np.stack(list(decoded)))

    def subset(self, chosen: Iterable[int]) -> "Split":
        indices = sorted(chosen)
        if len(indices) == len(self):
            return self
        images, groups = [self.images[i] for i in indices], [self.groups[i] for i in indices]
        return Split(
            images, groups, self.labels[indices], None if self.cache is None else self.cache[indices], self.card
        )

    def without(self, indices: set[int]) -> "Split":
        return self.subset(set(range(len(self))) - indices)

    def score(self, predicted: Tensor) -> Scores:
        """`predicted` has a class for each image."""
        return score_predictions(self.labels.numpy(), predicted.cpu().numpy(), numbered(self.groups), self.card.classes)

    @property
    def given_labels(self) -> Tensor:
        """Unlabelled images come after all the labelled ones."""
        return self.labels[self.labels != UNLABELLED]

    @property
    def unequal(self) -> bool:
        counts = self.given_labels.bincount()
        return bool(counts.max() >= UNEQUAL * counts.min())


@dataclass(frozen=True)
class Splits:
    train: Split
    val: Split | None  # what is scored
    held_out: bool  # whether `val` was taken from the training images
    whole_val: Split | None  # the user's own validation split, if some of it is not scored
    fingerprint: str  # of the data's train split
    set_aside: list[Identity]  # the images of that split that stay out of training
    reserved: list[Identity]  # all that may ever be scored: those, and the validation and test images
    seen: ImageRecord  # by the ancestors, with the validation and test images that are related to training ones
    warnings: list[DataWarning]  # they have been printed, and are for the run's end and its report


def prepare(
    dataset: Dataset, card: Card, seed: int, need_val: bool, ancestors: Sequence[Card] = (), resuming: bool = False
) -> Splits:
    """`ancestors` are the cards of `--init` and the teacher. A resumed run's split is the one in its own `card`."""
    unreadable: list[Sample] = []
    files = read_split(dataset.splits["train"], card, "reading images", unreadable)
    given = read_split(dataset.splits.get("val", []), card, "reading validation images", unreadable)
    test = [item.identity for item in load(dataset.splits.get("test", []), card.geometry, "reading test images", [])]
    if "val" in dataset.splits and not given:
        raise BplatError("none of the validation images could be read")
    _require_every_class(files, "no readable training images of")

    # From here on, an index is one of `images`, which begin with the train split's.
    images = files.images + given.images + test
    groups, val_end = group_names(images), len(files) + len(given)
    files, given = replace(files, groups=groups[: len(files)]), replace(given, groups=groups[len(files) : val_end])
    sizes = Counter(groups).values()
    how = f"related ones stay together, {max(sizes)} at most" if max(sizes) > 1 else "no two are related"
    note(f"found {len(sizes)} groups among the {len(groups)} images: {how}")

    seen, held_before = ImageRecord(), ImageRecord()
    for each in [card] if resuming else ancestors:
        seen |= ImageRecord.seen_by(each, files.samples, files.digests)
        held_before |= ImageRecord.held_out_by(each)
    if resuming:
        held = {index for index, file in enumerate(files.digests) if file in held_before}
        unfair = {index for index, image in enumerate(images) if image.digest in seen}
    else:
        known, inherited = with_relatives(seen.recognises(images), groups), held_before.recognises(files.images)
        if spoiled := {index for index in inherited & known if files.digests[index] not in seen}:
            warn(f"{len(spoiled)} images that were held out now join training: an earlier run trained on related ones")
        held = with_relatives(inherited - known, files.groups)
        unfair = known | with_relatives(set(range(len(files))) - held, groups)
        if need_val and unfair.issuperset(range(len(files), val_end)):
            held = _hold_out(files, held, {index for index in known if index < len(files)}, seed)
            unfair = known | with_relatives(set(range(len(files))) - held, groups) | set(range(len(files), val_end))

    train, set_aside = files.without(held), files.subset(held)
    _require_every_class(train, "an earlier run held out every image of")
    scored = given.without({index - len(files) for index in unfair})
    if scored and held:
        note(f"{len(held)} images of the train split stay out of training, since an earlier run held them out")
    val, related = scored or set_aside or None, [images[index] for index in sorted(unfair) if index >= len(files)]

    warnings = [*skip_warnings(unreadable), *pixel_warnings(images[:val_end])]
    for split, name in (("val", "validation"), ("test", "test")):
        if names := [image.sample.name for image in related if image.sample.split == split]:
            problem = f"{name} images that are related to training images do not count in the score: {count_of(names)}"
            warnings.append(DataWarning("leak", problem))
    if val or need_val:
        listed = dataset.splits["val"] if scored else train.samples  # the reader warns of a class that is not listed
        warnings += [DataWarning("groups", gap) for gap in _gaps_in_score(train, val, listed, seen)]
    for warning in warnings:
        warn(warning)
    return Splits(
        train,
        val,
        held_out=bool(held) and not scored,
        whole_val=given if len(scored) < len(given) else None,
        fingerprint=fingerprint(files.digests),
        set_aside=set_aside.images,
        reserved=set_aside.images + images[len(files) :],
        seen=seen | ImageRecord.of(related),
        warnings=dataset.warnings + warnings,
    )


def taught_images(splits: Splits, unlabelled: list[Sample], size: int, held_out: ImageRecord | None) -> Split:
    """The training images at `size`, then the unlabelled ones that neither repeat those nor are related to any that
    may be scored, or that an ancestor `held_out`. A resumed run passes None, and gets those that its card records.
    """
    card = replace(splits.train.card, size=size)
    files = read_split([*splits.train.samples, *unlabelled], card, "reading images for the student")
    first_of_content = {image.content: index for index, image in reversed(list(enumerate(files.images)))}
    distinct = sorted(index for index in first_of_content.values() if index >= len(splits.train))
    kept = {index for index in distinct if files.digests[index] in splits.seen}
    if held_out is not None and distinct:
        candidates = [files.images[index] for index in distinct]
        groups = group_names(candidates + splits.reserved)
        barred = with_relatives({*held_out.recognises(candidates), *range(len(candidates), len(groups))}, groups)
        kept |= {index for place, index in enumerate(distinct) if place not in barred}
    if left_out := len(files) - len(splits.train) - len(kept):
        note(f"left out {left_out} unlabelled images that repeat others, or are related to held-out or test images")
    return files.subset([*range(len(splits.train)), *kept])


def read_split(samples: list[Sample], card: Card, description: str, unreadable: list[Sample] | None = None) -> Split:
    """Each image is a group by itself."""
    fits = len(samples) * card.size**2 * 3 <= CACHE_BYTES
    cache = np.empty((len(samples), card.size, card.size, 3), np.uint8) if fits else None
    images: list[Identity] = []
    for item in load(samples, card.geometry, description, unreadable):
        if cache is not None:
            cache[len(images)] = item.pixels
        images.append(item.identity)
    indices = {"": UNLABELLED} | {name: index for index, name in enumerate(card.classes)}
    labels = torch.tensor([indices[image.sample.label] for image in images], dtype=torch.int64)
    pixels = None if cache is None else torch.from_numpy(cache[: len(images)])
    return Split(images, [image.content for image in images], labels, pixels, card)


def _hold_out(files: Split, held: set[int], seen: set[int], seed: int) -> set[int]:
    labels = [sample.label for sample in files.samples]
    distinct = {(image.content, image.sample.label) for image in files.images}
    if not seen and not held and len(distinct) == len(set(labels)):
        raise BplatError("too few distinct images to hold any out: add more, or pass --set keep=last")
    # One image under two labels can score nothing, so it stays in training.
    labels_of = Counter(content for content, _ in distinct)
    disputed = {index for index, image in enumerate(files.images) if labels_of[image.content] > 1}
    return hold_out(labels, files.groups, seed, held, seen | (disputed - held))


def _gaps_in_score(train: Split, val: Split | None, listed: list[Sample], seen: ImageRecord) -> Iterable[str]:
    """What the validation score will not show, or may flatter."""
    cause = "too few groups of related images"
    if not val:
        cause = "an earlier run trained on these images" if any(file in seen for file in train.digests) else cause
        yield f"{cause}, so none can be held out: this run keeps its last epoch, unscored"
        return
    if unscored := sorted({sample.label for sample in listed} - {sample.label for sample in val.samples}):
        yield f"{cause} to score any of {short_list(unscored)}, so the score says nothing of them"
    if not set(train.groups).isdisjoint(val.groups):  # a resumed run keeps the split that it began with
        yield "some validation images are related to training images, so the score flatters the model"
    if not seen.complete:
        yield "an earlier model does not record all that it trained on, so the score may flatter this one"


def _require_every_class(split: Split, complaint: str) -> None:
    present = {sample.label for sample in split.samples}
    if missing := [name for name in split.card.classes if name not in present]:
        raise BplatError(f"{complaint} {short_list(missing)}")
