"""Class folders, with or without train, val and test above or below them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from bplat.data.files import OTHER_PICTURE_SUFFIXES, Folder, is_image_name, suffix_of
from bplat.data.findings import Entry, Findings
from bplat.data.names import FILLER, class_name, is_split_name, split_of, words_of


@dataclass(kw_only=True)
class Survey(Findings):
    """A folder's images as its subfolders label them."""

    root: Folder
    has_split_folders: bool = False
    empty_classes: list[str] = field(default_factory=list)  # warnings that hold only if the folders are the classes

    def has_classes(self) -> bool:
        """`train_part1` and `train_part2` are read as classes only if no label file says better."""
        labels = self.labels()
        if self.has_split_folders or not all(map(split_of, labels)):
            return len(labels) > 1
        return len({tuple(word for word in words_of(label) if len(word) > 1) for label in labels}) > 1

    def add(self, files: Iterable[str], split: str = "train", label: str = "", skipped: str = "") -> int:
        """Sort files into images and the rest, and return the number of images."""
        images = 0
        for file in sorted(files):
            name, suffix = os.path.relpath(file, self.root.path), suffix_of(file)
            if not suffix and not Path(file).exists():
                self.warnings.append(f"{name} is a link that leads nowhere: is a drive not mounted?")
            elif is_image_name(file) and (suffix or label):
                self.entries.append(Entry(name, file, label, split, skipped))
                images += 1
            elif suffix in OTHER_PICTURE_SUFFIXES:
                self.entries.append(Entry(name, file, skipped=f"their format ({suffix}) is not supported"))
            else:
                self.other_files.append(file)
        return images


def class_folders(root: Folder) -> Survey:
    """`--layout folders`, which guesses nothing."""
    survey = Survey("class folders, as --layout says", root=root)
    _read_classes(survey, root, "train")
    return survey


def survey_folders(root: Folder) -> Survey:
    survey, top = Survey("class folders", root=root), root
    while inner := _wrapped(top):  # as an archive unpacks
        survey.add(top.loose_files)
        top = inner
    if _are_splits(top.subfolders):
        survey.layout, survey.has_split_folders = "class folders inside split folders", True
        _read_splits(survey, top)
    elif len(top.subfolders) > 1 and all(map(_holds_only_splits, top.subfolders)):
        survey.layout, survey.has_split_folders = "split folders inside class folders", True
        survey.add(top.loose_files)
        for folder in top.subfolders:
            survey.add(folder.loose_files)
            for inner in folder.subfolders:
                _read_class(survey, inner, split_of(inner.name) or "train", folder.name)
    else:
        _read_classes(survey, top, "train")
    if top != root:
        survey.layout += f", under {top.path.relative_to(root.path)}"
    return survey


def _read_splits(survey: Survey, top: Folder) -> None:
    stray = list(top.loose_files)
    by_split: dict[str, list[str]] = {}
    for folder in top.subfolders:
        if split := split_of(folder.name):
            by_split.setdefault(split, []).append(folder.name)
            # Such as seg_train/seg_train/CLASS, or train/images/CLASS.
            while (inner := _wrapped(folder)) and (split_of(inner.name) or FILLER.fullmatch(inner.name.lower())):
                survey.add(folder.loose_files, split)
                folder = inner
            _read_classes(survey, folder, split)
        else:
            stray += folder.all_files()
    survey.add(stray, skipped="they are not under train, val or test")
    for split, names in by_split.items():
        if len(names) > 1:
            survey.warnings.append(f"the folders {' and '.join(names)} are read together as the {split} split")


def _read_classes(survey: Survey, folder: Folder, split: str) -> None:
    survey.add(folder.loose_files, split)
    if not folder.subfolders and split == "train":
        survey.errors.append(
            f"{folder.path} has no class folders and no label file that can be read: put each class's images in a "
            "folder named after it, or list them in a CSV file of path and label"
        )
    for inner in folder.subfolders:
        _read_class(survey, inner, split, inner.name)


def _read_class(survey: Survey, folder: Folder, split: str, name: str) -> None:
    if survey.add(folder.all_files(), split, class_name(name)):
        return
    problem = f"the class folder {folder.path} has no images"
    if suffixes := sorted(set(map(suffix_of, folder.all_files())) - {""}):
        problem += f" in a supported format, only {', '.join(suffixes[:5])} files"
    # The service marks its --keep-unsure folder, where a person's corrections may well leave a guess empty.
    corrected = any((above / ".index").is_file() for above in folder.path.parents[:2])
    if split == "train" and not corrected:
        survey.errors.append(f"{problem}: add some, remove it, or leave it out with --exclude")
    else:
        survey.empty_classes.append(problem)


def _are_splits(folders: list[Folder]) -> bool:
    """Names alone cannot tell, because "train" may be a class beside "bus" and "car"."""
    named = [folder for folder in folders if split_of(folder.name)]
    others = [folder for folder in folders if not split_of(folder.name)]
    plain = {split_of(folder.name) for folder in named if is_split_name(folder.name)}
    if len(named) > 1 and len({split_of(folder.name) for folder in named}) == 1 and all(map(_is_class, named)):
        return False  # such as freight_train and passenger_train
    has_classes = any(folder.subfolders for folder in named)
    if len(plain) > 1 and (has_classes or len(others) <= 2 * len(plain)):
        return True
    if not has_classes:  # "seg_train" and "seg_test" alone are splits, and "valid" and "invalid" are classes
        return bool(named) and not others
    if len(others) < len(named) or (plain and len(others) == 1):
        return True
    return _image_count(named) > _image_count(others)


def _is_class(folder: Folder) -> bool:
    """Whether it holds most of its pictures directly."""
    return sum(map(is_image_name, folder.loose_files)) > _image_count(folder.subfolders)


def _holds_only_splits(folder: Folder) -> bool:
    names = [inner.name for inner in folder.subfolders]
    return bool(names) and all(map(is_split_name, names)) and not _has_loose_images(folder)


def _wrapped(folder: Folder) -> Folder | None:
    """The one folder that `folder` holds, if that is neither a class nor a split, and only holds more folders."""
    if len(folder.subfolders) != 1 or _has_loose_images(folder):
        return None
    (inner,) = folder.subfolders
    is_split = is_split_name(inner.name) and split_of(inner.name) != split_of(folder.name)
    is_class = not inner.subfolders or (len(inner.subfolders) == 1 and _has_loose_images(inner))
    return None if is_split or is_class else inner


def _has_loose_images(folder: Folder) -> bool:
    return any(suffix_of(file) and is_image_name(file) for file in folder.loose_files)


def _image_count(folders: list[Folder]) -> int:
    return sum(1 for folder in folders for _ in folder.images())
