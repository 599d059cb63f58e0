"""An audit of all of a data set's splits together."""

from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from bplat.audit.features import open_network
from bplat.audit.labels import judge_labels
from bplat.data.duplicates import THUMBNAIL_SIZE, duplicate_groups
from bplat.data.inspection import Inspection
from bplat.data.names import ordered
from bplat.data.samples import Dataset, Sample
from bplat.errors import BplatError
from bplat.progress import warn

MOST_DOUBTED = 0.25  # of the images; past it, the fault more likely lies with the features than with the labels


@dataclass(frozen=True)
class Picture:
    sample: Sample
    split: str


@dataclass(frozen=True)
class Suspect:
    picture: Picture
    suggested: str
    score: float  # from 0.5 to 1: the probability of the suggested class as against the label


@dataclass(frozen=True)
class Audit:
    dataset: str
    network: str
    images: int
    suspects: list[Suspect]  # the likeliest to be wrong first
    duplicates: list[list[Picture]]  # those that cross splits or labels first

    def verdict(self) -> str:
        sentences = [f"Of {self.images:,} images, {len(self.suspects):,} may have the wrong label."]
        if len(self.suspects) > MOST_DOUBTED * self.images:
            sentences.append(
                "So many suggest that these features tell the classes apart poorly, so expect false alarms."
            )
        across = sum(map(crosses_splits, self.duplicates))
        sentences.append(f"Groups of near-duplicates: {len(self.duplicates):,} ({across:,} across splits).")
        return " ".join(sentences)

    def as_dict(self) -> dict[str, Any]:
        suspects = [
            {
                "file": file_of(suspect.picture.sample),
                "label": suspect.picture.sample.label,
                "suggested": suspect.suggested,
                "score": round(suspect.score, 6),
                "split": suspect.picture.split,
            }
            for suspect in self.suspects
        ]
        duplicates = [[file_of(picture.sample) for picture in group] for group in self.duplicates]
        return {"suspects": suspects, "duplicates": duplicates, "images": self.images, "features": self.network}


def audit_dataset(
    dataset: Dataset, model: str | PathLike[str] | None = None, *, device: str = "auto", threads: int | None = None
) -> Audit:
    with open_network(model, device, threads) as network:
        pictures, thumbnails = _readable(dataset)
        features = network.features([picture.sample for picture in pictures])
    classes = ordered(picture.sample.label for picture in pictures)
    indices = {name: index for index, name in enumerate(classes)}
    labels = np.array([indices[picture.sample.label] for picture in pictures])

    groups = duplicate_groups(thumbnails)
    verdicts = judge_labels(features, labels, groups)
    if unjudged := int(np.isnan(verdicts.scores).sum()):
        warn(f"the labels of {unjudged:,} images cannot be checked: that takes two classes, each with other images")
    doubted = np.flatnonzero(verdicts.scores > 0.5).tolist()
    suspects = [Suspect(pictures[i], classes[verdicts.rivals[i]], float(verdicts.scores[i])) for i in doubted]
    suspects.sort(key=lambda suspect: -suspect.score)
    return Audit(dataset.name, network.name, len(pictures), suspects, _duplicates(pictures, groups.tolist()))


def file_of(sample: Sample) -> str:
    """The path that opens the image, or its shard and row."""
    return sample.name if sample.packed else sample.file


def crosses_splits(group: list[Picture]) -> bool:
    return len({picture.split for picture in group}) > 1


def crosses_labels(group: list[Picture]) -> bool:
    return len({picture.sample.label for picture in group}) > 1


def _readable(dataset: Dataset) -> tuple[list[Picture], np.ndarray]:
    inspection, pictures, thumbnails = Inspection(), [], []
    for split, samples in dataset.splits.items():
        for item in inspection.load(split, samples, THUMBNAIL_SIZE, "squash", f"reading {split}"):
            pictures.append(Picture(item.sample, split))
            thumbnails.append(item.pixels)
    for line in inspection.warnings(dataset):
        warn(line)
    if not pictures:
        raise BplatError("none of the images could be read")
    return pictures, np.stack(thumbnails)


def _duplicates(pictures: list[Picture], groups: list[int]) -> list[list[Picture]]:
    members: dict[int, list[Picture]] = {}
    for picture, group in zip(pictures, groups, strict=True):
        members.setdefault(group, []).append(picture)
    found = [group for group in members.values() if len(group) > 1]
    return sorted(found, key=lambda group: (crosses_splits(group), crosses_labels(group), len(group)), reverse=True)
