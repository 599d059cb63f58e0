"""`bplat serve`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Context, Option

from bplat.cli.options import Backend, Device
from bplat.errors import BplatError
from bplat.serve.platforms import choose_ports, platform_model
from bplat.serve.settings import Settings, check_folder, parse_models, parse_workers, split_models


def _limit(meaning: str) -> Any:
    return Option(help=meaning, rich_help_panel="Limits")


def _unsure(meaning: str, metavar: str | None = None) -> Any:
    return Option(help=meaning, metavar=metavar, rich_help_panel="Unsure images")


def serve(
    context: Context,
    model: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]PATH",
            help="A checkpoint, ONNX file or engine, or its folder. May be repeated; the first is the default.",
            show_default="the bundled model",
        ),
    ] = None,
    name: Annotated[
        str | None, Option(help="The first model's name in replies and URLs.", show_default="the card's")
    ] = None,
    backend: Backend = "auto",
    device: Device = "auto",
    precision: Annotated[
        Literal["auto", "fp32", "fp16"], Option(help="Of a checkpoint on CUDA: auto is compiled fp16, fp32 is eager.")
    ] = "auto",
    workers: Annotated[
        str, Option(metavar="N|auto", help="Processes. auto follows the CPU quota and the memory; on a GPU, 4 at most.")
    ] = str(Settings.workers),
    threads: Annotated[
        int | None, Option(min=1, help="CPU threads, split between the workers.", show_default="the usable cores")
    ] = None,
    host: Annotated[str, Option(help="The address to listen on; :: is every one.")] = Settings.host,
    port: Annotated[
        str | None, Option(metavar="INTEGER", help="0 takes any free port.", show_default="8000, or the platform's")
    ] = None,
    grpc_port: Annotated[
        str | None, Option(metavar="INTEGER", help="Serve the Open Inference Protocol over gRPC too.")
    ] = None,
    root_path: Annotated[str, Option(metavar="PREFIX", help="The path under which a proxy shows the service.")] = "",
    keep_alive_seconds: Annotated[float, _limit("How long a connection may be idle.")] = Settings.keep_alive_seconds,
    max_batch: Annotated[int, _limit("Images in one batch.")] = Settings.max_batch,
    max_pending_images: Annotated[int, _limit("Images not yet answered; past it, 429.")] = Settings.max_pending_images,
    max_pending_mib: Annotated[int, _limit("Bodies not yet answered; past it, 429.")] = Settings.max_pending_mib,
    max_body_mib: Annotated[int, _limit("One body.")] = Settings.max_body_mib,
    max_megapixels: Annotated[float, _limit("One image.")] = Settings.max_megapixels,
    max_files: Annotated[int, _limit("Images in one request.")] = Settings.max_files,
    decode_mib: Annotated[int, _limit("Shared by all decodes.")] = Settings.decode_mib,
    upload_seconds: Annotated[float, _limit("Past it, 408.")] = Settings.upload_seconds,
    deadline_seconds: Annotated[float, _limit("From the end of the upload; past it, 504.")] = Settings.deadline_seconds,
    drain_seconds: Annotated[float, _limit("Go on serving this long after SIGTERM.")] = Settings.drain_seconds,
    api_key: Annotated[list[str] | None, Option(help="Require this key. May be repeated.")] = None,
    public_metrics: Annotated[bool, Option("--public-metrics", help="Serve /metrics without a key.")] = False,
    cors_origin: Annotated[list[str] | None, Option(help="Allow pages from this origin. May be repeated.")] = None,
    access_log: Annotated[bool, Option(help="Log each request.")] = True,
    keep_unsure: Annotated[
        str | None, _unsure("Store low-scoring or unfamiliar images, without metadata, by their guess.", "FOLDER")
    ] = None,
    unsure_below: Annotated[float, _unsure("The score under which an image is kept.")] = Settings.unsure_below,
    keep_unsure_mib: Annotated[float, _unsure("The most that the folder may hold.")] = Settings.keep_unsure_mib,
) -> None:
    """Serve POST /classify. Each flag is also an environment variable, BPLAT_<FLAG>."""
    from bplat.serve.launch import serve as run
    from bplat.serve.monitoring.logs import flush_log

    if not api_key and "BPLAT_API_KEY" in os.environ:  # most likely a secret that failed to arrive
        raise BplatError("BPLAT_API_KEY is set but empty: give it a key, or unset it to serve without one")
    if keep_unsure == "":  # most likely a shell variable that was not set
        raise BplatError("--keep-unsure needs a folder")
    models = list(model or ())
    source = context.get_parameter_source("model")
    if source and source.name == "ENVIRONMENT":  # Typer has split it at every space
        models = split_models(os.environ["BPLAT_MODEL"])
    http_port, chosen_grpc_port = choose_ports(port, grpc_port, model_is_named=bool(models))
    if not models and (folder := platform_model()):
        models = [str(folder)]
    values: dict[str, Any] = context.params | {
        "models": parse_models(models, name),
        "workers": parse_workers(workers),
        "port": http_port,
        "grpc_port": chosen_grpc_port,
        "api_key": tuple(api_key or ()),
        "cors_origin": tuple(cors_origin or ()),
        "keep_unsure": keep_unsure and Path(keep_unsure),
    }
    del values["model"], values["name"]
    settings = Settings(**values)
    check_folder(settings)
    try:
        sys.exit(run(settings))
    finally:
        flush_log()  # before an error's line, which must come last
