"""Which reader a `--data` value needs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from bplat.data.columns import Chosen
from bplat.data.files import image_files, is_image_name, suffix_of
from bplat.data.findings import Findings, skip_warnings, to_dataset
from bplat.data.folders import survey_folders
from bplat.data.label_files import with_label_files
from bplat.data.lists import read_list
from bplat.data.reading import Reading
from bplat.data.samples import Dataset, Sample
from bplat.data.tables import TABLE_SUFFIXES
from bplat.errors import BplatError
from bplat.progress import warn


def open_dataset(
    source: str | Path, reading: Reading | None = None, *, need_train: bool = True, **flags: Any
) -> Dataset:
    """Read a data set's list of images, and print its warnings. The fields of `reading` may be given as keywords.

    With `need_train` off, a reader may leave out a training split that is costly to open.
    """
    reading = replace(reading or Reading(), **flags)
    dataset = read_dataset(source, Chosen(reading.label_column, reading.path_column), need_train=need_train)
    for line in dataset.warnings:
        warn(line)
    return dataset


def read_dataset(source: str | Path, chosen: Chosen, *, need_train: bool = True) -> Dataset:
    """As `open_dataset`, but silent."""
    path = Path(source)
    known_name = str(path).lower().replace("-", "")
    if known_name in ("cifar10", "cifar100") and not path.exists():
        from bplat.data.cifar import read_cifar

        return read_cifar(known_name)

    name = path.resolve().name if path.is_dir() else path.stem
    dataset = to_dataset(name, _find(path, chosen, need_train))
    if not dataset.splits:
        raise BplatError("; ".join([f"{source} has no labelled images", *skip_warnings(dataset.skipped)[:1]]))
    return dataset


def unlabelled_samples(source: str | Path) -> list[Sample]:
    """Every picture in a folder at any depth, in Parquet files, or in a list. Labels are not needed, and not kept."""
    path = Path(source)
    if path.is_dir() and not _shards(path):
        samples = [Sample(str(Path(file).relative_to(path)), "", file) for file in sorted(image_files(str(path)))]
    elif path.is_file() and is_image_name(path.name):
        samples = [Sample(path.name, "", str(path))]
    else:
        samples = [replace(sample, label="") for sample in _find(path, Chosen(), need_train=True).samples()]
    if not samples:
        raise BplatError(f"{source} has no images")
    return samples


def _find(path: Path, chosen: Chosen, need_train: bool) -> Findings:
    if not path.exists():
        raise BplatError(f"no such file or folder: {path}")
    if shards := _shards(path):
        return _read_parquet(path, shards, chosen, need_train)
    if path.is_dir():
        survey = survey_folders(path)
        deep_shards = [Path(file) for file in survey.other_files if suffix_of(file) == ".parquet"]
        if deep_shards and not survey.found.samples():
            return _read_parquet(path, sorted(deep_shards), chosen, need_train)
        return with_label_files(survey, chosen)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return read_list(path, chosen)
    raise BplatError(f"{path} is not a folder, or a .parquet, .csv, .tsv, .jsonl or .txt file")


def _shards(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".parquet" else []
    found = [*path.glob("*.parquet"), *path.glob("*/*.parquet")]
    return sorted(shard for shard in found if not any(part.startswith(".") for part in shard.relative_to(path).parts))


def _read_parquet(path: Path, shards: list[Path], chosen: Chosen, need_train: bool) -> Findings:
    from bplat.data.parquet import read_parquet  # pyarrow is not in the base install

    return read_parquet(path, shards, chosen, need_train)
