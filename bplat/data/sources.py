"""Which reader a `--data` value needs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from bplat.data.files import Folder, is_image_name, suffix_of
from bplat.data.findings import Findings, skip_warnings, to_dataset
from bplat.data.layouts.folders import survey_folders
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
    path = Path(source)
    name = _download_name(path) or (path.resolve().name if path.is_dir() else path.stem)
    dataset = to_dataset(name, _find(path, replace(reading or Reading(), **flags), need_train))
    if not dataset.splits:
        raise BplatError("; ".join([f"{source} has no labelled images", *skip_warnings(dataset.skipped)[:1]]))
    if not quiet:
        for line in dataset.warnings:
            warn(line)
    return dataset


def unlabelled_samples(source: str | Path) -> list[Sample]:
    """Every picture in a folder at any depth, in Parquet files, or in a list. Labels are not needed, and not kept."""
    path = Path(source)
    if path.is_dir() and not _shards(Folder(path)):
        samples = [Sample(str(Path(file).relative_to(path)), "", file) for file in sorted(Folder(path).images())]
    elif path.is_file() and is_image_name(path.name):
        samples = [Sample(path.name, "", str(path))]
    else:
        samples = [Sample(entry.name, "", entry.file, packed=entry.packed) for entry in _find(path, Reading()).kept()]
    if not samples:
        raise BplatError(f"{source} has no images")
    return samples


def _find(path: Path, reading: Reading, need_train: bool = True) -> Findings:
    if name := _download_name(path):
        from bplat.data.layouts.cifar import read_cifar  # torchvision is not in the base install

        return read_cifar(name)
    if not path.exists():
        raise BplatError(f"no such file or folder: {path}")
    root = Folder(path if path.is_dir() else path.parent)
    if shards := _shards(root) if path.is_dir() else [path] if suffix_of(path.name) == ".parquet" else []:
        from bplat.data.layouts.parquet import read_parquet  # nor is pyarrow

        return read_parquet(root, shards, reading, need_train)
    if path.is_dir():
        return with_label_files(survey_folders(root), reading)
    if suffix_of(path.name) in TABLE_SUFFIXES:
        return read_list(path, root, reading)
    raise BplatError(f"{path} is not a folder, or a .parquet, .csv, .tsv, .jsonl or .txt file")


def _download_name(path: Path) -> str | None:
    name = str(path).lower().replace("-", "")
    return name if name in ("cifar10", "cifar100") and not path.exists() else None


def _shards(root: Folder) -> list[Path]:
    """Those in the folder and just below it. Where there are none, and no image files either, those at any depth."""
    near = [file for folder in (root, *root.subfolders) for file in folder.loose_files if suffix_of(file) == ".parquet"]
    files = near if near or any(map(suffix_of, root.images())) else root.all_files()
    return sorted(Path(file) for file in files if suffix_of(file) == ".parquet")
