"""The errors that a user can cause, and help with their wording. Each names the cause and fits on one line."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class BplatError(Exception):
    """A mistake in a command, a file or a setting."""


class ImageError(BplatError):
    """Bytes that cannot be decoded as an image."""


class UnsupportedImageError(ImageError):
    """Bytes in no format that we accept."""


class ImageTooLargeError(ImageError):
    """An image whose header is past a limit."""


class QueryError(BplatError):
    """A class, layer, head or position that the model does not have."""


class LackingError(BplatError):
    """The model has no clusters or no embeddings, or this kind of file does not give them."""


class UnavailableError(BplatError):
    """A backend, device or optional package that does not work on this machine."""


class NoGpuError(UnavailableError):
    """This machine has no NVIDIA GPU at all, which needs no mention unless one was asked for."""


class OutOfMemoryError(UnavailableError):
    """The GPU's memory ran out. Unlike after a device fault, the process can go on."""


class DeviceFaultError(BplatError):
    """The GPU failed during inference. A CUDA context does not recover, so the process must restart."""


def first_line(error: BaseException) -> str:
    """The part of a library's error that can be quoted in a one-line message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def failing_as(problem: str, *caught: type[Exception], kind: type[Exception] = BplatError) -> Iterator[None]:
    """A library's error in the block becomes one of ours: `problem`, and then the library's own first line."""
    try:
        yield
    except caught as error:
        raise kind(f"{problem}: {first_line(error)}") from error


def short_list(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
