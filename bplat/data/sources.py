"""From a `--data` value to a data set: the layout's reader, and then the rules that hold for every layout."""

import io
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bplat.data.checks import WRITE_A_TABLE, class_warnings, unused_annotations
from bplat.data.dataset import DataOptions, Dataset, DataWarning, Sample, Spool, count_of, skip_warnings
from bplat.data.files import Root, is_image_name, suffix_of
from bplat.data.layouts.folders import read_folders
from bplat.data.layouts.label_files import read_list, with_label_files
from bplat.data.names import SPLITS, ordered
from bplat.data.tables.columns import matching_title, titles_label
from bplat.data.tables.text import TABLE_SUFFIXES
from bplat.errors import BplatError, failing_as, short_list
from bplat.files import cache_folder
from bplat.progress import warn

FEWEST_GROUPS = 5  # to hold out a fifth of them
CHANCE = 0.05  # a column is offered if its repeats are less likely than this to stay within classes by accident


def open_dataset(
    data: str | Path, options: DataOptions | None = None, *, need_train: bool = True, quiet: bool = False, **flags: Any
) -> Dataset:
    """Read a data set's list of images, and print its warnings. The fields of `options` may be given as keywords.

    With `need_train` off, a reader may leave out a training split that is costly to open.
    """
    path, options = Path(data), replace(options or DataOptions(), **flags)
    root = Root(path if path.is_dir() else path.parent, options.exclude or [])
    dataset = _read(path, root, options, need_train)
    if root.excluded and not dataset.rows:
        raise BplatError(f"--exclude leaves no images in {data}")
    hints = list(unused_annotations(dataset, root.path))
    hints += [DataWarning("layout", f"--exclude {shlex.quote(glob)} matches no path") for glob in root.unused_globs]
    if dataset.label_error:
        raise BplatError("; ".join([dataset.label_error, *hints]))

    unusable, rows = {split: _why_unusable(split, dataset) for split in SPLITS}, []
    for row in dataset.rows:
        reason = row.skipped or unusable[row.split] or ("" if row.label else "they have no label")
        rows.append(replace(row, skipped=reason) if reason else row)
    dataset = replace(dataset, rows=rows, name=dataset.name or (path.resolve().name if path.is_dir() else path.stem))
    if not dataset.samples:
        raise BplatError("; ".join([f"{data} has no labelled images", *skip_warnings(rows)[:1], *hints]))
    dataset = _with_groups(dataset, options.group)

    classes = dataset.classes or ordered(dataset.labels("train") or dataset.labels())
    warnings = [*hints, *dataset.warnings, *skip_warnings(rows), *class_warnings(dataset, classes)]
    for warning in [] if quiet else warnings:
        warn(warning)
    return replace(dataset, classes=classes, warnings=warnings, excluded=len(root.excluded), spare_columns={})


def unlabelled_samples(source: str | Path, group: str | None = None) -> list[Sample]:
    """Every image in a folder at any depth, in Parquet files, or in a list. Labels are not needed, and not kept."""
    path = Path(source)
    root = Root(path if path.is_dir() else path.parent)
    if path.is_dir() and not _shards(root):
        dataset = Dataset([Sample(name, "", str(path / name)) for name in root.names if is_image_name(name)], "")
    elif path.is_file() and is_image_name(path.name):
        dataset = Dataset([Sample(path.name, "", str(path))], "")
    else:
        dataset = _read(path, root, DataOptions(group=group or "group"), need_train=True)
    if not dataset.samples:
        raise BplatError(f"{source} has no images")
    dataset = replace(dataset, rows=[replace(row, label="", split="train") for row in dataset.samples])
    with suppress(BplatError):  # only the labelled images need have the column, or match the pattern
        dataset = _with_groups(dataset, group)
    return dataset.rows


def _read(path: Path, root: Root, options: DataOptions, need_train: bool) -> Dataset:
    download = str(path).lower().replace("-", "")
    if options.layout and path.exists():
        if not path.is_dir():
            raise BplatError(f"--layout folders needs a folder, and {path} is not one")
        return read_folders(root, only_classes=True)
    if not path.exists():
        if download not in ("cifar10", "cifar100"):
            raise BplatError(f"no such file or folder: {path}")
        dataset = _read_cifar(download)
    elif shards := _shards(root) if path.is_dir() else [path] * (suffix_of(path.name) == ".parquet"):
        from bplat.data.layouts.parquet import read_parquet  # pyarrow is not in the base install

        dataset = read_parquet(root, shards, options, need_train)
    elif path.is_dir():
        dataset = with_label_files(read_folders(root), root, options)
    elif suffix_of(path.name) in TABLE_SUFFIXES:
        dataset = read_list(path, root, options)
    else:
        kinds = "a folder, or a .parquet, .csv, .tsv, .jsonl or .txt file"
        raise BplatError(f"{path} is not {kinds}: for another format, {WRITE_A_TABLE}")
    return replace(dataset, rows=[row for row in dataset.rows if not root.excludes(row.name)])


def _shards(root: Root) -> list[Path]:
    """Those in the folder and just below it. Where there are none, and no image files either, those at any depth."""
    shards = [name for name in root.names if suffix_of(name) == ".parquet"]
    near = [name for name in shards if name.count("/") < 2]
    has_images = any(suffix_of(name) and is_image_name(name) for name in root.names)
    return sorted(root.path / name for name in (near if near or has_images else shards))


def _why_unusable(split: str, dataset: Dataset) -> str:
    labels, train_labels = dataset.labels(split), dataset.labels("train")
    if labels <= {"-1"}:  # how unlabelled splits are published
        return f"the {split} split has no labels"
    # Several strange classes in a validation split are more likely a mistake, which training stops for.
    if train_labels and not labels & train_labels and (split == "test" or len(labels) == 1):
        return f"the {split} split has none of the training classes, only {short_list(ordered(labels))}"
    return ""


def _read_cifar(name: str) -> Dataset:
    """CIFAR-10 or CIFAR-100, downloaded and checksummed by torchvision."""
    from torchvision import datasets  # it is not in the base install

    source = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
    spool, rows = Spool(), []
    for split in ("train", "test"):
        with failing_as(f"cannot download {name}", OSError, RuntimeError):
            images = source(cache_folder() / "datasets", train=split == "train", download=True)
        for number, (image, label) in enumerate(images):
            image.save(encoded := io.BytesIO(), "BMP")
            packed = spool.add(encoded.getvalue())
            rows.append(Sample(f"{split}#{number}", images.classes[label], name, packed=packed, split=split))
    return Dataset(rows, "downloaded by torchvision", name, images.classes)


def _with_groups(dataset: Dataset, wanted: str | None) -> Dataset:
    """Which images the user says belong together: those of one part, patient or video.

    `wanted` is `--group`. Without it, a table's `group` column is used, and one that looks like it is offered.
    """
    title = matching_title(dataset.spare_columns, wanted or "group")
    groups = dataset.spare_columns[title] if title else _captures(dataset, wanted) if wanted else {}
    warnings = list(dataset.warnings)
    if not any(groups.values()):
        if wanted:
            problem = "is an empty column" if title else f"matches no path, such as {dataset.rows[0].name}"
            raise BplatError(f"--group {wanted} {problem}")
        return replace(dataset, warnings=[*warnings, *_offers(dataset)])
    if not wanted and _too_few(groups, dataset.samples):
        problem = f"its {len(set(groups.values()) - {''}):,} values are too few; pass --group {title} to insist"
        warnings.append(DataWarning("groups", f"the column {title} does not keep related images together: {problem}"))
        return replace(dataset, warnings=warnings)

    if alone := [row.name for row in dataset.samples if not groups.get(row.name)]:
        warnings.append(DataWarning("groups", f"no group is given for {count_of(alone)}, so each is a group by itself"))
    rows = [replace(row, group=groups.get(row.name, "")) for row in dataset.rows]
    columns = dataset.columns | {"group": title or f"the pattern {wanted}"}
    return replace(dataset, rows=rows, columns=columns, warnings=warnings)


def _captures(dataset: Dataset, wanted: str) -> dict[str, str]:
    titles = list(dataset.spare_columns)
    no_column = f"--group {wanted} is not a spare column" + (f" (there are {short_list(titles)})" if titles else "")
    with failing_as(f"{no_column}, nor a regular expression", re.error):
        pattern = re.compile(wanted)
    if not pattern.groups:
        raise BplatError(f"{no_column}, and a pattern needs brackets round the group, as in '(.+)_'")
    return {row.name: match[1] or "" for row in dataset.rows if (match := pattern.search(row.name))}


def _too_few(groups: dict[str, str], samples: list[Sample]) -> bool:
    """Most classes need a group to train on and another to hold out. An image without a group is one by itself."""
    pairs = {(row.label, groups.get(row.name) or row.name) for row in samples}
    in_class = Counter(label for label, _ in pairs)
    single = sum(count == 1 for count in in_class.values())
    return len({group for _, group in pairs}) < FEWEST_GROUPS or (single > len(in_class) / 2 and "" not in in_class)


def _offers(dataset: Dataset) -> Iterator[DataWarning]:
    """Columns whose values repeat, and never cross classes. A finer kind of label does that too, and is not offered."""
    sizes = Counter(row.label for row in dataset.samples)
    same_class = sum((size / sizes.total()) ** 2 for size in sizes.values())  # the chance, for two images
    for title, cells in dataset.spare_columns.items():
        given = {row.name: (cells[row.name], row.label) for row in dataset.samples if cells.get(row.name)}
        values = {value for value, _ in given.values()}
        stays_in_class = len(set(given.values())) == len(values) and same_class ** (len(given) - len(values)) < CHANCE
        if stays_in_class and not titles_label(title) and not _too_few(cells, dataset.samples):
            yield DataWarning(
                "groups",
                f"the column {title} has {len(values):,} values for {len(given):,} images, and none crosses classes: "
                f"if it marks images of one subject, pass --group {shlex.quote(title)}, or the score will flatter",
            )
