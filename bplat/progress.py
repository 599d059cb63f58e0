"""Text for a terminal. Progress and notes go to standard error, so that results can be piped."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

T = TypeVar("T")

LOG_SECONDS = 15
# Not printable to Python, but ordinary in names: wide and no-break spaces, and the joiners of Persian and of emoji.
HARMLESS = "\u00a0\u202f\u3000\u200c\u200d"

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_receiver: Callable[[str, int], None] | None = None


def printable(text: str) -> str:
    """Text with control characters escaped, so that a file name or label cannot drive the terminal."""
    return "".join(char if char.isprintable() or char in HARMLESS else ascii(char)[1:-1] for char in text)


def send_notes_to(receiver: Callable[[str, int], None]) -> None:
    """For a process with a log of its own: from now on `receiver` gets each note and its logging level."""
    global _receiver
    _receiver = receiver


def note(text: str) -> None:
    if _receiver:
        _receiver(text, logging.INFO)
    else:
        console.print(printable(text))


def warn(text: str) -> None:
    if _receiver:
        _receiver(text, logging.WARNING)
    else:
        console.print(printable(f"warning: {text}"), style="bold yellow")


def progress_bar(*, hidden: bool = False) -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=hidden or _receiver is not None or not console.is_terminal,
    )


def track(
    items: Iterable[T], description: str, total: int | None, *, hidden: bool = False, log: bool = False
) -> Iterator[T]:
    """With `log`, where there is no terminal to draw the bar on, a line now and then gives the time left."""
    with progress_bar(hidden=hidden) as bar:
        start = last_line = time.monotonic()
        for done, item in enumerate(bar.track(items, total=total, description=description)):
            if log and total and not console.is_terminal and (now := time.monotonic()) - last_line > LOG_SECONDS:
                left = (now - start) / max(done, 1) * (total - done)
                note(f"{description}: {done / total:.0%} done, about {left:.0f} s left")
                last_line = now
            yield item


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column is set to the left. On a terminal, a Japanese character is two cells wide."""
    rows = [[printable(cell) for cell in row] for row in rows]
    first_width, *widths = (max(map(cell_len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([first + " " * (first_width - cell_len(first)), *map(str.rjust, others, widths)])
        for first, *others in rows
    ]
