"""Parquet shards, as Hugging Face image sets have them. A shard holds its images, or names their files."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bplat.data.files import Folder
from bplat.data.findings import Findings
from bplat.data.layouts.lists import combined, read_label_file
from bplat.data.names import class_name, first_split
from bplat.data.reading import Reading
from bplat.data.samples import Spool
from bplat.data.tables.columns import Columns, NoLabelsError, Table, choose_columns, titles_label
from bplat.data.tables.locate import Locator
from bplat.data.tables.rows import read_rows
from bplat.errors import BplatError, first_line
from bplat.progress import short_list

BATCH_ROWS = 64  # held in memory at once, with their images


def read_parquet(root: Folder, shards: list[Path], reading: Reading, need_train: bool) -> Findings:
    """Every shard is read by the columns of the first training shard."""
    splits = {shard: first_split([shard.stem, *shard.parent.relative_to(root.path).parts]) for shard in shards}
    training = [shard for shard in shards if splits[shard] in ("train", None)]
    first, schema = _table((training or shards)[0])
    images = _image_columns(schema)
    if reading.path_column:
        wanted = Table(first.file, {name: [] for name in schema.names}, []).title_like(
            reading.path_column, "--path-column"
        )
        images = [wanted] if wanted in images else []
    if not images:  # a column of file names, as in metadata.parquet
        return combined([read_label_file(_table(shard)[0], root, splits[shard], reading) for shard in shards])

    image, *rivals = images
    found, spool = Findings(f"{len(shards)} Parquet file{'s' if len(shards) > 1 else ''}"), Spool()
    try:
        columns = choose_columns(first, image, reading)
    except NoLabelsError as error:
        columns = Columns([])
        found.errors.append(str(error))
    found.columns, found.warnings = columns.described(image), [*columns.warnings, *_shard_warnings(splits)]
    if rivals:
        found.warnings.append(
            f"the images are read from column {image}; pass --path-column to use {' or '.join(rivals)}"
        )

    for shard in shards:
        if shard not in training:
            _add_shard(found, shard, splits[shard], columns, root, spool)
    if need_train or len(found.labels()) < 2:
        for shard in training:
            _add_shard(found, shard, splits[shard], columns, root, spool)
    return found


def _add_shard(found: Findings, shard: Path, split: str | None, columns: Columns, root: Folder, spool: Spool) -> None:
    table, schema = _table(shard)
    image = found.columns["path"]
    if image not in schema.names:
        raise BplatError(f"{shard} has no column {image}, which the other files have")
    labels = [title for title in columns.labels if title in table.columns]
    names = _class_names(schema, labels[0]) if len(labels) == 1 else []
    found.declared_classes = list(dict.fromkeys(names)) or found.declared_classes
    entries = read_rows(table, Columns(labels, columns.split if columns.split in table.columns else None), split, names)
    found.tables.append((table, entries))

    locator, shard_name = Locator(shard.parent, root, split), os.path.relpath(shard, root.path)
    with _opened(shard) as file:
        cells = (cell for batch in file.iter_batches(BATCH_ROWS, columns=[image]) for cell in batch[0].to_pylist())
        for row, (cell, entry) in enumerate(zip(cells, entries, strict=True)):
            data, path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
            if path and not data:
                locator.place(entry, path, locator.base_of([path]), by_split=bool(split))
            else:
                entry.name, entry.file, entry.packed = f"{shard_name}#{row}", str(shard), spool.add(data or b"")
    found.entries += [entry for entry in entries if not root.exclusion.takes(entry.name)]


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


def _table(shard: Path) -> tuple[Table, pa.Schema]:
    """The columns that could hold a path, a label or a split. Embeddings and the like are too large to read."""
    with _opened(shard) as file:
        schema = file.schema_arrow
        small = [column.name for column in schema if not pa.types.is_nested(column.type) or titles_label(column.name)]
        columns = file.read(columns=[title for title in small if title not in _image_columns(schema)]).to_pydict()
        return Table(shard, columns, list(range(file.metadata.num_rows))), schema


def _class_names(schema: pa.Schema, title: str) -> list[str]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    feature = features.get(title, {})
    if isinstance(feature, list):  # a list of labels in each row
        feature = feature[0]
    return [class_name(name) for name in feature.get("feature", feature).get("names", [])]


def _shard_warnings(splits: dict[Path, str | None]) -> Iterator[str]:
    unnamed = [shard.name for shard, split in splits.items() if not split]
    if unnamed and len(unnamed) < len(splits):
        yield f"read as training images, since their names give no split: {short_list(unnamed)}"
    folders = sorted({shard.parent.name for shard, split in splits.items() if split == "train"})
    if len(folders) > 1:
        yield f"the training files of several folders are read together: {short_list(folders)}"
