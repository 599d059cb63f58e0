"""Health, the models' metadata, and the Open Inference Protocol, which Triton's and KServe's clients speak."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from bplat import __version__
from bplat.errors import ImageError
from bplat.serve import oip_codec as codec
from bplat.serve import schemas
from bplat.serve.context import context_of
from bplat.serve.errors import Refusal, error_reply
from bplat.serve.inference import decode_each
from bplat.serve.metadata import metadata, triton_config
from bplat.serve.served_model import ServedModel
from bplat.serve.service import Service

router = APIRouter(tags=["Open Inference Protocol"], responses={"default": {"model": schemas.Error}})

EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration"]
EXAMPLE = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": ["<base64>"]}]}
INFER_BODY = schemas.request_body({"application/json": {"type": "object", "examples": [EXAMPLE]}})


@router.get("/v2/health/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get("/v2/health/ready")
async def ready(request: Request) -> Response:
    return JSONResponse({"ready": True}) if _service(request).ready else error_reply(503, "shutting down")


@router.get("/v2")
async def server_metadata() -> dict[str, Any]:
    return {"name": "bplat", "version": __version__, "extensions": EXTENSIONS}


@router.get("/model", tags=["default"])
async def one_model(request: Request, model: str | None = None) -> dict[str, Any]:
    """The metadata of the named model, or of the default one."""
    return metadata(_service(request).model(model or None))


@router.get("/models", tags=["default"])
async def all_models(request: Request) -> list[dict[str, Any]]:
    """What /model gives, for each model. The first is the default."""
    return [metadata(model) for model in _service(request).models.values()]


@router.get("/v2/models/{name}")
@router.get("/v2/models/{name}/versions/{version}", include_in_schema=False)
async def model_metadata(request: Request, name: str) -> dict[str, Any]:
    return metadata(_addressed(request, name))


@router.get("/v2/models/{name}/config")
@router.get("/v2/models/{name}/versions/{version}/config", include_in_schema=False)
async def model_config(request: Request, name: str) -> dict[str, Any]:
    return triton_config(_addressed(request, name), _service(request).settings.files_per_request)


@router.get("/v2/models/{name}/ready")
@router.get("/v2/models/{name}/versions/{version}/ready", include_in_schema=False)
async def model_ready(request: Request, name: str) -> Response:
    _addressed(request, name)
    return JSONResponse({"name": name, "ready": True}) if _service(request).ready else await ready(request)


@router.post("/v2/models/{name}/infer", openapi_extra=INFER_BODY)
@router.post("/v2/models/{name}/versions/{version}/infer", include_in_schema=False)
async def infer(request: Request, name: str) -> Response:
    """`image` is UINT8 pixels or BYTES of encoded files. The outputs are `logits` (the default), `label`, `score`."""
    context, service = context_of(request.scope), _service(request)
    model = context.use_model(_addressed(request, name).name)
    parser = partial(
        codec.read_request,
        header_length=request.headers.get(codec.HEADER_LENGTH),
        size=model.card.size,
        max_images=service.settings.files_per_request,
    )
    asked = await service.decoder.parse(parser, await request.body())
    context.admit(len(asked.images))

    if isinstance(asked.images, list):
        images = []
        for index, image in enumerate(await decode_each(context, model, asked.images)):
            if isinstance(image, ImageError):
                raise type(image)(f"image {index}: {image}")  # the type decides the status
            images.append(image)
    else:
        images = list(asked.images)
    rows = [answer.logits for answer in await model.infer(images, context.deadline)]

    parameters = {key: value for key, value in model.identity.items() if key in ("artifact", "trained")}
    head = {"model_name": model.name, "model_version": model.card.version, "parameters": parameters}
    text, binary = await service.decoder.off_loop(lambda: codec.write_reply(head, asked, rows, model.card))
    if not binary:
        return Response(text, media_type="application/json")
    return Response(text + binary, headers={codec.HEADER_LENGTH: str(len(text))}, media_type="application/octet-stream")


def _service(request: Request) -> Service:
    return context_of(request.scope).service


def _addressed(request: Request, name: str) -> ServedModel:
    model, version = _service(request).model(name), request.path_params.get("version", "1")
    if version not in ("1", model.card.version):  # Triton's clients often ask for version 1
        raise Refusal(404, f"no such model version: this service has {name}, version {model.card.version}")
    return model
