"""The service: HTTP and gRPC, batching, limits and metrics."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastapi import FastAPI


def create_app(model: Any = None, **settings: Any) -> "FastAPI":
    """Load the models, and return the service as a FastAPI app, to be run by itself or mounted in another.

    `model` is a path, `NAME=PATH`, or a list of those. The other keywords are `bplat serve`'s flags, with underscores,
    apart from those about the process and its ports.
    """
    from bplat.serve.http.app import build_app
    from bplat.serve.service import Service
    from bplat.serve.settings import check_folder, read_keywords

    chosen = read_keywords({"model": model} | settings)
    check_folder(chosen)
    return build_app(Service(chosen), owns_models=True)
