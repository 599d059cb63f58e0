"""`bplat data` and `bplat audit`, which look at a data set."""

import json
import shlex
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bplat.cli.options import DATA_HELP, Device, Json, Threads, reads_data
from bplat.data.dataset import DataOptions, Dataset
from bplat.data.files import suffix_of
from bplat.data.names import SPLITS, ordered
from bplat.files import AUDIT, TABLE, check_output, write_atomically
from bplat.progress import aligned, note, printable

DEFAULT_PAGE = Path("audit.html")


@reads_data
def data(
    path: Annotated[str, Argument(help=DATA_HELP)],
    out: Annotated[
        Path | None,
        Option(metavar="LIST.csv", help="Write what was understood as a table, which --data reads back."),
    ] = None,
    as_json: Json = False,
    **data_options: Any,
) -> None:
    """Say what a data set holds: its layout, classes and splits, what is skipped, and what looks wrong."""
    from bplat.data.checks import inspected
    from bplat.data.sources import open_dataset
    from bplat.data.tables.write import write_table

    dataset = open_dataset(path, DataOptions(**data_options), quiet=True)
    if out:
        check_output(out, TABLE, *dataset.tables)
    dataset = inspected(dataset)[0]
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


@reads_data
def audit(
    data: Annotated[str, Option(help=DATA_HELP)],
    model: Annotated[
        Path | None, Option(help="Check the labels with this model's features.", show_default="a pretrained network's")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.html", help="The page to write.", show_default="audit.html, unless --json")
    ] = None,
    as_json: Json = False,
    device: Device = "auto",
    threads: Threads = None,
    **data_options: Any,
) -> None:
    """Find probably wrong labels and near-duplicates, on a page that writes a corrected table. No data is changed."""
    from bplat.audit.page import page
    from bplat.audit.run import audit_dataset
    from bplat.data.sources import open_dataset

    if out := out or (None if as_json else DEFAULT_PAGE):
        check_output(out, AUDIT)
    options = DataOptions(**data_options)
    result = audit_dataset(open_dataset(data, options), model, device=device, threads=threads)
    if as_json:
        print(json.dumps(result.as_dict()))
    if out:
        replaced = out.read_text("utf-8", "replace") if out.is_file() else ""
        write_atomically(out, page(result, shlex.join([data, *options.flags()]), replaced))
        say = note if as_json else print
        say(printable(f"{result.verdict()} See {out}"))
