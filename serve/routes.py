"""/classify, /classify/batch and /explain."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from starlette.responses import JSONResponse

from bplat.errors import ImageError
from bplat.explain.maps import QueryError, parse_query
from bplat.runtime.backend import Logits, Pixels
from bplat.runtime.predictions import top_predictions
from bplat.serve import bodies, schemas
from bplat.serve.decoder import Decoded
from bplat.serve.errors import Refusal
from bplat.serve.gate import Admitted
from bplat.serve.model import Model, Source
from bplat.serve.service import Service

router = APIRouter(responses=schemas.REFUSALS)

TOP_K = 5
SMALL_BODY = 2**18  # bytes; up to here, a hand-over between threads is a large share of a decode
TopK = Annotated[int, Query(ge=1, description="How many classes to return. It is cut to the class count.")]


def parts(request: Request) -> tuple[Service, Model, Admitted]:
    service: Service = request.app.state.service
    return service, service.model, request.scope["bplat"]


@router.post("/classify", response_model=schemas.Classified, openapi_extra=schemas.ONE_IMAGE)
async def classify(request: Request, top_k: TopK = TOP_K) -> JSONResponse:
    """One image: the multipart field `file`, the raw body, or JSON with base64."""
    service, model, work = parts(request)
    image: Source
    if model.may_decode and len(work.body) <= SMALL_BODY:
        image = partial(_decode_here, service, model, work.body)
    else:
        image = (await _one_image(service, model, work.body)).pixels
    (logits,) = await model.logits([image], work.deadline)
    return JSONResponse(model.identity | _predictions(model, logits, top_k))


@router.post("/classify/batch", response_model=schemas.BatchClassified, openapi_extra=schemas.MANY_IMAGES)
async def classify_batch(request: Request, top_k: TopK = TOP_K) -> JSONResponse:
    """Several multipart `file` fields. Each gets its predictions or its own error, in order."""
    service, model, work = parts(request)
    most = service.settings.files_per_request
    past_limit = f"the batch is past the limit of {most} files"
    files = await service.decoder.off_loop(lambda: bodies.form_files(work.body, most, past_limit))
    work.ticket.take(images=len(files) - 1)
    images = await decode_each(service, model, [file.data for file in files])
    answers = iter(await model.logits([i.pixels for i in images if isinstance(i, Decoded)], work.deadline))
    results = [
        {"filename": file.filename}
        | (_predictions(model, next(answers), top_k) if isinstance(image, Decoded) else {"error": str(image)})
        for file, image in zip(files, images, strict=True)
    ]
    return JSONResponse(model.identity | {"results": results})


@router.post("/explain", response_model=schemas.Explained, openapi_extra=schemas.ONE_IMAGE)
async def explain(
    request: Request,
    top_k: TopK = TOP_K,
    layer: Annotated[int | None, Query(ge=0, description="By default, three quarters of the way up.")] = None,
    head: Annotated[int, Query(ge=0, description="Counts the cluster heads.")] = 0,
    query: Annotated[str, Query(description="X,Y in fractions of the upright image.")] = "0.5,0.5",
) -> JSONResponse:
    """Predictions, with one head's clusters and one position's attention. 501 for a model without clusters."""
    service, model, work = parts(request)
    try:
        point = parse_query(query)
        image = await _one_image(service, model, work.body)
        logits, maps = await asyncio.get_running_loop().run_in_executor(
            service.explaining, model.explainer.explain, image.pixels, image.view, point, layer, head
        )
    except QueryError as error:
        raise Refusal(400, str(error)) from None
    return JSONResponse(model.identity | _predictions(model, logits, top_k) | {"maps": asdict(maps)})


async def decode_each(service: Service, model: Model, files: Sequence[bytes]) -> list[Decoded | ImageError]:
    async def attempt(data: bytes) -> Decoded | ImageError:
        try:
            return await service.decoder.decode(data, model.card)
        except ImageError as error:
            return ImageError(str(error))  # a fresh one, whose traceback holds no half-decoded image

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(attempt(data)) for data in files]
    return [task.result() for task in tasks]


async def _one_image(service: Service, model: Model, body: bytes) -> Decoded:
    data = body if bodies.is_raw(body) else await service.decoder.off_loop(lambda: bodies.one_image(body))
    return await service.decoder.decode(data, model.card)


def _decode_here(service: Service, model: Model, body: bytes) -> Pixels:
    return service.decoder.decode_here(body if bodies.is_raw(body) else bodies.one_image(body), model.card).pixels


def _predictions(model: Model, logits: Logits, top_k: int) -> dict[str, Any]:
    return {"predictions": [vars(prediction) for prediction in top_predictions(logits, model.card, top_k)]}
