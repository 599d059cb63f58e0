"""`bplat audit`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from bplat.cli.options import DATA_HELP, Device, Exclude, Group, Json, LabelColumn, Layout, PathColumn, Threads
from bplat.progress import note, printable

DEFAULT_PAGE = Path("audit.html")


def audit(
    data: Annotated[str, Option(help=DATA_HELP)],
    model: Annotated[
        Path | None, Option(help="Check the labels with this model's features.", show_default="a pretrained network's")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.html", help="The page to write.", show_default="audit.html, unless --json")
    ] = None,
    as_json: Json = False,
    label_column: LabelColumn = None,
    path_column: PathColumn = None,
    exclude: Exclude = None,
    layout: Layout = None,
    group: Group = None,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Find probably wrong labels and near-duplicates, on a page that writes a corrected table. No data is changed."""
    from bplat.audit.page import page
    from bplat.audit.run import audit_dataset
    from bplat.data.options import DataOptions
    from bplat.data.sources import open_dataset
    from bplat.files import AUDIT, check_output, write_atomically

    if out := out or (None if as_json else DEFAULT_PAGE):
        check_output(out, AUDIT)
    options = DataOptions(label_column, path_column, exclude, layout, group)
    result = audit_dataset(open_dataset(data, options), model, device=device, threads=threads)
    if as_json:
        print(json.dumps(result.as_dict()))
    if out:
        replaced = out.read_text("utf-8", "replace") if out.is_file() else ""
        write_atomically(out, page(result, shlex.join([data, *options.flags()]), replaced))
        say = note if as_json else print
        say(printable(f"{result.verdict()} See {out}"))
