"""From a `--data` value to a data set: the reader that it needs, and then the checks of what that found."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bplat.data.checks.annotations import WRITE_A_TABLE, unused_annotations
from bplat.data.checks.classes import class_warnings
from bplat.data.checks.masks import mask_warnings
from bplat.data.files import Exclusion, Folder, is_image_name, suffix_of
from bplat.data.findings import Entry, Findings, skip_warnings, to_dataset
from bplat.data.groups import assign_groups, groups_if_any
from bplat.data.layouts.folders import class_folders, survey_folders
from bplat.data.layouts.label_files import with_label_files
from bplat.data.layouts.lists import read_list
from bplat.data.reading import Reading
from bplat.data.samples import Dataset, Sample
from bplat.data.tables.text import TABLE_SUFFIXES
from bplat.errors import BplatError
from bplat.progress import warn


def open_dataset(
    source: str | Path, reading: Reading | None = None, *, need_train: bool = True, quiet: bool = False, **flags: Any
) -> Dataset:
    """Read a data set's list of images, and print its warnings. The fields of `reading` may be given as keywords.

    With `need_train` off, a reader may leave out a training split that is costly to open.
    """
    path, reading = Path(source), replace(reading or Reading(), **flags)
    root = _root(path, reading.exclude or [])
    found = _find(path, root, reading, need_train)
    others = [file for file in found.other_files if Path(file) not in found.explained_files]
    doubts = list(unused_annotations(root.path, others, [entry.name for entry in found.entries]))
    doubts += [f"--exclude {shlex.quote(glob)} matches no path within the data set" for glob in root.exclusion.unused]
    if root.exclusion.left_out and not found.entries:
        raise BplatError(f"--exclude leaves no images in {source}")
    if found.errors:
        raise BplatError("; ".join([found.errors[0], *doubts]))
    if found.labels():
        assign_groups(found, reading.group)

    dataset = to_dataset(_download_name(path) or (path.resolve().name if path.is_dir() else path.stem), found)
    if not dataset.splits:
        raise BplatError("; ".join([f"{source} has no labelled images", *skip_warnings(dataset.skipped)[:1], *doubts]))
    doubts += mask_warnings([sample for samples in dataset.splits.values() for sample in samples])
    warnings = [*doubts, *dataset.warnings, *class_warnings(dataset, declared=bool(found.declared_classes))]
    if not quiet:
        for line in warnings:
            warn(line)
    return replace(dataset, warnings=warnings, excluded=len(root.exclusion.left_out))


def unlabelled_samples(source: str | Path, group: str | None = None) -> list[Sample]:
    """Every picture in a folder at any depth, in Parquet files, or in a list. Labels are not needed, and not kept."""
    path = Path(source)
    root = _root(path, [])
    if path.is_dir() and not _shards(root):
        found = Findings(entries=[Entry(str(Path(file).relative_to(path)), file) for file in sorted(root.images())])
    elif path.is_file() and is_image_name(path.name):
        found = Findings(entries=[Entry(path.name, str(path))])
    else:
        found = _find(path, root, Reading(), need_train=True)
    if not found.kept():
        raise BplatError(f"{source} has no images")
    groups = groups_if_any(found, group)
    return [replace(entry, label="", group=name).sample() for entry, name in zip(found.kept(), groups, strict=True)]


def _root(path: Path, exclude: Sequence[str]) -> Folder:
    """The folder from which the paths within a data set start."""
    folder = path if path.is_dir() else path.parent
    return Folder(folder, Exclusion(folder, exclude))


def _find(path: Path, root: Folder, reading: Reading, need_train: bool) -> Findings:
    name = _download_name(path)
    if not name and not path.exists():
        raise BplatError(f"no such file or folder: {path}")
    if reading.layout:
        if not path.is_dir():
            raise BplatError(f"--layout folders needs a folder, and {path} is not one")
        return class_folders(root)
    if name:
        from bplat.data.layouts.cifar import read_cifar  # torchvision is not in the base install

        return read_cifar(name, root.exclusion)
    if shards := _shards(root) if path.is_dir() else [path] if suffix_of(path.name) == ".parquet" else []:
        from bplat.data.layouts.parquet import read_parquet  # nor is pyarrow

        return read_parquet(root, shards, reading, need_train)
    if path.is_dir():
        return with_label_files(survey_folders(root), reading)
    if suffix_of(path.name) in TABLE_SUFFIXES:
        return read_list(path, root, reading)
    raise BplatError(
        f"{path} is not a folder, or a .parquet, .csv, .tsv, .jsonl or .txt file: for another format, {WRITE_A_TABLE}"
    )


def _download_name(path: Path) -> str | None:
    name = str(path).lower().replace("-", "")
    return name if name in ("cifar10", "cifar100") and not path.exists() else None


def _shards(root: Folder) -> list[Path]:
    """Those in the folder and just below it. Where there are none, and no image files either, those at any depth."""
    near = [file for folder in (root, *root.subfolders) for file in folder.loose_files if suffix_of(file) == ".parquet"]
    files = near if near or any(map(suffix_of, root.images())) else root.all_files()
    return sorted(Path(file) for file in files if suffix_of(file) == ".parquet")
