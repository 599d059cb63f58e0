"""Parquet shards, as Hugging Face image sets have them. A shard holds its images, or names their files."""

import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bplat.data.dataset import DataOptions, Dataset, DataWarning, Sample, Spool
from bplat.data.files import Root
from bplat.data.names import class_name, first_split
from bplat.data.tables.columns import Table, matching_title, titles_label
from bplat.data.tables.paths import Locator
from bplat.data.tables.rows import combined, read_label_file, read_rows
from bplat.errors import BplatError, failing_as, short_list

BATCH_ROWS = 64  # held in memory at once, with their images


def read_parquet(root: Root, shards: list[Path], options: DataOptions, need_train: bool) -> Dataset:
    splits = {shard: first_split([shard.stem, *shard.parent.relative_to(root.path).parts]) for shard in shards}
    training = [shard for shard in shards if splits[shard] in ("train", None)]
    spool = Spool()

    def read(shard: Path) -> Dataset:
        problem = f"{shard} is not a readable Parquet file"
        with failing_as(problem, pa.ArrowException), pq.ParquetFile(shard, pre_buffer=False, buffer_size=2**20) as file:
            return _read_shard(file, shard, root, splits[shard], options, spool)

    parts = [read(shard) for shard in shards if shard not in training]
    if need_train or len(combined(parts).labels()) < 2:
        parts = [*map(read, training), *parts]
    dataset = combined(parts)
    if len({(shard.parent, splits[shard]) for shard in training}) > 1:
        names = short_list([os.path.relpath(shard, root.path) for shard in training])
        dataset.warnings.append(DataWarning("layout", f"these are all read as training images: {names}"))
    return replace(dataset, layout=f"{len(shards)} Parquet file{'s' if len(shards) > 1 else ''}")


def _read_shard(
    file: pq.ParquetFile, shard: Path, root: Root, split: str | None, options: DataOptions, spool: Spool
) -> Dataset:
    schema = file.schema_arrow
    images = [column.name for column in schema if _holds_images(column.type)]
    # Embeddings and the like are too large to read, and hold no path, label or split.
    small = [column.name for column in schema if not pa.types.is_nested(column.type) or titles_label(column.name)]
    columns = file.read(columns=[title for title in small if title not in images]).to_pydict()
    table = Table(shard, columns, list(range(file.metadata.num_rows)))

    title = matching_title(images, options.path_column or "image")
    if not title and not options.path_column and images:
        if len(images) > 1:
            raise BplatError(f"{shard} has images in {short_list(images)}: pass --path-column")
        title = images[0]
    if not title:  # a column of file names, as in metadata.parquet
        return read_label_file(table, root, split, options)

    locator, shard_name = Locator(shard.parent, root, split), os.path.relpath(shard, root.path)
    cells = (cell for batch in file.iter_batches(BATCH_ROWS, columns=[title]) for cell in batch[0].to_pylist())

    def place(number: int, row: Sample) -> Sample:
        cell = next(cells)
        data, path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
        if path and not data:
            return locator.placed(row, path, locator.base_of([path]))
        return replace(row, name=f"{shard_name}#{number}", file=str(shard), packed=spool.add(data or b""))

    return read_rows(table, title, place, split, options, partial(_class_names, schema))


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _class_names(schema: pa.Schema, title: str) -> list[str]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    feature = features.get(title, {})
    if isinstance(feature, list):  # a list of labels in each row
        feature = feature[0]
    return [class_name(name) for name in feature.get("feature", feature).get("names", [])]
