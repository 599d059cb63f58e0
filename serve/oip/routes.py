"""The protocol's routes: health, the models' metadata, and inference."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from bplat import __version__
from bplat.errors import ImageError
from bplat.families import family_of
from bplat.runtime.predictions import top_predictions
from bplat.serve.http import schemas
from bplat.serve.http.errors import Refusal, error_reply
from bplat.serve.http.exchange import pending_of, service_of
from bplat.serve.http.routes import record_answer
from bplat.serve.oip import codec
from bplat.serve.served_model import ServedModel

router = APIRouter(responses={"default": {"model": schemas.Error}})
protocol = APIRouter(tags=["Open Inference Protocol"])

EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration"]
EXAMPLE = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": ["<base64>"]}]}
INFER_BODY = schemas.request_body({"application/json": {"type": "object", "examples": [EXAMPLE]}})
# The protocol has a fixed list of platforms, with one entry for PyTorch. `parameters.backend` is more exact.
PLATFORMS = {
    "tensorrt": "tensorrt_plan",
    "torch": "pytorch_torchscript",
    "onnxruntime": "onnx_onnxv1",
    "openvino": "onnx_onnxv1",
}
TRITON_TYPES = {"UINT8": "TYPE_UINT8", "FP32": "TYPE_FP32", "BYTES": "TYPE_STRING"}


@protocol.get("/v2/health/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@protocol.get("/v2/health/ready")
async def ready(request: Request) -> Response:
    return JSONResponse({"ready": True}) if service_of(request).ready else error_reply(503, "shutting down")


@protocol.get("/v2")
async def server_metadata() -> dict[str, Any]:
    return {"name": "bplat", "version": __version__, "extensions": EXTENSIONS}


@router.get("/model")
async def one_model(request: Request, model: str | None = None) -> dict[str, Any]:
    """The metadata of the named model, or of the default one."""
    return _metadata(service_of(request).model(model or None))


@router.get("/models")
async def all_models(request: Request) -> list[dict[str, Any]]:
    """What /model gives, for each model. The first is the default."""
    return [_metadata(model) for model in service_of(request).models.values()]


@protocol.get("/v2/models/{name}")
@protocol.get("/v2/models/{name}/versions/{version}", include_in_schema=False)
async def model_metadata(request: Request, name: str) -> dict[str, Any]:
    return _metadata(_addressed(request, name))


@protocol.get("/v2/models/{name}/config")
@protocol.get("/v2/models/{name}/versions/{version}/config", include_in_schema=False)
async def model_config(request: Request, name: str) -> dict[str, Any]:
    return _triton_config(_addressed(request, name), service_of(request).settings.files_per_request)


@protocol.get("/v2/models/{name}/ready")
@protocol.get("/v2/models/{name}/versions/{version}/ready", include_in_schema=False)
async def model_ready(request: Request, name: str) -> Response:
    _addressed(request, name)
    return JSONResponse({"name": name, "ready": True}) if service_of(request).ready else await ready(request)


@protocol.post("/v2/models/{name}/infer", openapi_extra=INFER_BODY)
@protocol.post("/v2/models/{name}/versions/{version}/infer", include_in_schema=False)
async def infer(request: Request, name: str) -> Response:
    """`image` is UINT8 pixels or BYTES of encoded files. The outputs are `logits` (the default), `label`, `score`."""
    service, pending = service_of(request), pending_of(request)
    model = pending.use_model(_addressed(request, name).name)
    parser = partial(
        codec.read_request,
        header_length=request.headers.get(codec.HEADER_LENGTH),
        size=model.card.size,
        max_images=service.settings.files_per_request,
    )
    asked, given = await service.decoder.parse(parser, await request.body())
    pending.charge_model(len(given))

    if isinstance(given, list):
        images = []
        for index, image in enumerate(await service.decoder.decode(given, model.input, pending.deadline)):
            if isinstance(image, ImageError):
                raise type(image)(f"image {index}: {image}")  # the type decides the status
            images.append(image.pixels)
    else:
        images = list(given)
    answers = await model.infer(images, pending.deadline)

    parameters = {key: value for key, value in model.identity.items() if key in ("artifact", "trained")}
    head = {"model_name": model.name, "model_version": model.card.version, "parameters": parameters}

    def write_reply() -> tuple[bytes, bytes]:
        for original, answer in zip(given, answers, strict=True):
            (best,) = top_predictions(answer.logits, model.card, 1)
            record_answer(request, model, original, best, answer, alone=len(answers) == 1)
        return codec.write_reply(head, asked, [answer.logits for answer in answers], model.card)

    text, binary = await service.decoder.slow_threads.call(write_reply)
    if not binary:
        return Response(text, media_type="application/json")
    return Response(text + binary, headers={codec.HEADER_LENGTH: str(len(text))}, media_type="application/octet-stream")


router.include_router(protocol)


def _addressed(request: Request, name: str) -> ServedModel:
    model, version = service_of(request).model(name), request.path_params.get("version", "1")
    if version not in ("1", model.card.version):  # Triton's clients often ask for version 1
        raise Refusal(404, f"no such model version: this service has {name}, version {model.card.version}")
    return model


def _metadata(model: ServedModel) -> dict[str, Any]:
    card, loaded = model.card, model.loaded
    shapes = {"logits": [-1, len(card.classes)], "label": [-1], "score": [-1]}
    return {
        "name": model.name,
        "versions": [card.version],
        "artifact": loaded.artifact_id,
        "platform": PLATFORMS[loaded.backend],
        "inputs": [{"name": "image", "datatype": "UINT8", "shape": [-1, card.size, card.size, 3]}],
        "outputs": [{"name": name, "datatype": kind, "shape": shapes[name]} for name, kind in codec.OUTPUTS.items()],
        "parameters": {
            "artifact": loaded.artifact_id,  # here too, since the protocol's own clients drop keys that it lacks
            "backend": loaded.backend,
            "device": loaded.device,
            "precision": loaded.precision,
            "architecture": card.architecture,
            "trained": card.trained,
            "resize": card.resize,
            "clusters": loaded.has_clusters,
            "embeddings": loaded.has_embeddings,
        },
        "classes": card.classes,
        "lacks": _lacks(model),
    }


def _lacks(model: ServedModel) -> dict[str, str]:
    """What the model cannot give, and why."""
    card, loaded, lacks = model.card, model.loaded, {}
    if not family_of(card.architecture).has_clusters(card.arguments):
        lacks["clusters"] = f"Only BPLAT's cluster heads form clusters, and this {card.architecture} has none."
    elif not loaded.has_clusters:
        lacks["clusters"] = "An engine does not expose its clusters. Serve the ONNX file that it was built from."
    if not card.familiarity:
        lacks["unfamiliar"] = (
            "Training gave this model no check for unfamiliar pictures. It leaves the check out if the validation set "
            "is too small, or if the check misses most unrelated pictures, as is usual without --pretrained."
        )
    elif not loaded.has_embeddings:
        lacks["unfamiliar"] = "This file gives no embeddings to tell unfamiliar pictures by. Export it again."
    return lacks


def _triton_config(model: ServedModel, max_images: int) -> dict[str, Any]:
    """Triton's ModelConfig, whose shapes leave out the batch."""
    described = _metadata(model)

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
