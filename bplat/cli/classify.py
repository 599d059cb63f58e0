"""`bplat classify`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from bplat.cli.options import Backend, Device, Model, Threads
from bplat.errors import BplatError

PATHS_HELP = "Folders are walked to any depth. - reads paths from standard input, one a line."


def classify(
    paths: Annotated[list[Path], Argument(metavar="IMAGE|FOLDER...", help=PATHS_HELP)],
    model: Model = None,
    top_k: Annotated[int, Option(min=1, help="How many classes to give.")] = 5,
    min_score: Annotated[float, Option(min=0, max=1, help="Leave out classes that score less.")] = 0.0,
    format: Literal["table", "jsonl", "csv"] = "table",
    backend: Backend = "auto",
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Classify images. A bad file gets an error row, the rest go on, and the exit status is then 1."""
    from bplat.cli.rows import STANDARD_INPUT, classify_files, files_under, writer
    from bplat.progress import console, track
    from bplat.runtime.loaded import LoadedModel

    # Standard input can be read only once, and may never end, so its files are not counted first.
    total = None if STANDARD_INPUT in paths else sum(1 for _ in files_under(paths))
    if total == 0:
        raise BplatError(f"no images under {', '.join(map(str, paths))}")
    loaded, done, failures = LoadedModel.for_command(model, backend, device=device, threads=threads), 0, 0
    write = writer(format, min(top_k, len(loaded.card.classes)))
    answers = classify_files(loaded, files_under(paths), top_k, min_score)
    # Rows on the same terminal are their own progress.
    for file, answer in track(answers, "classifying", total, hidden=console.is_terminal and sys.stdout.isatty()):
        write(file, answer)
        done += 1
        failures += isinstance(answer, str)
    if failures:
        raise BplatError(f"{failures} of {done} files could not be read")
