"""Signs that a data set's classes are not what its owner meant."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator

from bplat.data.labels import MISSING, combined_labels
from bplat.data.names import is_split_name, ordered
from bplat.data.samples import Sample
from bplat.progress import short_list

# Each of these is a real class in some data sets, so it is kept.
PERHAPS_MISSING = {"none", "nil", "missing", "unknown", "undefined", "unlabeled", "unlabelled", "-1", "-", "--", "?"}


def class_warnings(classes: list[str], splits: dict[str, list[Sample]]) -> Iterator[str]:
    present = {split: {sample.label for sample in samples} for split, samples in splits.items()}
    names = ordered(set(classes).union(*present.values()))
    if like_splits := [name for name in names if is_split_name(name)]:
        yield f"read as classes, though they look like the names of splits: {short_list(like_splits)}"
    if missing := [name for name in names if name.lower() in MISSING | PERHAPS_MISSING]:
        yield f"read as classes, though they may stand for a missing label: {short_list(missing)}"
    if alike := _spelled_alike(names):
        yield f"read as separate classes, though they differ only in case or spelling: {short_list(alike)}"
    if combined := combined_labels(names):
        yield f"read as classes of their own, though they look multi-label: {short_list(combined)}"
    if len(classes) > max(10, len(splits.get("train", [])) / 2) and "train" in splits:
        yield f"there are {len(classes):,} classes for {len(splits['train']):,} training images: are these the labels?"
    for split, labels in present.items():
        if extra := ordered(labels - set(classes)):
            yield f"the {split} split has classes that the train split lacks: {short_list(extra)}"
        if absent := [name for name in classes if name not in labels]:
            consequence = "" if split == "train" else ", so its score says nothing of them"
            yield f"the {split} split has no images of {short_list(absent)}{consequence}"


def _spelled_alike(names: list[str]) -> list[str]:
    """Such as `Cat and cat`, `hot dog and hot_dog`, or `01 and 1.0`."""
    spellings: dict[object, list[str]] = defaultdict(list)
    for name in names:
        spellings[_plainest(name)].append(name)
    return [" and ".join(group) for group in spellings.values() if len(group) > 1]


def _plainest(name: str) -> str | float:
    if re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+)?", name):
        return float(name)
    visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", visible.casefold())
