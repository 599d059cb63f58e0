"""Parquet shards in the layout of Hugging Face image sets."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bplat.data.samples import SPLIT_NAMES, Dataset, Sample, Spool, class_name, ordered
from bplat.errors import BplatError, first_line

LABEL_COLUMNS = ("label", "labels", "fine_label", "class")


def read_parquet(root: Path, shards: list[Path], need_train: bool) -> Dataset:
    by_split: dict[str, list[Path]] = {}
    for shard in shards:
        words = re.findall("[a-z]+", f"{shard.name} {shard.parent.name if shard.parent != root else ''}".lower())
        split = next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), "train")
        by_split.setdefault(split, []).append(shard)

    spool, splits = Spool(), dict[str, list[Sample]]()
    declared: list[str] = []
    for split in ("test", "val", "train"):
        if split == "train" and splits and not need_train:
            break
        for shard in by_split.get(split, []):
            try:
                with pq.ParquetFile(shard, pre_buffer=False, buffer_size=2**20) as file:
                    image, label, names = _columns(shard, file.schema_arrow)
                    declared = names or declared
                    for sample in _rows(shard, file, image, label, names, spool):
                        splits.setdefault(split, []).append(sample)
            except pa.ArrowException as error:
                raise BplatError(f"{shard} is not a readable Parquet file: {first_line(error)}") from error
    found = ordered(sample.label for samples in splits.values() for sample in samples)
    return Dataset(root.resolve().stem, list(dict.fromkeys(declared)) or found, splits)


def _columns(shard: Path, schema: pa.Schema) -> tuple[str, str, list[str]]:
    images = [f.name for f in schema if pa.types.is_struct(f.type) and f.type.get_field_index("bytes") >= 0]
    images += [f.name for f in schema if pa.types.is_binary(f.type) or pa.types.is_large_binary(f.type)]
    labels = [name for name in LABEL_COLUMNS if name in schema.names]
    if not images or not labels:
        raise BplatError(
            f"{shard} needs a column of image bytes and one called {' or '.join(LABEL_COLUMNS)}; "
            f"it has {', '.join(schema.names)}"
        )
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return images[0], labels[0], [class_name(name) for name in features.get(labels[0], {}).get("names", [])]


def _rows(
    shard: Path, file: pq.ParquetFile, image: str, label: str, names: list[str], spool: Spool
) -> Iterator[Sample]:
    rows = (row for batch in file.iter_batches(256, columns=[image, label]) for row in batch.to_pylist())
    for number, row in enumerate(rows):
        value, data = row[label], row[image]
        if value is None or value == -1:  # how unlabelled test sets are published
            continue
        if names and value not in range(len(names)):
            raise BplatError(f"{shard}, row {number}: label {value!r} is not one of its {len(names)} classes")
        data = data["bytes"] if isinstance(data, dict) else data
        yield spool.add(f"{shard.name}#{number}", names[value] if names else class_name(str(value)), data or b"")
