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
