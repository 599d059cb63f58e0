"""The same application as a Ray Serve deployment: `serve run bplat.serve.ray_serve:application model=/abs/x.onnx`."""

import math
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from pydantic import TypeAdapter, ValidationError
from ray import serve

from bplat.errors import BplatError
from bplat.serve import create_app
from bplat.serve.errors import in_one_line
from bplat.serve.monitoring.logs import log_as_json
from bplat.serve.scheduling import watchdog
from bplat.serve.settings import read_keywords

HEALTH_SECONDS = 2  # between two of Ray's checks
SCALING = {"replicas": 1, "max_replicas": 0, "cpus": 1, "gpus": 0}


def application(arguments: dict[str, Any]) -> serve.Application:
    """`arguments` holds any of `create_app`'s keywords, and the keys of SCALING.

    `cpus` and `gpus` are one replica's share, and may be fractions. With `max_replicas` it autoscales from `replicas`.
    """
    try:
        scaling = TypeAdapter(dict[str, float]).validate_python({k: arguments.get(k, v) for k, v in SCALING.items()})
    except ValidationError as error:
        raise BplatError(in_one_line(error.errors())) from None
    keywords = {key: value for key, value in arguments.items() if key not in SCALING}
    settings = read_keywords(keywords)  # a mistake is found here, and not in every replica
    keywords |= {  # a replica starts in another folder, so paths are made absolute
        "model": [_absolute(source.name, source.path) for source in settings.models if source.path],
        "keep_unsure": settings.keep_unsure and settings.keep_unsure.absolute(),
        "threads": settings.threads or max(1, math.floor(scaling["cpus"])),
        "device": "cuda" if scaling["gpus"] and settings.device == "auto" else settings.device,
    }
    apps: list[FastAPI] = []  # filled in each replica's own copy

    def build() -> FastAPI:
        log_as_json()
        apps.append(create_app(**keywords))
        return apps[0]

    @serve.ingress(build)
    class Bplat:
        def check_health(self) -> None:
            if any(app.state.service.faulted for app in apps):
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


def _absolute(name: str | None, path: Path) -> str:
    return f"{name}={path.absolute()}" if name else str(path.absolute())
