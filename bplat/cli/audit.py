"""`bplat audit`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from bplat.cli.options import DATA_HELP, Device, Json, LabelColumn, PathColumn, Threads
from bplat.errors import BplatError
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
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """List the images whose labels are probably wrong, and the near-duplicates. The data is not changed."""
    from bplat.audit.page import page
    from bplat.audit.run import audit_dataset
    from bplat.data.sources import open_dataset
    from bplat.files import write_atomically

    if out and out.suffix.lower() not in (".html", ".htm"):
        raise BplatError(f"cannot write {out}: the name of the page must end in .html")
    dataset = open_dataset(data, label_column=label_column, path_column=path_column)
    result = audit_dataset(dataset, model, device=device, threads=threads)
    if as_json:
        print(json.dumps(result.as_dict()))
    if out or not as_json:
        write_atomically(out := out or DEFAULT_PAGE, page(result))
        say = note if as_json else print
        say(printable(f"{result.verdict()} See {out}"))
