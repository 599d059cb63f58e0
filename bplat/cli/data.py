"""`bplat data`."""

import json
from pathlib import Path
from typing import Annotated, Any

from rich.cells import cell_len, set_cell_size
from typer import Argument, Option

from bplat.cli.options import DATA_HELP, Exclude, Group, Json, LabelColumn, Layout, PathColumn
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
    from bplat.data.reading import Reading
    from bplat.data.sources import open_dataset
    from bplat.data.summary import layout_lines, summarise
    from bplat.data.tables.write import write_table

    if out:
        check_output(out, TABLE, path)
    dataset = inspected(open_dataset(path, Reading(label_column, path_column, exclude, layout, group), quiet=True))
    if out:
        write_table(dataset, out)
        note(f"wrote {out}, with a row for each of the {sum(map(len, dataset.splits.values())):,} readable images")
    summary = summarise(dataset)
    if as_json:
        print(json.dumps(summary))
        return
    warnings = [f"warning: {line}" for line in dataset.warnings]
    for line in [*layout_lines(dataset), "", *_counts(summary), "", f"skipped: {summary['skipped']:,}", *warnings]:
        print(printable(line))


def _counts(summary: dict[str, Any]) -> list[str]:
    """A table of the images by class and split."""
    splits = [split for split, count in summary["splits"].items() if count]
    rows = [(printable(name), [f"{counts[split]:,}" for split in splits]) for name, counts in summary["images"].items()]
    totals = [f"{summary['splits'][split]:,}" for split in splits]
    rows = [("class", splits), *rows, (f"all {len(rows):,}", totals)]
    width = max(cell_len(name) for name, _ in rows)
    return [set_cell_size(name, width) + "".join(f"{cell:>11}" for cell in cells) for name, cells in rows]
