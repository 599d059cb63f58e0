"""Parquet shards, as Hugging Face image sets have them. A shard holds its images, or names their files."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bplat.data.columns import Chosen, Columns, NoLabelsError, Table, choose_columns, titles_label
from bplat.data.findings import Findings
from bplat.data.lists import combined, read_label_table
from bplat.data.locate import Locator
from bplat.data.names import class_name, first_split
from bplat.data.rows import add_row, annotations
from bplat.data.samples import Sample, Spool
from bplat.errors import BplatError, first_line
from bplat.progress import short_list

BATCH_ROWS = 64  # held in memory at once, with their images


def read_parquet(source: Path, shards: list[Path], chosen: Chosen, need_train: bool) -> Findings:
    root = source if source.is_dir() else source.parent
    split_of_shard = {shard: first_split([shard.stem, *shard.parent.relative_to(root).parts]) for shard in shards}
    training = [shard for shard in shards if split_of_shard[shard] in ("train", None)]
    held_apart = [shard for shard in shards if shard not in training]

    first = (training or shards)[0]
    with _opened(first) as file:
        image = _image_column(first, file.schema_arrow, chosen)
        table = _table(first, file)
        rivals = [title for title in _image_columns(file.schema_arrow) if title != image]
    if image is None:
        return _read_lists(root, split_of_shard, chosen)

    reader = _ShardReader(root, table, image, chosen)
    for shard in held_apart:
        reader.read(shard, split_of_shard[shard])
    if need_train or len(reader.found.labels()) < 2:
        for shard in training:
            reader.read(shard, split_of_shard[shard])
    reader.found.layout = f"{len(shards)} Parquet file{'s' if len(shards) > 1 else ''}"
    reader.found.warnings += _shard_warnings(split_of_shard)
    if rivals and not chosen.path:
        advice = f"pass --path-column to use {' or '.join(rivals)}"
        reader.found.warnings.append(f"the images are read from column {image}; {advice}")
    return reader.found


class _ShardReader:
    """Reads every shard by the columns of the first."""

    def __init__(self, root: Path, first: Table, image: str, chosen: Chosen) -> None:
        self._root, self._image, self._spool = root, image, Spool()
        self.found = Findings()
        try:
            self._columns = choose_columns(first, image, chosen)
        except NoLabelsError as error:
            self._columns = Columns([])
            self.found.errors.append(str(error))
        self.found.columns = self._columns.described(image)
        self.found.warnings += self._columns.warnings

    def read(self, shard: Path, split: str | None) -> None:
        with _opened(shard) as file:
            table = _table(shard, file)
            if self._image not in file.schema_arrow.names:
                raise BplatError(f"{shard} has no column {self._image}, which the other files have")
            labels = [title for title in self._columns.labels if title in table.columns]
            split_column = self._columns.split if self._columns.split in table.columns else None
            names = _class_names(file.schema_arrow, labels[0]) if len(labels) == 1 else []
            self.found.declared_classes = list(dict.fromkeys(names)) or self.found.declared_classes
            rows = annotations(table, Columns(labels, split_column), names)
            for sample, row in zip(self._samples(shard, file, split), rows, strict=True):
                add_row(self.found, sample, row, split or "train")

    def _samples(self, shard: Path, file: pq.ParquetFile, split: str | None) -> Iterator[Sample]:
        locator, shard_name = Locator(shard.parent, self._root, split), os.path.relpath(shard, self._root)
        batches = file.iter_batches(BATCH_ROWS, columns=[self._image])
        for number, cell in enumerate(cell for batch in batches for cell in batch.column(0).to_pylist()):
            data, path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
            if data or not path:
                yield self._spool.add(f"{shard_name}#{number}", "", data or b"")
            else:
                files = locator.find(path, locator.base_of([path]), split, "")
                yield Sample(path, "", files[0] if len(files) == 1 else str(shard.parent / path))


def _read_lists(root: Path, split_of_shard: dict[Path, str | None], chosen: Chosen) -> Findings:
    """Shards that have a column of file names, such as `metadata.parquet`."""
    files = []
    for shard, split in split_of_shard.items():
        with _opened(shard) as file:
            files.append(read_label_table(_table(shard, file), root, split, chosen, must_exist=False))
    return combined(files, root)


@contextmanager
def _opened(shard: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(shard, pre_buffer=False, buffer_size=2**20) as file:
            yield file
    except pa.ArrowException as error:
        raise BplatError(f"{shard} is not a readable Parquet file: {first_line(error)}") from error


def _image_columns(schema: pa.Schema) -> list[str]:
    structs = [f.name for f in schema if pa.types.is_struct(f.type) and f.type.get_field_index("bytes") >= 0]
    return structs + [f.name for f in schema if pa.types.is_binary(f.type) or pa.types.is_large_binary(f.type)]


def _image_column(shard: Path, schema: pa.Schema, chosen: Chosen) -> str | None:
    """The column of image bytes to use, or None if the files are named instead."""
    titles = _image_columns(schema)
    if chosen.path:
        wanted = Table(shard, {name: [] for name in schema.names}, []).title_like(chosen.path, "--path-column")
        return wanted if wanted in titles else None
    return next(iter(titles), None)


def _table(shard: Path, file: pq.ParquetFile) -> Table:
    """The columns that could hold a path, a label or a split. Embeddings and the like are too large to read."""
    schema, titles = file.schema_arrow, []
    for column in schema:
        is_vector = pa.types.is_nested(column.type) and not titles_label(column.name)
        if column.name not in _image_columns(schema) and not is_vector:
            titles.append(column.name)
    return Table(shard, file.read(columns=titles).to_pydict(), list(range(file.metadata.num_rows)))


def _class_names(schema: pa.Schema, title: str) -> list[str]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    feature = features.get(title, {})
    if isinstance(feature, list):  # a list of labels in each row
        feature = feature[0]
    return [class_name(name) for name in feature.get("feature", feature).get("names", [])]


def _shard_warnings(split_of_shard: dict[Path, str | None]) -> Iterator[str]:
    unnamed = [shard.name for shard, split in split_of_shard.items() if not split]
    if unnamed and len(unnamed) < len(split_of_shard):
        yield f"read as training images, since their names give no split: {short_list(unnamed)}"
    folders = sorted({shard.parent.name for shard, split in split_of_shard.items() if split == "train"})
    if len(folders) > 1:
        yield f"the training files of several folders are read together: {short_list(folders)}"
