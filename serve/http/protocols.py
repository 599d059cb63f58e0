"""The routes that other software expects: the Open Inference Protocol's, KServe's v1, SageMaker's and Vertex AI's."""

import os
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from bplat import __version__
from bplat.serve.errors import error_reply
from bplat.serve.http import bodies, schemas
from bplat.serve.http.exchange import exchange_of, service_of
from bplat.serve.http.routes import classify_each, read_request
from bplat.serve.http.schemas import ClassifyParameters
from bplat.serve.oip import codec, protocol
from bplat.serve.service import ServedModel

router = APIRouter()
v1 = APIRouter(tags=["SageMaker and KServe v1"])
v2 = APIRouter(tags=["Open Inference Protocol"])

EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration"]
EXAMPLE = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": ["<base64>"]}]}
INFER_BODY = schemas.request_body({"application/json": {"type": "object", "examples": [EXAMPLE]}})
TRITON_TYPES = {"UINT8": "TYPE_UINT8", "FP32": "TYPE_FP32", "BYTES": "TYPE_STRING"}
V1_EXAMPLE = {"instances": [{"b64": "<base64>"}], "parameters": {"top_k": 1}}
PREDICT_BODY = schemas.request_body({"application/json": {"type": "object", "examples": [V1_EXAMPLE]}})


@v2.get("/v2/health/live")
async def live(request: Request) -> Response:
    return error_reply(503, "the GPU failed") if service_of(request).faulted else JSONResponse({"live": True})


@v2.get("/v2/health/ready")
@v1.get("/ping")
async def ready(request: Request) -> Response:
    service_of(request).loaded_models()
    return JSONResponse({"ready": True}) if service_of(request).ready else error_reply(503, "shutting down")


@v2.get("/v2")
async def server_metadata() -> dict[str, Any]:
    return {"name": "bplat", "version": __version__, "extensions": EXTENSIONS}


@router.get("/model")
async def one_model(request: Request, model: str | None = None) -> dict[str, Any]:
    """The metadata of the named model, or of the default one."""
    return _metadata(service_of(request).model(model or None))


@router.get("/models")
async def all_models(request: Request) -> list[dict[str, Any]]:
    """What /model gives, for each model. The first is the default."""
    return [_metadata(model) for model in service_of(request).loaded_models().values()]


@v2.get("/v2/models/{name}")
@v2.get("/v2/models/{name}/versions/{version}", include_in_schema=False)
async def model_metadata(request: Request, name: str) -> dict[str, Any]:
    return _metadata(_addressed(request, name))


@v2.get("/v2/models/{name}/config")
@v2.get("/v2/models/{name}/versions/{version}/config", include_in_schema=False)
async def model_config(request: Request, name: str) -> dict[str, Any]:
    return _triton_config(_addressed(request, name), service_of(request).settings.files_per_request)


@v1.get("/v1/models/{name}")
@v2.get("/v2/models/{name}/ready")
@v2.get("/v2/models/{name}/versions/{version}/ready", include_in_schema=False)
async def model_ready(request: Request, name: str) -> Response:
    _addressed(request, name)
    return JSONResponse({"name": name, "ready": True}) if service_of(request).ready else await ready(request)


@v2.post("/v2/models/{name}/infer", openapi_extra=INFER_BODY)
@v2.post("/v2/models/{name}/versions/{version}/infer", include_in_schema=False)
async def infer(request: Request, name: str) -> Response:
    """`image` is UINT8 pixels or BYTES of encoded files. The outputs are `logits`, `label`, `score`, `embedding`."""
    exchange = exchange_of(request)
    service, pending = exchange.service, exchange.pending
    model = pending.use_model(_addressed(request, name).name)
    parser = partial(
        codec.read_request,
        header_length=request.headers.get(codec.HEADER_LENGTH),
        size=model.card.size,
        max_images=service.settings.files_per_request,
    )
    asked, given = await service.decoder.parse(parser, exchange.body)
    text, binary = await protocol.infer(pending, asked, given, partial(codec.write_reply, model, asked))
    if not binary:
        return Response(text, media_type="application/json")
    return Response(text + binary, headers={codec.HEADER_LENGTH: str(len(text))}, media_type="application/octet-stream")


def _addressed(request: Request, name: str) -> ServedModel:
    return protocol.addressed_model(service_of(request), name, request.path_params.get("version", ""))


def _metadata(model: ServedModel) -> dict[str, Any]:
    """The protocol's own clients drop the keys that are added here."""
    lacks = {name: why for name, why in model.loaded.lacks.items() if name != "embeddings"}  # that is a parameter
    return protocol.metadata(model) | {"artifact": model.loaded.artifact, "classes": model.card.classes, "lacks": lacks}


def _triton_config(model: ServedModel, max_images: int) -> dict[str, Any]:
    """Triton's ModelConfig, whose shapes leave out the batch."""
    described = protocol.metadata(model)

    def tensor(spec: dict[str, Any]) -> dict[str, Any]:
        dims = spec["shape"][1:]
        shape = {"dims": dims} if dims else {"dims": [1], "reshape": {"shape": []}}  # its way to say "a scalar"
        return {"name": spec["name"], "data_type": TRITON_TYPES[spec["datatype"]], **shape}

    return {
        "name": model.name,
        "platform": described["platform"],
        "backend": model.loaded.backend,
        "max_batch_size": max_images,
        "input": [tensor(spec) | {"format": "FORMAT_NHWC"} for spec in described["inputs"]],
        "output": [tensor(spec) for spec in described["outputs"]],
    }


@v1.get("/v1/models")
async def model_names(request: Request) -> dict[str, Any]:
    return {"models": list(service_of(request).loaded_models())}


@v1.post("/v1/models/{name}:predict", response_model=schemas.Predicted, openapi_extra=PREDICT_BODY)
async def predict(request: Request, name: str | None = None) -> Response:
    """Each instance is base64, `{"b64": ...}`, or `{"image": ...}` with either. A bad one gets its own error."""
    parser = partial(bodies.instances, max_files=service_of(request).settings.files_per_request)
    asked = await read_request(request, ClassifyParameters, parser, name)
    return await classify_each(asked, "predictions", identified=False)


def vertex_health_route() -> str | None:
    return os.environ.get("AIP_HEALTH_ROUTE")


def vertex_router() -> APIRouter:
    """Vertex AI makes up its routes for each deployment. They may look like KServe's, with a number for the name."""
    vertex = APIRouter(include_in_schema=False)
    if path := vertex_health_route():
        vertex.get(path)(ready)
    if path := os.environ.get("AIP_PREDICT_ROUTE"):
        vertex.post(path)(predict)
    return vertex
