"""The route that shows why a picture got its class."""

from functools import partial

from fastapi import APIRouter, Request
from starlette.responses import Response

from bplat.explain.maps import parse_query
from bplat.serve.http import schemas
from bplat.serve.http.routes import classified, read_request
from bplat.serve.http.schemas import ExplainParameters

router = APIRouter(responses=schemas.REFUSALS)


@router.post("/explain", response_model=schemas.Explained, openapi_extra=schemas.one_image(ExplainParameters))
async def explain(request: Request) -> Response:
    """Predictions, with one head's clusters and one position's attention. 501 for a model without clusters."""
    asked = await read_request(request, ExplainParameters)
    model, parameters = asked.model, asked.parameters
    point = parse_query(parameters.query)
    image = await asked.decode(model.input)
    read_maps = partial(model.explainer.explain, image.pixels, image.view, point, parameters.layer, parameters.head)
    outputs, maps = await model.explain_thread.call(read_maps)
    (answer,) = model.answers(outputs)
    return asked.reply(classified(answer, model, parameters) | {"maps": maps})
