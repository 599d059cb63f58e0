"""`bplat classify`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from bplat.cli.options import Backend, Device, Model, Threads
from bplat.errors import BplatError


def classify(
    paths: Annotated[list[Path], Argument(metavar="IMAGE|FOLDER...", help="Folders are walked to any depth.")],
    model: Model = None,
    top_k: Annotated[int, Option(min=1, help="How many classes to give.")] = 5,
    min_score: Annotated[float, Option(min=0, max=1, help="Leave out classes that score less.")] = 0.0,
    format: Literal["table", "jsonl", "csv"] = "table",
    backend: Backend = "auto",
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Classify images. A bad file gets an error row, the rest go on, and the exit status is then 1."""
    from bplat.cli.rows import classify_files, files_under, writer
    from bplat.progress import console, track
    from bplat.runtime.loaded import load_model

    total = sum(1 for _ in files_under(paths))
    if not total:
        raise BplatError(f"no images under {', '.join(map(str, paths))}")
    loaded, failures = load_model(model, backend, device, threads), 0
    write = writer(format, min(top_k, len(loaded.card.classes)))
    answers = classify_files(
        lambda images: loaded.predictions(loaded.run(images), top_k, min_score), loaded.card, files_under(paths)
    )
    # Rows on the same terminal are their own progress.
    for file, answer in track(answers, "classifying", total, hidden=console.is_terminal and sys.stdout.isatty()):
        write(file, answer)
        failures += isinstance(answer, str)
    if failures:
        raise BplatError(f"{failures} of {total} files could not be read")
