"""`bplat data`."""

import json
from dataclasses import asdict
from typing import Annotated

from rich.cells import cell_len, set_cell_size
from typer import Argument

from bplat.cli.options import DATA_HELP, Json, LabelColumn, PathColumn
from bplat.progress import printable


def data(
    path: Annotated[str, Argument(help=DATA_HELP)],
    as_json: Json = False,
    label_column: LabelColumn = None,
    path_column: PathColumn = None,
) -> None:
    """Say what a data set holds: its layout, classes and splits, what is skipped, and what looks wrong."""
    from bplat.data.summary import layout_lines, summarise

    summary = summarise(path, label_column=label_column, path_column=path_column)
    if as_json:
        print(json.dumps(asdict(summary)))
        return
    for line in layout_lines(summary):
        print(printable(line))

    splits = [split for split, count in summary.splits.items() if count]
    rows = [(printable(name), [f"{counts[split]:,}" for split in splits]) for name, counts in summary.images.items()]
    totals = [f"{summary.splits[split]:,}" for split in splits]
    rows = [("class", splits), *rows, (f"all {len(rows):,}", totals)]
    width = max(cell_len(name) for name, _ in rows)
    print()
    for name, cells in rows:
        print(set_cell_size(name, width) + "".join(f"{cell:>11}" for cell in cells))
    print(f"\nskipped: {summary.skipped:,}")
    for line in summary.warnings:
        print(printable(f"warning: {line}"))
