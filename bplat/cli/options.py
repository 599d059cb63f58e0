"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

Variant = Literal["n", "t", "s", "b"]
BackendName = Literal["auto", "onnxruntime", "tensorrt", "torch", "openvino"]

DATA_HELP = "Class folders, Parquet shards, a CSV of path and label, a DomainNet list, cifar10 or cifar100."

Model = Annotated[
    Path | None, Option(help="A checkpoint, an ONNX file or an engine.", show_default="the bundled model")
]
Backend = Annotated[BackendName, Option(help="What runs the model.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Threads = Annotated[int | None, Option(min=1, help="CPU threads.", show_default="the usable cores")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

# The fields of `DataOptions`, for every command that reads a data set.
LabelColumn = Annotated[
    str | None, Option(metavar="NAME", help="The column of a table that holds the labels.", show_default="recognised")
]
PathColumn = Annotated[
    str | None, Option(metavar="NAME", help="The column of a table that holds the images.", show_default="recognised")
]
Exclude = Annotated[
    list[str] | None,
    Option(metavar="GLOB", help="Leave out files whose path in the data set matches. * crosses folders. Repeatable."),
]
Layout = Annotated[
    Literal["folders"] | None,
    Option(help="folders: each subfolder is a class, and no split or table is looked for.", show_default="recognised"),
]
Group = Annotated[
    str | None,
    Option(
        metavar="COLUMN|PATTERN",
        help="What images of one part, patient or video share: a column, or a regular expression's first capture "
        "in the path.",
        show_default="a table's group column",
    ),
]
