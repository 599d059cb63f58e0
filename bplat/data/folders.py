"""Class folders, with or without train, val and test above them."""

import mimetypes
import os
from collections.abc import Iterator
from pathlib import Path

from bplat.data.samples import SPLIT_NAMES, Dataset, Sample, class_name, ordered
from bplat.errors import BplatError
from bplat.progress import warn

SUFFIXES = {"", ".apng", ".avif", ".heic", ".heif", ".hif", ".jfif", ".mpo", ".webp"}  # beyond what mimetypes knows
CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__", "Icon\r", "LICENSE", "README"}
SORTED_UP_TO = 10_000  # entries of one folder; a larger one is streamed in the file system's order


def read_folders(root: Path) -> Dataset:
    folders = _subfolders(root)
    names = [SPLIT_NAMES.get(folder.name.lower()) for folder in folders]
    # "train" may also be a class, beside "bus" and "car": a split has class folders inside it.
    if any(name and _subfolders(folder) for name, folder in zip(names, folders, strict=True)):
        splits: dict[str, list[Sample]] = {}
        for name, folder in zip(names, folders, strict=True):
            if name and (_subfolders(folder) or name == "train"):
                splits.setdefault(name, []).extend(_read_classes(folder, root))
            else:
                warn(f"ignoring {folder}: {'it has no class folders' if name else 'it is not train, val or test'}")
    else:
        splits = {"train": _read_classes(root, root)}
    first = splits.get("train") or [sample for samples in splits.values() for sample in samples]
    return Dataset(root.resolve().name, ordered(sample.label for sample in first), splits)


def image_files(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every file under `folder` that is named like an image. Links are followed, but not in circles."""
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in _entries(folder):
        if entry.name.startswith(".") or entry.name in CLUTTER:
            continue
        if entry.is_dir():
            yield from image_files(entry.path, above | {real})
        elif _named_like_an_image(entry.name) and (entry.is_file() or entry.is_symlink()):
            yield entry.path


def _named_like_an_image(name: str) -> bool:
    suffix = os.path.splitext(name)[1].lower()  # noqa: PTH122
    return suffix in SUFFIXES or mimetypes.types_map.get(suffix, "").startswith("image/")


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        first = [entry for _, entry in zip(range(SORTED_UP_TO), entries, strict=False)]
        yield from sorted(first, key=lambda entry: entry.name)
        yield from entries


def _subfolders(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if path.is_dir() and not path.name.startswith(".") and path.name not in CLUTTER
    )


def _read_classes(folder: Path, root: Path) -> list[Sample]:
    classes = _subfolders(folder)
    if not classes:
        raise BplatError(f"{folder} has no class folders: put each class's images in a folder named after it")
    samples = []
    for path in classes:
        files, label = sorted(image_files(str(path))), class_name(path.name)
        if not files:
            raise BplatError(f"the class folder {path} has no images: add some or remove it")
        samples += [Sample(os.path.relpath(file, root), label, file) for file in files]
    return samples
