"""Write one small data set in any layout. Each image's pixels say which class and number it has."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.images import encode

CLASSES = ["cat", "dog", "ship"]
NUMBERS = {"train": range(4), "val": range(4, 6), "test": range(6, 7)}
TRAIN, VAL, TEST, ALL = *NUMBERS.values(), range(7)
SPLIT = {"train": 12, "val": 6, "test": 3}


def fields(numbers):
    """Each image's class `c`, class number `k`, number `i`, unique id `n` and split `s`."""
    for i in numbers:
        split = next(name for name, members in NUMBERS.items() if i in members)
        for k, c in enumerate(CLASSES):
            hot = ", ".join(str(int(c == other)) for other in CLASSES)
            yield {"c": c, "k": k, "i": i, "n": 3 * i + k + 100, "s": split, "hot": hot, "is_val": split == "val"}


def picture(row):
    return encode(np.full((2, 2, 3), (row["k"], row["i"], 0), np.uint8))


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def images(pattern, numbers=ALL):
    return lambda: [write(pattern.format(**row), picture(row)) for row in fields(numbers)]


def table(path, header, line, numbers=ALL, footer=""):
    return lambda: write(path, header + "".join(line.format(**row) + "\n" for row in fields(numbers)) + footer)


def shard(path, numbers=ALL, image=picture, **columns):
    def make():
        cells = {"image": image} | (columns or {"label": lambda row: row["c"]})
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({title: list(map(cell, fields(numbers))) for title, cell in cells.items()}), path)

    return make


def each_split(make, *patterns, names=NUMBERS):
    return [
        make(*(pattern.replace("SPLIT", name) for pattern in patterns), numbers)
        for name, numbers in zip(names, NUMBERS.values(), strict=True)
    ]


def build(steps):
    for step in steps:
        step()


FOLDERS, FLAT = images("d/img/{c}/{i}.png"), images("d/img/{n}.png")
LINE = "img/{c}/{i}.png,{c}"
