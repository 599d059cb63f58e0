"""`bplat data`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bplat.cli.options import DATA_HELP, Exclude, Group, Json, LabelColumn, Layout, PathColumn
from bplat.data.files import suffix_of
from bplat.data.names import SPLITS, ordered
from bplat.data.options import DataOptions
from bplat.data.samples import Dataset
from bplat.files import TABLE, check_output
from bplat.progress import note, printable


def data(
    path: Annotated[str, Argument(help=DATA_HELP)],
    out: Annotated[
        Path | None,
        Option(metavar="LIST.csv", help="Write what was understood as a table, which --data reads back."),
    ] = None,
    as_json: Json = False,
    label_column: LabelColumn = None,
    path_column: PathColumn = None,
    exclude: Exclude = None,
    layout: Layout = None,
    group: Group = None,
) -> None:
    """Say what a data set holds: its layout, classes and splits, what is skipped, and what looks wrong."""
    from bplat.data.inspection import inspected
    from bplat.data.sources import open_dataset
    from bplat.data.tables.write import write_table
    from bplat.evaluation.text import aligned

    dataset = open_dataset(path, DataOptions(label_column, path_column, exclude, layout, group), quiet=True)
    if out:
        check_output(out, TABLE, *dataset.tables)
    dataset = inspected(dataset)
    if out:
        write_table(dataset, out)
        note(f"wrote {out}, with a row for each of the {len(dataset.samples):,} readable images")
    summary = _summary(dataset)
    if as_json:
        print(json.dumps(summary))
        return
    rows = [[name, *(f"{count:,}" for count in counts.values())] for name, counts in summary["images"].items()]
    totals = [f"all {len(rows):,}", *(f"{len(samples):,}" for samples in dataset.splits.values())]
    table = aligned([["class", *dataset.splits], *rows, totals])
    warnings = [f"warning: {line}" for line in dataset.warnings]
    for line in [*dataset.describe(), "", *table, "", f"skipped: {summary['skipped']:,}", *warnings]:
        print(printable(line))


def _summary(dataset: Dataset) -> dict[str, Any]:
    counts = Counter((sample.label, sample.split) for sample in dataset.samples)
    names = dataset.classes + ordered(dataset.labels() - set(dataset.classes))
    return {
        "classes": dataset.classes,
        "splits": {split: len(dataset.splits.get(split, [])) for split in SPLITS},
        "skipped": len(dataset.rows) - len(dataset.samples),
        "warnings": dataset.warnings,
        "layout": dataset.layout,
        "columns": dataset.columns,
        "images": {name: {split: counts[name, split] for split in dataset.splits} for name in names},
        "skipped_files": dataset.skipped,
        "other_files": Counter(map(suffix_of, dataset.other_files)),
        "excluded": dataset.excluded,
        "groups": dataset.group_count,
    }
