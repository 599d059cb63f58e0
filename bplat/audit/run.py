"""An audit of all of a data set's splits together."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bplat.audit.features import open_network
from bplat.audit.labels import Separation, judge_labels
from bplat.data.duplicates import duplicate_groups, joined
from bplat.data.inspection import inspected
from bplat.data.names import ordered
from bplat.data.samples import Dataset, Sample
from bplat.errors import ImageError
from bplat.images.decode import header_of, open_image
from bplat.parallel import map_ahead
from bplat.progress import short_list, warn


@dataclass(frozen=True)
class AuditedImage:
    sample: Sample
    split: str
    row: int  # its place among all the images, and in the corrected table

    @property
    def file(self) -> str:
        """The path that opens it, or its shard and row."""
        return self.sample.name if self.sample.packed else self.sample.file


@dataclass(frozen=True)
class Suspect:
    image: AuditedImage
    suggested: str
    score: float  # from 0.5 to 1: the probability of the suggested class as against the label


@dataclass(frozen=True)
class Size:
    width: int
    height: int
    file_bytes: int


@dataclass(frozen=True)
class Copies:
    """A group of near-duplicates."""

    sizes: dict[AuditedImage, Size]
    best: AuditedImage  # the one to keep

    @property
    def crosses_splits(self) -> bool:
        return len({image.split for image in self.sizes}) > 1

    @property
    def crosses_labels(self) -> bool:
        return len({image.sample.label for image in self.sizes}) > 1


@dataclass(frozen=True)
class Audit:
    dataset: Dataset  # of the images that could be read
    network: str
    images: list[AuditedImage]
    suspects: list[Suspect]  # the likeliest to be wrong first
    unjudged: list[AuditedImage]
    separation: Separation | None
    shuffled_suspects: int
    duplicates: list[Copies]  # those that cross splits or labels first

    @property
    def has_splits(self) -> bool:
        return len(self.dataset.splits) > 1

    def caution(self) -> str:
        """Why the suspects should not be believed, if that is so."""
        counts = (
            f"they doubt {len(self.suspects):,} labels, and {self.shuffled_suspects:,} when the labels are shuffled"
        )
        if self.separation == "none":
            return (
                f"These features cannot tell the classes apart: {counts}. The suspects are little better than guesses."
            )
        if self.separation == "poor":
            return f"These features cannot tell the classes apart well: {counts}. Expect many false alarms."
        return ""

    def findings(self) -> list[str]:
        sentences = []
        if judged := len(self.images) - len(self.unjudged):
            sentences.append(f"Of {judged:,} images, {len(self.suspects):,} may have the wrong label.")
        if self.unjudged:
            count = f"{len(self.unjudged):,} of the labels" if judged else "The labels"
            sentences.append(f"{count} could not be checked, because {self.why_unjudged()}.")
        if skipped := sum(map(len, self.dataset.skipped.values())):
            sentences.append(f"Images that could not be read or used: {skipped:,}.")
        across = (
            f" ({sum(group.crosses_splits for group in self.duplicates):,} across splits)" if self.has_splits else ""
        )
        return [*sentences, f"Groups of near-duplicates: {len(self.duplicates):,}{across}."]

    def verdict(self) -> str:
        return " ".join([self.caution(), *self.findings()]).strip()

    def why_unjudged(self) -> str:
        if len({image.sample.label for image in self.images}) == 1:
            return "there is only one class"
        classes = short_list(ordered(image.sample.label for image in self.unjudged))
        return f"that takes unrelated pictures of the same class and of another (see {classes})"

    def as_dict(self) -> dict[str, Any]:
        suspects = [
            {
                "file": suspect.image.file,
                "label": suspect.image.sample.label,
                "suggested": suspect.suggested,
                "score": round(suspect.score, 6),
                "split": suspect.image.split,
            }
            for suspect in self.suspects
        ]
        return {
            "verdict": self.verdict(),
            "separation": self.separation,
            "suspects": suspects,
            "duplicates": [[image.file for image in group.sizes] for group in self.duplicates],
            "keep": [group.best.file for group in self.duplicates],
            "unjudged": [image.file for image in self.unjudged],
            "skipped_files": self.dataset.skipped,
            "warnings": self.dataset.warnings,
            "images": len(self.images),
            "features": self.network,
        }


def audit_dataset(
    listed: Dataset, model: str | PathLike[str] | None = None, *, device: str = "auto", threads: int | None = None
) -> Audit:
    thumbnails: list[NDArray[np.uint8]] = []
    with open_network(model, device, threads) as network:
        dataset = inspected(listed, thumbnails.append)
        for line in dataset.warnings[len(listed.warnings) :]:
            warn(line)
        found = [(sample, split) for split, samples in dataset.splits.items() for sample in samples]
        images = [AuditedImage(sample, split, row) for row, (sample, split) in enumerate(found)]
        samples = [image.sample for image in images]
        features = network.features(samples)
    classes = ordered(sample.label for sample in samples)
    indices = {name: index for index, name in enumerate(classes)}
    labels = np.array([indices[sample.label] for sample in samples])

    copies = duplicate_groups(np.stack(thumbnails))
    verdicts = judge_labels(features, labels, joined(copies, [sample.group for sample in samples]))
    doubted = np.flatnonzero(verdicts.scores > 0.5).tolist()
    suspects = [Suspect(images[i], classes[verdicts.rivals[i]], float(verdicts.scores[i])) for i in doubted]
    return Audit(
        dataset=dataset,
        network=network.name,
        images=images,
        suspects=sorted(suspects, key=lambda suspect: -suspect.score),
        unjudged=[images[i] for i in np.flatnonzero(np.isnan(verdicts.scores))],
        separation=verdicts.separation,
        shuffled_suspects=verdicts.shuffled_suspects,
        duplicates=_duplicates(images, copies.tolist(), set(doubted)),
    )


def _duplicates(images: list[AuditedImage], groups: list[int], doubted_rows: set[int]) -> list[Copies]:
    members = defaultdict(list)
    for image, group in zip(images, groups, strict=True):
        members[group].append(image)
    repeated = [group for group in members.values() if len(group) > 1]
    found = map_ahead(lambda group: _copies(group, doubted_rows), repeated)
    return sorted(found, key=lambda group: (group.crosses_splits, group.crosses_labels, len(group.sizes)), reverse=True)


def _copies(images: list[AuditedImage], doubted_rows: set[int]) -> Copies:
    """Keep the largest whose label is not in doubt. Of equals, one that is scored, so that scores stay comparable."""
    sizes = {image: _size(image.sample) for image in images}
    trusted = {image.sample.label for image in images if image.row not in doubted_rows}

    def merit(image: AuditedImage) -> tuple[int, ...]:
        size, sample = sizes[image], image.sample
        pixels, is_original = size.width * size.height, not re.search(r"copy|\(\d+\)", sample.name.lower())
        return sample.label in trusted, pixels, size.file_bytes, image.split != "train", is_original

    return Copies(sizes, max(images, key=merit))


def _size(sample: Sample) -> Size:
    with suppress(ImageError, OSError):  # it may have gone since it was compared
        data = sample.read()
        width, height = header_of(open_image(data, 1)).stored_size
        return Size(width, height, len(data))
    return Size(0, 0, 0)
