"""Options that several commands share."""

from collections.abc import Callable
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from typer import Option

F = TypeVar("F", bound=Callable[..., None])
Variant = Literal["n", "t", "s", "b"]
BackendName = Literal["auto", "onnxruntime", "tensorrt", "torch", "openvino"]

DATA_HELP = "Class folders, Parquet shards, a CSV of path and label, a DomainNet list, cifar10 or cifar100."
EXCLUDE_HELP = "Leave out files whose path in the data set matches. * crosses folders. Repeatable."
LAYOUT_HELP = "folders: each subfolder is a class, and no split or table is looked for."
GROUP_HELP = "What images of one part, patient or video share: a column, or a pattern's first capture in the path."

Model = Annotated[
    Path | None, Option(help="A checkpoint, an ONNX file or an engine.", show_default="the bundled model")
]
Backend = Annotated[BackendName, Option(help="What runs the model.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Threads = Annotated[int | None, Option(min=1, help="CPU threads.", show_default="the usable cores")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _data_flags(
    label_column: Annotated[str | None, Option(metavar="NAME", help="A table's column of labels.")] = None,
    path_column: Annotated[str | None, Option(metavar="NAME", help="A table's column of images.")] = None,
    exclude: Annotated[list[str] | None, Option(metavar="GLOB", help=EXCLUDE_HELP)] = None,
    layout: Annotated[Literal["folders"] | None, Option(help=LAYOUT_HELP)] = None,
    group: Annotated[str | None, Option(metavar="COLUMN|PATTERN", help=GROUP_HELP)] = None,
) -> None:
    """The fields of `DataOptions`."""


def reads_data(command: F) -> F:
    """Give a command the flags that say how a data set is read. It takes them as `**data_options`."""
    *own, _ = signature(command).parameters.values()
    command.__signature__ = Signature([*own, *signature(_data_flags).parameters.values()])  # type: ignore[attr-defined]
    return command


def keywords(arguments: dict[str, Any]) -> dict[str, Any]:
    """From a command's `locals()`: each flag but --json is a keyword of the function that does its work."""
    own = {name: value for name, value in arguments.items() if name not in ("as_json", "data_options")}
    return own | arguments["data_options"]
