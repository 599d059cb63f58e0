"""Class folders, with or without train, val and test above or below them."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from bplat.data.files import OTHER_PICTURE_SUFFIXES, all_files, entries_of, is_image_name, suffix_of
from bplat.data.findings import Findings
from bplat.data.names import FILLER, class_name, is_split_name, split_of
from bplat.data.samples import Sample


@dataclass
class Survey:
    """A folder's images as its subfolders label them."""

    root: Path
    found: Findings = field(default_factory=Findings)
    has_split_folders: bool = False
    other_files: list[str] = field(default_factory=list)  # label files are among these
    empty_classes: list[str] = field(default_factory=list)  # warnings that hold only if the folders are the classes

    def add(self, files: list[str], split: str, label: str) -> int:
        """Sort files into images and the rest, and return the number of images."""
        images = 0
        for file in sorted(files):
            name, suffix = os.path.relpath(file, self.root), suffix_of(file)
            if not suffix and not Path(file).exists():
                self.found.warnings.append(f"{name} is a link that leads nowhere: is a drive not mounted?")
            elif is_image_name(file) and (suffix or label):
                self.found.splits[split].append(Sample(name, label, file))
                images += 1
            elif suffix in OTHER_PICTURE_SUFFIXES:
                self.found.skipped[f"their format ({suffix}) is not supported"].append(name)
            else:
                self.other_files.append(file)
        return images


def survey_folders(root: Path) -> Survey:
    survey, top = Survey(root), root
    while inner := _wrapped(top):  # as an archive unpacks
        survey.add(_loose_files(top), "train", "")
        top = inner
    folders = _subfolders(top)
    if _are_splits(folders):
        survey.found.layout, survey.has_split_folders = "class folders inside split folders", True
        _read_splits(survey, top)
    elif len(folders) > 1 and all(_holds_only_splits(folder) for folder in folders):
        survey.found.layout, survey.has_split_folders = "split folders inside class folders", True
        survey.add(_loose_files(top), "train", "")
        for folder in folders:
            survey.add(_loose_files(folder), "train", "")
            for inner in _subfolders(folder):
                _read_class(survey, inner, split_of(inner.name) or "train", folder.name)
    else:
        survey.found.layout = "class folders"
        _read_classes(survey, top, "train")
    if top != root:
        survey.found.layout += f", under {top.relative_to(root)}"
    return survey


def _read_splits(survey: Survey, top: Path) -> None:
    stray = _loose_files(top)
    by_split: dict[str, list[str]] = {}
    for folder in _subfolders(top):
        if split := split_of(folder.name):
            by_split.setdefault(split, []).append(folder.name)
            # Such as seg_train/seg_train/CLASS, or train/images/CLASS.
            while (inner := _wrapped(folder)) and (split_of(inner.name) or FILLER.fullmatch(inner.name.lower())):
                survey.add(_loose_files(folder), split, "")
                folder = inner
            _read_classes(survey, folder, split)
        else:
            stray += all_files(str(folder))
    survey.add(stray, "", "")
    if outside := survey.found.splits.pop("", []):
        survey.found.skipped["they are not under train, val or test"] = [sample.name for sample in outside]
    for split, names in by_split.items():
        if len(names) > 1:
            survey.found.warnings.append(f"the folders {' and '.join(names)} are read together as the {split} split")


def _read_classes(survey: Survey, folder: Path, split: str) -> None:
    survey.add(_loose_files(folder), split, "")
    classes = _subfolders(folder)
    if not classes and split == "train":
        survey.found.errors.append(
            f"{folder} has no class folders and no label file: put each class's images in a folder named after it, "
            "or list them in a CSV file of path and label"
        )
    for path in classes:
        _read_class(survey, path, split, path.name)


def _read_class(survey: Survey, folder: Path, split: str, name: str) -> None:
    files = list(all_files(str(folder)))
    if survey.add(files, split, class_name(name)):
        return
    suffixes = sorted({suffix_of(file) for file in files} - {""})
    problem = f"the class folder {folder} has no images"
    if suffixes:
        problem += f" in a supported format, only {', '.join(suffixes[:5])} files"
    if split == "train":
        survey.found.errors.append(f"{problem}: add some or remove it")
    else:
        survey.empty_classes.append(problem)


def _are_splits(folders: list[Path]) -> bool:
    """Names alone cannot tell, because "train" may be a class beside "bus" and "car"."""
    named = [folder for folder in folders if split_of(folder.name)]
    others = [folder for folder in folders if folder not in named]
    plain = {split_of(folder.name) for folder in named if is_split_name(folder.name)}
    has_classes = any(_subfolders(folder) for folder in named)
    if len(plain) > 1 and (has_classes or len(others) <= 2 * len(plain)):
        return True
    if not has_classes:  # "seg_train" and "seg_test" alone are splits, and "valid" and "invalid" are classes
        return bool(named) and not others
    if len(others) < len(named) or (plain and len(others) == 1):
        return True
    return _image_count(named) > _image_count(others)


def _holds_only_splits(folder: Path) -> bool:
    inner = _subfolders(folder)
    return bool(inner) and all(is_split_name(path.name) for path in inner) and not _has_loose_images(folder)


def _wrapped(folder: Path) -> Path | None:
    """The one folder that `folder` holds, if that is neither a class nor a split, and only holds more folders."""
    inner = _subfolders(folder)
    if len(inner) != 1 or _has_loose_images(folder) or not _subfolders(inner[0]):
        return None
    if folder.resolve().is_relative_to(inner[0].resolve()):  # a link back up
        return None
    is_split = is_split_name(inner[0].name) and split_of(inner[0].name) != split_of(folder.name)
    is_class = _has_loose_images(inner[0]) and len(_subfolders(inner[0])) < 2
    return None if is_split or is_class else inner[0]


def _subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry.path) for entry in entries_of(str(folder)) if entry.is_dir())


def _loose_files(folder: Path) -> list[str]:
    entries = entries_of(str(folder))
    return [entry.path for entry in entries if entry.is_file() or (entry.is_symlink() and not entry.is_dir())]


def _has_loose_images(folder: Path) -> bool:
    return any(suffix_of(file) and is_image_name(file) for file in _loose_files(folder))


def _image_count(folders: list[Path]) -> int:
    return sum(is_image_name(file) for folder in folders for file in all_files(str(folder)))
