"""Signs that a data set was not read as its owner meant, in its names and then in its pixels. Each gives a warning."""

import glob
import gzip
import mimetypes
import re
import shlex
import unicodedata
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from bplat.data.dataset import Dataset, DataWarning, Sample, count_of, skip_warnings
from bplat.data.files import is_image_name, suffix_of
from bplat.data.loading import THUMBNAIL, Identity, load
from bplat.data.names import FILLER, MISSING, combined_labels, is_split_name, ordered, words_of
from bplat.errors import BplatError, short_list

# Each of these is a real class in some data sets, so it is kept.
PERHAPS_MISSING = {"none", "nil", "missing", "unknown", "undefined", "-1", "-", "--", "?"}
NO_LABEL = re.compile(  # matches a name's words, run together
    "(un|no|non|not|notyet|without|missing|unknown|to|tobe|needs?)"
    "(label|tag|class|categor|sort|annotat|assign|identif|review)"
    "([lg]?(ed|ing)|e?s?|ions?|y|i[sz]ed?|ied|ify|ified)"
    "|todo|tbd|pending|inbox|newfolder|untitledfolder"
)
# Credits, checksums, a model's answers, our own pages, archives of the images, and a phone's edits.
NOT_ANNOTATIONS = re.compile(
    r"licen[cs]e|readme|credit|attribution|checksum|md5|sha[0-9]+|submission|prediction|mistake"
    r"|\.(html?|tar|tar\.\w+|tgz|aae)$",
    re.IGNORECASE,
)
MANY_SHARE, FEWEST, ENOUGH = 0.2, 3, 200  # many images are that share, but at least the first count, or the second
HEAD_BYTES, MOST_FILES = 2**20, 20  # searched in each of the first files of a suffix; of the rest, only the names are
WRITE_A_TABLE = "write a table with the columns path,label, and pass that"

NEARLY_ALL = 0.9
FEWEST_MASKS = 3


def class_warnings(dataset: Dataset, classes: list[str]) -> Iterator[DataWarning]:
    """Classes whose names are doubtful, or that a split lacks."""
    names = ordered({*classes, *dataset.labels()})
    spellings = defaultdict(list)
    for name in names:
        spellings[_plainest(name)].append(name)
    suspects = {
        "look like the names of splits": [] if dataset.classes else list(filter(is_split_name, names)),
        "may stand for a missing label": list(filter(_means_no_label, names)),
        "differ only in case or spelling": [" and ".join(alike) for alike in spellings.values() if len(alike) > 1],
        "look multi-label": combined_labels(names),
    }
    problems = [f"read as classes, though they {how}: {short_list(found)}" for how, found in suspects.items() if found]
    if (train := dataset.splits.get("train")) and len(classes) > max(10, len(train) / 2):
        problems.append(f"there are {len(classes):,} classes for {len(train):,} training images: are these the labels?")
    for split in dataset.splits:
        present = dataset.labels(split)
        if extra := ordered(present - set(classes)):
            problems.append(f"the {split} split has classes that the train split lacks: {short_list(extra)}")
        if absent := [name for name in classes if name not in present]:
            consequence = "" if split == "train" else ", so its score says nothing of them"
            problems.append(f"the {split} split has no images of {short_list(absent)}{consequence}")
    return (DataWarning("classes", problem) for problem in problems)


def unused_annotations(dataset: Dataset, root: Path) -> Iterator[DataWarning]:
    """Files that hold the words of many images' names may hold their labels. They are searched, and never parsed.

    Files of one suffix count together, since there may be one for each split, each folder or each image.
    """
    by_suffix = defaultdict(list)
    for name in sorted(dataset.other_files, key=lambda name: name.count("/")):
        is_media = mimetypes.types_map.get(suffix_of(name), "").startswith(("video/", "audio/"))
        if not is_media and not NOT_ANNOTATIONS.search(Path(name).name) and root / name not in dataset.tables:
            by_suffix[suffix_of(name)].append(name)
    paths = [PurePosixPath(row.name) for row in dataset.rows] if by_suffix else []
    stems = Counter(path.stem for path in paths)
    # Any text has "12" or "a" in it, so a short name that several images share needs its folder too.
    images = [_words(p.stem if len(p.stem) > 3 or stems[p.stem] == 1 else f"{p.parent.name} {p.stem}") for p in paths]
    for names in by_suffix.values():
        words = {name: _words(name + (_head(root / name) if n < MOST_FILES else "")) for n, name in enumerate(names)}
        anywhere = set().union(*words.values())
        named = [image for image in images if image and image <= anywhere]
        if len(named) >= max(FEWEST, min(ENOUGH, MANY_SHARE * len(images))):
            telling = set().union(*named)
            files = [name for name in names if words[name] & telling]
            listed = ", ".join(files[:3]) + (f" and {len(files) - 3:,} more files" if len(files) > 3 else "")
            problem = f"not used, though at least {len(named):,} of the images are named there: {listed}"
            yield DataWarning("layout", f"{problem}. If the labels are there, {WRITE_A_TABLE}")


def _head(file: Path) -> str:
    """A file's first bytes as text, unpacked if it is compressed, as a workbook is. An unreadable one has none."""
    try:
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                members = sorted(name for name in archive.namelist() if not is_image_name(name))[:MOST_FILES]
                data = b" ".join(archive.open(member).read(HEAD_BYTES) for member in members)
        else:
            with gzip.open(file) if file.suffix == ".gz" else file.open("rb") as stream:
                data = stream.read(HEAD_BYTES)
    except Exception:  # each kind of damage, and each unsupported archive, has an error of its own
        return ""
    # Without the zero bytes of UTF-16, and with the escapes of addresses and of JSON undone.
    text = unquote(data.replace(b"\0", b"").decode(errors="replace"))
    return " " + re.sub(r"\\u([0-9a-fA-F]{4})", lambda found: chr(int(found[1], 16)), text)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", unicodedata.normalize("NFC", text).casefold()))


def _means_no_label(name: str) -> bool:
    telling = "".join(word for word in words_of(name) if not FILLER.fullmatch(word))
    return name.lower() in MISSING | PERHAPS_MISSING or telling in PERHAPS_MISSING or bool(NO_LABEL.fullmatch(telling))


def _plainest(name: str) -> str | float:
    """It is the same for `Cat` and `cat`, `hot dog` and `hot_dog`, or `01` and `1.0`."""
    if re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+)?", name):
        return float(name)
    visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", visible.casefold())


def inspected(dataset: Dataset) -> tuple[Dataset, list[Identity]]:
    """Decode every image once, split by split. The result skips the unreadable, and warns of the others' pixels."""
    unreadable: list[Sample] = []
    listed = [sample for samples in dataset.splits.values() for sample in samples]
    images = [item.identity for item in load(listed, THUMBNAIL, "reading images", unreadable)]
    if not images:
        raise BplatError(f"none of the images in {dataset.name} can be read: {skip_warnings(unreadable)[0]}")
    rows = [*(image.sample for image in images), *(row for row in dataset.rows if row.skipped), *unreadable]

    warnings = [*dataset.warnings, *skip_warnings(unreadable), *pixel_warnings(images), *_leaks(images)]
    if lost := ordered(dataset.labels("train") - replace(dataset, rows=rows).labels("train")):
        warnings.append(DataWarning("classes", f"no training image of {short_list(lost)} can be read"))
    if len(dataset.classes) == 1:
        warnings.append(DataWarning("classes", f"there is one class, {dataset.classes[0]}: a classifier needs two"))
    return replace(dataset, rows=rows, warnings=warnings), images


def pixel_warnings(images: Sequence[Identity]) -> Iterator[DataWarning]:
    names = [image.sample.name for image in images]
    yield from _repeating_classes(images, names)

    photographed = {_number(image.sample.name) for image in images if not image.is_flat}
    masks = [image.sample.name for image in images if image.is_flat and _number(image.sample.name) in photographed]
    if len(masks) >= FEWEST_MASKS and (advice := _how_to_exclude(masks, names)):
        yield DataWarning("pixels", f"{count_of(masks)} look like masks of others, and are read as images{advice}")

    if dark := [image.sample.name for image in images if image.is_dark]:
        problem = "these 16-bit or 32-bit files use so little of their range that they come out nearly black"
        yield DataWarning("pixels", f"{problem}, so rescale them to fill it: {count_of(dark)}")


def _leaks(images: Sequence[Identity]) -> Iterator[DataWarning]:
    """Those that equal pixels or a given group show. Training also looks for near-duplicates."""
    train = [image for image in images if image.sample.split == "train"]
    contents, groups = {image.content for image in train}, {image.sample.group for image in train} - {""}
    for split in ("val", "test"):
        related = [image.sample for image in images if image.content in contents or image.sample.group in groups]
        if names := [sample.name for sample in related if sample.split == split]:
            problem = f"copies of training images, or in a group with some, will not count in the {split} split's score"
            yield DataWarning("leak", f"{problem}: {count_of(names)}")


def _repeating_classes(images: Sequence[Identity], names: list[str]) -> Iterator[DataWarning]:
    """Classes such as `all`, `favourites` or an archive's copy of itself."""
    members, classes_of = defaultdict(list), defaultdict(set)
    for image in images:
        members[image.sample.label].append(image)
        classes_of[image.content].add(image.sample.label)

    def sharers(label: str) -> list[str]:
        return ordered(other for image in members[label] for other in classes_of[image.content] if other != label)

    # A copy and its original repeat each other. The copy spans more classes, or has the longer name.
    for label in sorted(members, key=lambda label: (len(sharers(label)), len(label)), reverse=True):
        repeated = [image.sample.name for image in members[label] if len(classes_of[image.content]) > 1]
        if len(repeated) >= NEARLY_ALL * len(members[label]):
            problem = f"the class {label} only repeats images of {short_list(sharers(label))}"
            yield DataWarning("classes", problem + _how_to_exclude(repeated, names))
            for image in members[label]:
                classes_of[image.content].discard(label)


def _how_to_exclude(unwanted: list[str], names: list[str]) -> str:
    """A flag whose glob takes nearly all of the `unwanted` and little else: by a folder, a word or a suffix."""
    path = PurePosixPath(unwanted[0])
    patterns = [f"{'*/' if depth else ''}{glob.escape(folder)}/*" for depth, folder in enumerate(path.parts[:-1])]
    patterns += [f"*{glob.escape(word)}*{path.suffix}" for word in re.findall(r"[\W_]?[^\W\d_]+", f"/{path.stem}")]
    for pattern in [*patterns, f"*{path.suffix}"]:
        matched = {name for name in names if fnmatchcase(name, pattern)}
        if len(matched.intersection(unwanted)) >= NEARLY_ALL * max(len(matched), len(unwanted)):
            return f": pass --exclude {shlex.quote(pattern)} to leave them out"
    return ""


def _number(name: str) -> str:
    """What a mask's name shares with its photograph's: its numbers, or else its first word."""
    stem = PurePosixPath(name).stem
    return " ".join(re.findall("[0-9]+", stem)) or re.split(r"[\W_]", stem)[0]
