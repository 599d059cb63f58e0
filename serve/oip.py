"""The Open Inference Protocol's routes, which Triton's and KServe's clients speak."""

from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from bplat import __version__
from bplat.serve import oip_codec as codec
from bplat.serve import schemas
from bplat.serve.decoder import Decoded
from bplat.serve.errors import Refusal, error_reply
from bplat.serve.model import Model
from bplat.serve.routes import decode_each, parts

router = APIRouter(tags=["Open Inference Protocol"], responses={"default": {"model": schemas.Error}})

PLATFORMS = {"tensorrt": "tensorrt_plan", "torch": "pytorch", "onnxruntime": "onnx_onnxv1", "openvino": "onnx_onnxv1"}
EXAMPLE = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": ["<base64>"]}]}
INFER_BODY = schemas.request_body({"application/json": {"type": "object", "examples": [EXAMPLE]}})


@router.get("/v2/health/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get("/v2/health/ready")
async def ready(request: Request) -> Response:
    return JSONResponse({"ready": True}) if request.app.state.service.ready else error_reply(503, "shutting down")


@router.get("/v2")
async def server_metadata() -> dict[str, Any]:
    return {"name": "bplat", "version": __version__, "extensions": ["binary_tensor_data", "classification"]}


@router.get("/model", tags=["default"])
async def served_model(request: Request) -> dict[str, Any]:
    """The metadata of the model in use, for a caller who does not know its name."""
    return _metadata(request.app.state.service.model)


@router.get("/v2/models/{name}")
@router.get("/v2/models/{name}/versions/{version}", include_in_schema=False)
async def model_metadata(request: Request, name: str) -> dict[str, Any]:
    return _metadata(_addressed(request))


@router.get("/v2/models/{name}/ready")
@router.get("/v2/models/{name}/versions/{version}/ready", include_in_schema=False)
async def model_ready(request: Request, name: str) -> Response:
    _addressed(request)
    return JSONResponse({"name": name, "ready": True}) if request.app.state.service.ready else await ready(request)


@router.post("/v2/models/{name}/infer", openapi_extra=INFER_BODY)
@router.post("/v2/models/{name}/versions/{version}/infer", include_in_schema=False)
async def infer(request: Request, name: str) -> Response:
    """`image` is UINT8 pixels or BYTES of encoded files. The outputs are `logits` (the default), `label`, `score`."""
    (service, model, work), length = parts(request), request.headers.get(codec.HEADER_LENGTH)
    _addressed(request)
    most = service.settings.files_per_request
    asked = await service.decoder.off_loop(lambda: codec.read_request(work.body, length, model.card.size, most))
    work.ticket.take(images=len(asked.images) - 1)

    if isinstance(asked.images, list):
        images = []
        for index, image in enumerate(await decode_each(service, model, asked.images)):
            if not isinstance(image, Decoded):
                raise Refusal(400, f"image {index}: {image}")
            images.append(image.pixels)
    else:
        images = list(asked.images)
    rows = await model.logits(images, work.deadline)

    head: dict[str, Any] = {"model_name": model.name, "model_version": model.card.version}
    head |= {} if model.card.trained else {"parameters": {"trained": False}}
    text, binary = await service.decoder.off_loop(lambda: codec.write_reply(head, asked, rows, model.card))
    if not binary:
        return Response(text, media_type="application/json")
    return Response(text + binary, headers={codec.HEADER_LENGTH: str(len(text))}, media_type="application/octet-stream")


def _addressed(request: Request) -> Model:
    model: Model = request.app.state.service.model
    name, version = request.path_params["name"], request.path_params.get("version", "1")
    if name != model.name or version not in ("1", model.card.version):  # Triton's clients often ask for version 1
        raise Refusal(404, f"no such model: this service has {model.name}, version {model.card.version}")
    return model


def _metadata(model: Model) -> dict[str, Any]:
    card, classifier = model.card, model.classifier
    shapes = {"logits": [-1, len(card.classes)], "label": [-1], "score": [-1]}
    return {
        "name": model.name,
        "versions": [card.version],
        "platform": PLATFORMS[classifier.backend],
        "inputs": [{"name": "image", "datatype": "UINT8", "shape": [-1, card.size, card.size, 3]}],
        "outputs": [{"name": name, "datatype": kind, "shape": shapes[name]} for name, kind in codec.OUTPUTS.items()],
        "parameters": {
            "backend": classifier.backend,
            "device": classifier.device,
            "precision": classifier.precision,
            "architecture": card.architecture,
            "trained": card.trained,
            "resize": card.resize,
        },
        "classes": card.classes,
    }
