"""Progress and notes. They go to standard error, so that results can be piped."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

T = TypeVar("T")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Text with control characters escaped, so that a file name or label cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def note(text: str) -> None:
    console.print(printable(text))


def warn(text: str) -> None:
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
        disable=hidden or not console.is_terminal,
    )


def track(items: Iterable[T], description: str, total: int | None, *, hidden: bool = False) -> Iterator[T]:
    with progress_bar(hidden=hidden) as bar:
        yield from bar.track(items, total=total, description=description)
