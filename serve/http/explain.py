"""The route that shows why an image got its class."""

import math
import time
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from fastapi import APIRouter, Request
from PIL import Image
from starlette.responses import Response

from bplat.explain.views import VIEW_OF_OPTION, Occlusion, parse_query, read_maps
from bplat.images.fit import Box
from bplat.serve.errors import Refusal
from bplat.serve.http import schemas
from bplat.serve.http.routes import ImageRequest, read_request
from bplat.serve.http.schemas import ExplainParameters
from bplat.serve.service import ImageInput, ImageOutputs, ServedModel

GPU_PASSES = 16  # at a time
TRIAL = 0.1  # of the time allowed. The pace is judged only after it, so one slow pass does not coarsen a map.
HEADROOM = 1.25  # how much slower the passes to come may be

router = APIRouter()


@router.post("/explain", response_model=schemas.Explained, openapi_extra=schemas.one_image(ExplainParameters))
async def explain(request: Request) -> Response:
    """Predictions, with `maps` of one head's clusters (501 for a model without any) or with one class's `evidence`."""
    asked = await read_request(request, ExplainParameters)
    view, given = asked.parameters.view, asked.parameters.model_fields_set
    asked.ignored.extend(name for name, its_view in VIEW_OF_OPTION.items() if name in given and its_view != view)
    fields = await _maps(asked) if view == "maps" else await _evidence(asked)
    return asked.reply(fields)


async def _maps(asked: ImageRequest[ExplainParameters]) -> dict[str, Any]:
    model, parameters = asked.model, asked.parameters
    point = parse_query(parameters.query)
    image = await _decode(asked)
    outputs = await model.explain_thread.call(partial(model.loaded.run_with_routing, image.pixels[None]))
    maps = read_maps(outputs, image.view, point, parameters.layer, parameters.head)
    (answer,) = model.answers(outputs)
    return asked.answer(answer, recorded=False) | {"maps": maps}


async def _evidence(asked: ImageRequest[ExplainParameters]) -> dict[str, Any]:
    model, parameters, service = asked.model, asked.parameters, asked.pending.service
    image = await _decode(asked)
    occlusion = Occlusion(image.pixels, image.view, model.card, parameters.label)

    # A map is let in only while half of the places are free, and takes a quarter at most: the rest are for /classify.
    places = service.settings.max_pending_images
    service.limits.images.check(coming=places // 2)
    asked.pending.charge_model(min(len(occlusion), places // 4))

    occlusion, answers = await _run_passes(occlusion, model, asked.deadline)
    evidence = occlusion.evidence([answer.logits for answer in answers])
    return asked.answer(answers[0], recorded=False) | {"evidence": evidence}


async def _run_passes(
    occlusion: Occlusion, model: ServedModel, deadline: float
) -> tuple[Occlusion, list[ImageOutputs]]:
    """If the pace so far would miss the deadline, the map begins again on a grid that fits, which is returned."""
    # Each few passes join the back of the queue, so another request never waits for a whole map.
    at_a_time = model.loaded.concurrency if model.loaded.device == "cpu" else GPU_PASSES
    start, passes, images = time.monotonic(), 0, iter(occlusion)
    answers: list[ImageOutputs] = []
    while batch := list(islice(images, at_a_time)):
        answers += await model.infer(batch, deadline)
        now, passes, remaining = time.monotonic(), passes + len(batch), len(occlusion) - len(answers)
        if now - start < TRIAL * (deadline - start):
            continue
        affordable = (deadline - now) / (HEADROOM * (now - start) / passes)
        if remaining > affordable and len(coarser := occlusion.coarsened(affordable)) <= remaining:
            occlusion, answers, images = coarser, answers[:1], islice(coarser, 1, None)  # the uncovered pass stays
    return occlusion, answers


async def _decode(asked: ImageRequest[ExplainParameters]) -> ImageInput:
    target, size, fitted = asked.model.input, asked.model.card.size, asked.parameters.fitted
    if fitted is None:
        return await asked.decode(target)
    view = _parse_box(fitted)

    def as_it_is(image: Image.Image) -> ImageInput:
        return ImageInput(np.asarray(image), view)

    image = await asked.decode(replace(target, finish=as_it_is))
    if image.pixels.shape[:2] != (size, size):
        raise Refusal(400, f"with fitted, the image must be this model's input, of {size} x {size}")
    return image


def _parse_box(text: str) -> Box:
    try:
        left, top, right, bottom = map(float, text.split(","))
    except ValueError:
        left = top = right = bottom = math.nan
    if not (-math.inf < left < 0.5 < right < math.inf and -math.inf < top < 0.5 < bottom < math.inf):
        raise Refusal(400, f"fitted must be LEFT,TOP,RIGHT,BOTTOM, as in a reply's view, not {text!r}")
    return left, top, right, bottom
