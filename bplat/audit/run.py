"""An audit of all of a data set's splits together."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bplat.audit.labels import Separation, judge_labels
from bplat.data.checks import inspected
from bplat.data.dataset import Dataset, Sample
from bplat.data.loading import load
from bplat.data.names import ordered
from bplat.data.related.duplicates import duplicate_groups, joined
from bplat.errors import BplatError, ImageError, short_list
from bplat.files import AnyPath
from bplat.images.decode import open_image
from bplat.images.header import header_of
from bplat.machine import batched, map_ahead
from bplat.progress import note, warn
from bplat.runtime.loaded import LoadedModel


@dataclass(frozen=True)
class Suspect:
    row: int  # its place among the audit's samples, and in the corrected table
    suggested: str
    score: float  # from 0.5 to 1: the probability of the suggested class as against the label


@dataclass(frozen=True)
class Copy:
    row: int
    width: int = 0
    height: int = 0
    file_bytes: int = 0


@dataclass(frozen=True)
class Duplicates:
    copies: list[Copy]  # the one to keep first
    labels: list[str]
    crosses_splits: bool


@dataclass(frozen=True)
class Audit:
    dataset: Dataset
    samples: list[Sample]  # that could be read
    classes: list[str]
    network: str
    suspects: list[Suspect]  # the likeliest to be wrong first
    unjudged: list[Sample]
    separation: Separation | None
    shuffled_suspects: int
    duplicates: list[Duplicates]  # those that cross splits or labels first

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

    def counts_in_words(self) -> list[str]:
        sentences = []
        if judged := len(self.samples) - len(self.unjudged):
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
        return " ".join([self.caution(), *self.counts_in_words()]).strip()

    def why_unjudged(self) -> str:
        if len(self.classes) == 1:
            return "there is only one class"
        classes = short_list(ordered(sample.label for sample in self.unjudged))
        return f"that takes unrelated images of the same class and of another (see {classes})"

    def as_dict(self) -> dict[str, Any]:
        suspects = []
        for suspect in self.suspects:
            sample = self.samples[suspect.row]
            verdict = {"suggested": suspect.suggested, "score": round(suspect.score, 6)}
            suspects.append({"file": _file(sample), "label": sample.label, **verdict, "split": sample.split})
        rows = [[copy.row for copy in group.copies] for group in self.duplicates]
        return {
            "verdict": self.verdict(),
            "separation": self.separation,
            "suspects": suspects,
            "duplicates": [[_file(self.samples[row]) for row in sorted(group)] for group in rows],
            "keep": [_file(self.samples[group[0]]) for group in rows],
            "unjudged": [_file(sample) for sample in self.unjudged],
            "skipped_files": self.dataset.skipped,
            "warnings": self.dataset.warnings,
            "images": len(self.samples),
            "features": self.network,
        }


def audit_dataset(
    listed: Dataset, model: AnyPath | None = None, *, device: str = "auto", threads: int | None = None
) -> Audit:
    with _open_network(model, device, threads) as network:
        dataset, images = inspected(listed)
        for line in dataset.warnings[len(listed.warnings) :]:
            warn(line)
        samples = dataset.samples
        features = _embeddings(network, samples)
    classes = ordered(sample.label for sample in samples)
    indices = {name: index for index, name in enumerate(classes)}
    labels = np.array([indices[sample.label] for sample in samples])

    copies = duplicate_groups(np.stack([image.thumbnail for image in images]))
    verdicts = judge_labels(features, labels, joined(copies, [sample.group for sample in samples]))
    doubted = np.flatnonzero(verdicts.scores > 0.5).tolist()
    suspects = [Suspect(i, classes[verdicts.rivals[i]], float(verdicts.scores[i])) for i in doubted]
    return Audit(
        dataset=dataset,
        samples=samples,
        classes=classes,
        network=network.card.name,
        suspects=sorted(suspects, key=lambda suspect: -suspect.score),
        unjudged=[samples[i] for i in np.flatnonzero(np.isnan(verdicts.scores))],
        separation=verdicts.separation,
        shuffled_suspects=verdicts.shuffled_suspects,
        duplicates=_duplicates(samples, copies.tolist(), set(doubted)),
    )


def _open_network(model: AnyPath | None, device: str, threads: int | None) -> LoadedModel:
    """The model whose embeddings are compared. With None it is the pretrained backbone, which needs torch."""
    if model is None:
        from bplat.model.hub import pretrained_backbone
        from bplat.runtime.eager import as_artifact

        network = LoadedModel(as_artifact(*pretrained_backbone()), device=device, threads=threads, precision="fp32")
        note(f"using the pretrained {network.card.name} on {network.device}")
        return network
    network = LoadedModel.for_command(model, device=device, threads=threads)
    network.require("embeddings")
    note("a model's features agree with the labels that it trained on, so it misses wrong labels among those")
    return network


def _embeddings(network: LoadedModel, samples: list[Sample]) -> NDArray[np.float32]:
    """Each batch's logits are dropped at once, so memory does not grow with images times classes."""
    rows: list[Any] = []
    for batch in batched(load(samples, network.card.geometry, "computing features"), network.max_batch):
        rows.append(network.run(np.stack([item.pixels for item in batch])).embeddings)
    if sum(map(len, rows)) != len(samples):
        raise BplatError("some images changed while they were being read: run the audit again")
    return np.concatenate(rows)


def _duplicates(samples: list[Sample], groups: list[int], doubted_rows: set[int]) -> list[Duplicates]:
    def measure(row: int) -> Copy:
        with suppress(ImageError, OSError):  # it may have gone since it was compared
            data = samples[row].read()
            return Copy(row, *header_of(open_image(data, 1)).stored_size, len(data))
        return Copy(row)

    def rank(rows: list[int]) -> Duplicates:
        """Keep the largest whose label is not in doubt. Of equals, one that is scored, so scores stay comparable."""
        trusted = {samples[row].label for row in rows if row not in doubted_rows}

        def merit(copy: Copy) -> tuple[int, ...]:
            sample = samples[copy.row]
            pixels, is_original = copy.width * copy.height, not re.search(r"copy|\(\d+\)", sample.name.lower())
            return sample.label in trusted, pixels, copy.file_bytes, sample.split != "train", is_original

        copies = sorted(map(measure, rows), key=merit, reverse=True)
        labels = list(dict.fromkeys(samples[copy.row].label for copy in copies))
        return Duplicates(copies, labels, len({samples[row].split for row in rows}) > 1)

    members = defaultdict(list)
    for row, group in enumerate(groups):
        members[group].append(row)
    found = map_ahead(rank, [rows for rows in members.values() if len(rows) > 1])
    return sorted(found, key=lambda group: (group.crosses_splits, len(group.labels), len(group.copies)), reverse=True)


def _file(sample: Sample) -> str:
    """The path that opens it, or its shard and row."""
    return sample.name if sample.packed else sample.file
