"""Where the hosting platforms put a container's model, and on which ports they call it."""

import os
from pathlib import Path

from bplat.errors import BplatError
from bplat.serve.settings import Settings, parse_port

SAGEMAKER, KSERVE, HUGGING_FACE = "opt/ml/model", "mnt/models", "repository"
PLATFORM_PORT, KSERVE_GRPC_PORT = 8080, 8081  # SageMaker and KServe expect these, and set no variable to say so


def platform_model() -> Path | None:
    """The folder with the model that the platform means us to serve. None if there is no sign of one."""
    if os.environ.get("SAGEMAKER_MULTI_MODEL") == "true":
        raise BplatError("SageMaker's multi-model endpoints are not supported: give the endpoint one model")
    folders = list(_mounted().values())
    # KServe downloads what STORAGE_URI names to its folder. Vertex AI leaves that to the container.
    variables = ["AIP_STORAGE_URI", "STORAGE_URI"] if _root() and not folders else ["AIP_STORAGE_URI"]
    for variable in variables:
        if "://" in (storage := os.environ.get(variable, "")):
            advice = "copy the model into the container, and name it in BPLAT_MODEL"
            raise BplatError(f"{variable} is {storage}, and bplat reads no remote storage: {advice}")
        if storage:
            return Path(storage)
    if len(folders) > 1:
        raise BplatError(f"both {folders[0]} and {folders[1]} are mounted: name the model in BPLAT_MODEL")
    return folders[0] if folders else None


def choose_ports(port: str | None, grpc_port: str | None, model_is_named: bool) -> tuple[int, int | None]:
    """For HTTP and gRPC: the user's, or else the platform's.

    Kubernetes sets BPLAT_PORT to tcp://... for a Service named bplat, and that is not the user's choice.
    """
    http, grpc = _platform_ports(model_is_named)
    if port and not port.startswith("tcp://"):
        http = parse_port(port)
    if grpc_port and not grpc_port.startswith("tcp://"):
        return http, parse_port(grpc_port)
    return http, None if grpc == http else grpc


def _platform_ports(model_is_named: bool) -> tuple[int, int | None]:
    mounted = _mounted()
    on_kserve = KSERVE in mounted and not model_is_named  # anyone may mount models of their own under that name
    grpc_port = KSERVE_GRPC_PORT if on_kserve else None
    for variable in ("SAGEMAKER_BIND_TO_PORT", "AIP_HTTP_PORT"):
        if os.environ.get(variable):
            return parse_port(os.environ[variable]), grpc_port
    # Knative, under KServe and Cloud Run, sets PORT to the one port that it routes to, which may be gRPC's.
    if _root() and os.environ.get("PORT") and (port := parse_port(os.environ["PORT"])) != grpc_port:
        return port, grpc_port
    return PLATFORM_PORT if on_kserve or SAGEMAKER in mounted else Settings.port, grpc_port


def _root() -> str | None:
    """Our images set it. On any other machine, these folders and PORT may be meant for another program."""
    return os.environ.get("BPLAT_CONTAINER_ROOT")


def _mounted() -> dict[str, Path]:
    root = _root()
    folders = {name: Path(root, name) for name in (SAGEMAKER, KSERVE, HUGGING_FACE)} if root else {}
    return {name: folder for name, folder in folders.items() if os.path.lexists(folder)}  # a broken link counts
