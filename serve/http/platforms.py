"""The health and prediction routes of SageMaker, Vertex AI and KServe's v1 protocol."""

import os
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from bplat.serve.http import bodies, schemas
from bplat.serve.http.exchange import service_of
from bplat.serve.http.routes import classify, classify_each, read_request
from bplat.serve.http.schemas import ClassifyParameters
from bplat.serve.oip.routes import model_ready, ready

EXAMPLE = {"instances": [{"b64": "<base64>"}], "parameters": {"top_k": 1}}
PREDICT_BODY = schemas.request_body({"application/json": {"type": "object", "examples": [EXAMPLE]}})

router = APIRouter(tags=["SageMaker and KServe v1"], responses=schemas.REFUSALS)
router.get("/ping")(ready)
router.post("/invocations", response_model=schemas.Classified, openapi_extra=schemas.one_image(ClassifyParameters))(
    classify
)
router.get("/v1/models/{name}")(model_ready)


@router.get("/v1/models")
async def model_names(request: Request) -> dict[str, Any]:
    return {"models": list(service_of(request).loaded_models())}


@router.post("/v1/models/{name}:predict", response_model=schemas.Predicted, openapi_extra=PREDICT_BODY)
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
