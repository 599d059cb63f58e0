"""The same application as a Ray Serve deployment: `serve run bplat.serve.ray_serve:application model=/abs/x.onnx`."""

import math
from dataclasses import fields, replace
from typing import Any

from fastapi import FastAPI
from pydantic import TypeAdapter, ValidationError
from ray import serve

from bplat.errors import BplatError
from bplat.serve import watchdog
from bplat.serve.http.app import create_app
from bplat.serve.http.errors import in_one_line
from bplat.serve.logs import log_as_json
from bplat.serve.service import Service
from bplat.serve.settings import Settings, check_folder, parse_models, split_models

HEALTH_SECONDS = 2  # between two of Ray's checks
SCALING = {"replicas": 1, "max_replicas": 0, "cpus": 1, "gpus": 0}
SETTINGS = {setting.name for setting in fields(Settings)} - {"models"} | {"model", "name"}


def application(arguments: dict[str, Any]) -> serve.Application:
    """`arguments` holds any of `bplat serve`'s settings, and the keys of SCALING.

    `model` may be a list. `cpus` and `gpus` are one replica's share, and may be fractions. With `max_replicas` it
    autoscales from `replicas`.
    """
    if unknown := set(arguments) - set(SCALING) - SETTINGS:
        raise BplatError(f"unknown arguments: {', '.join(sorted(unknown))}")
    if str(arguments.get("workers", 1)) != "1":
        raise BplatError("under Ray each replica is one process: use replicas, not workers")
    try:
        scaling = TypeAdapter(dict[str, float]).validate_python({k: arguments.get(k, v) for k, v in SCALING.items()})
        settings = _read_settings(arguments)
    except ValidationError as error:
        raise BplatError(in_one_line(error.errors())) from None
    settings = replace(
        settings,
        threads=settings.threads or max(1, math.floor(scaling["cpus"])),
        device="cuda" if scaling["gpus"] and settings.device == "auto" else settings.device,
        keep_unsure=settings.keep_unsure and settings.keep_unsure.absolute(),
    )
    services: list[Service] = []  # filled in each replica's own copy

    def build() -> FastAPI:
        log_as_json()
        check_folder(settings)
        services.append(Service(settings))
        return create_app(services[0])

    @serve.ingress(build)
    class Bplat:
        def check_health(self) -> None:
            if any(service.faulted for service in services):
                raise RuntimeError("the GPU failed")  # Ray then replaces this replica
            if not watchdog.check(HEALTH_SECONDS, settings.deadline_seconds):
                raise RuntimeError("a call has not returned")

    size: dict[str, Any] = {"num_replicas": int(scaling["replicas"])}
    if scaling["max_replicas"]:
        bounds = {"min_replicas": int(scaling["replicas"]), "max_replicas": int(scaling["max_replicas"])}
        size = {"autoscaling_config": bounds | {"target_ongoing_requests": settings.max_batch}}
    return serve.deployment(
        Bplat,
        ray_actor_options={"num_cpus": scaling["cpus"], "num_gpus": scaling["gpus"]},
        # Ray's default of 5 would never fill a batch. Above our own bound, overload gets our 429.
        max_ongoing_requests=2 * settings.max_pending_images,
        health_check_period_s=HEALTH_SECONDS,
        **size,
    ).bind()


def _read_settings(arguments: dict[str, Any]) -> Settings:
    """Ray's command line gives every value as text, and its YAML and Python interfaces give lists too."""
    given = arguments.get("model") or []
    texts = [str(each) for each in given] if isinstance(given, list | tuple) else split_models(str(given))
    name = arguments.get("name")
    sources = parse_models(texts, None if name is None else str(name))
    values = arguments | {
        "models": [replace(source, path=source.path and source.path.absolute()) for source in sources]
    }
    for key in ("api_key", "cors_origin"):
        if isinstance(values.get(key), str):
            values[key] = str(values[key]).split()
    return TypeAdapter(Settings).validate_python(values)
