"""Classes that may not be classes."""

import glob
import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from bplat.data.names import FILLER, MISSING, combined_labels, is_split_name, ordered, words_of
from bplat.data.samples import Dataset, Sample
from bplat.progress import short_list

# Each of these is a real class in some data sets, so it is kept.
PERHAPS_MISSING = {"none", "nil", "missing", "unknown", "undefined", "-1", "-", "--", "?"}
NO_LABEL = re.compile(  # matches a name's words, run together
    "(un|no|non|not|notyet|without|missing|unknown|to|tobe|needs?)"
    "(label|tag|class|categor|sort|annotat|assign|identif|review)"
    "([lg]?(ed|ing)|e?s?|ions?|y|i[sz]ed?|ied|ify|ified)"
    "|todo|tbd|pending|inbox|newfolder|untitledfolder"
)
REPEATED_SHARE = 0.9  # of a class's pictures


def class_warnings(dataset: Dataset, *, declared: bool) -> Iterator[str]:
    """`declared` says that the data lists its classes, so that none is a split's folder."""
    classes, splits = dataset.classes, dataset.splits
    present = {split: {sample.label for sample in samples} for split, samples in splits.items()}
    names = ordered(set(classes).union(*present.values()))
    if like_splits := [name for name in names if is_split_name(name) and not declared]:
        yield f"read as classes, though they look like the names of splits: {short_list(like_splits)}"
    if missing := [name for name in names if _means_no_label(name)]:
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


def repeating_classes(pictures: Iterable[tuple[Sample, str]]) -> Iterator[str]:
    """Classes such as `all`, `favourites` or an archive's copy of itself. Each picture comes with its digest."""
    samples_of: dict[str, list[tuple[Sample, str]]] = defaultdict(list)
    classes_of: dict[str, set[str]] = defaultdict(set)
    for sample, content in pictures:
        samples_of[sample.label].append((sample, content))
        classes_of[content].add(sample.label)

    def sharers(label: str) -> Counter[str]:
        return Counter(other for _, content in samples_of[label] for other in classes_of[content] if other != label)

    # A copy and its original repeat each other. The copy spans more classes, or has the longer name.
    for label in sorted(samples_of, key=lambda label: (len(sharers(label)), len(label)), reverse=True):
        repeated = [sample for sample, content in samples_of[label] if len(classes_of[content]) > 1]
        if len(repeated) >= REPEATED_SHARE * len(samples_of[label]):
            others = short_list(ordered(sharers(label)))
            yield f"the class {label} only repeats pictures of {others}{_how_to_exclude(label, repeated)}"
            for _, content in samples_of[label]:
                classes_of[content].discard(label)


def _how_to_exclude(label: str, samples: list[Sample]) -> str:
    for pattern in (f"{glob.escape(label)}/*", f"*/{glob.escape(label)}/*"):
        if all(fnmatchcase(sample.name, pattern) for sample in samples):
            return f": pass --exclude {shlex.quote(pattern)} to leave it out"
    return ""


def _means_no_label(name: str) -> bool:
    telling = "".join(word for word in words_of(name) if not FILLER.fullmatch(word))
    return name.lower() in MISSING | PERHAPS_MISSING or telling in PERHAPS_MISSING or bool(NO_LABEL.fullmatch(telling))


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
