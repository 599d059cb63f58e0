"""The routes that take image files: /classify, /classify/batch, /embed, /explain and /preview."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Generic

from fastapi import APIRouter, Request
from pydantic_core import to_json
from starlette.responses import Response

from bplat.errors import ImageError
from bplat.explain.maps import parse_query
from bplat.runtime.predictions import top_predictions
from bplat.serve import bodies, schemas
from bplat.serve.context import RequestContext, context_of
from bplat.serve.errors import Refusal
from bplat.serve.forms import Upload
from bplat.serve.inference import decode_each, infer_one
from bplat.serve.parameters import ClassifyParameters, ExplainParameters, P, Parameters, read_parameters
from bplat.serve.preview import PREVIEW_SIZE, draw_preview
from bplat.serve.served_model import ImageOutputs, ServedModel
from bplat.serve.threads import run_in

router = APIRouter(responses=schemas.REFUSALS)


@dataclass(frozen=True, slots=True)
class ImageRequest(Generic[P]):
    context: RequestContext
    model: ServedModel
    files: list[Upload]
    parameters: P
    ignored: list[str]

    def reply(self, fields: dict[str, Any]) -> Response:
        content = self.model.identity | fields
        if self.ignored:
            content["ignored"] = self.ignored
        return Response(to_json(content, inf_nan_mode="null"), media_type="application/json")


async def read_request(request: Request, kind: type[P], several: bool = False) -> ImageRequest[P]:
    """Read the images and the parameters, and admit the request to the model that it names."""
    context, body = context_of(request.scope), await request.body()
    service = context.service
    if several:
        parser = partial(bodies.several_images, max_files=service.settings.files_per_request)
        form = await service.decoder.parse(parser, body)
    else:
        form = bodies.one_image(body) if bodies.is_raw(body) else await service.decoder.parse(bodies.one_image, body)
    parameters, ignored = read_parameters(kind, request.scope["query_string"], form.fields)
    model = context.use_model(parameters.model)
    context.admit(len(form.files))
    return ImageRequest(context, model, form.files, parameters, ignored)


@router.post("/classify", response_model=schemas.Classified, openapi_extra=schemas.one_image(ClassifyParameters))
async def classify(request: Request) -> Response:
    """One image: the multipart field `file`, the raw body, or JSON with base64."""
    asked = await read_request(request, ClassifyParameters)
    answer = await infer_one(asked.context, asked.model, asked.files[0].data)
    return asked.reply(_classified(answer, asked.model, asked.parameters))


@router.post(
    "/classify/batch", response_model=schemas.BatchClassified, openapi_extra=schemas.several_images(ClassifyParameters)
)
async def classify_batch(request: Request) -> Response:
    """Several multipart `file` fields. Each gets its predictions or its own error, in order."""
    asked = await read_request(request, ClassifyParameters, several=True)
    model, decoder = asked.model, asked.context.service.decoder
    images = await decode_each(asked.context, model, [file.data for file in asked.files])
    sound = [image for image in images if not isinstance(image, ImageError)]
    answers = iter(await model.infer(sound, asked.context.deadline))

    def write_reply() -> Response:
        results = []
        for file, image in zip(asked.files, images, strict=True):
            if isinstance(image, ImageError):
                results.append({"filename": file.filename, "error": str(image)})
            else:
                results.append({"filename": file.filename} | _classified(next(answers), model, asked.parameters))
        return asked.reply({"results": results})

    return await decoder.off_loop(write_reply)  # it may list every class for hundreds of files


@router.post("/embed", response_model=schemas.Embedded, openapi_extra=schemas.one_image(Parameters))
async def embed(request: Request) -> Response:
    """The features that the model's classifier reads, for one image. 501 for a file that does not give them."""
    asked = await read_request(request, Parameters)
    if not asked.model.loaded.has_embeddings:
        raise Refusal(501, f"the file of {asked.model.name} gives no embeddings: export it again with bplat export")
    answer = await infer_one(asked.context, asked.model, asked.files[0].data)
    assert answer.embedding is not None
    return asked.reply({"embedding": answer.embedding.tolist()})


@router.post("/explain", response_model=schemas.Explained, openapi_extra=schemas.one_image(ExplainParameters))
async def explain(request: Request) -> Response:
    """Predictions, with one head's clusters and one position's attention. 501 for a model without clusters."""
    asked = await read_request(request, ExplainParameters)
    model, parameters = asked.model, asked.parameters
    point = parse_query(parameters.query)
    image = await asked.context.service.decoder.decode(asked.files[0].data, model)
    read_maps = partial(model.explainer.explain, image.pixels, image.view, point, parameters.layer, parameters.head)
    outputs, maps = await run_in(model.explain_thread, read_maps)
    (answer,) = model.answers(outputs)
    return asked.reply(_classified(answer, model, parameters) | {"maps": maps})


@router.post("/preview", include_in_schema=False)
async def preview(request: Request) -> Response:
    """For the web page: the part of the picture that the model sees."""
    asked = await read_request(request, Parameters)
    draw = partial(draw_preview, resize=asked.model.card.resize)
    drawn = await asked.context.service.decoder.render(asked.files[0].data, PREVIEW_SIZE // 2, draw, asked.model)
    return asked.reply({"image": drawn.image, "view": drawn.view})


def _classified(answer: ImageOutputs, model: ServedModel, parameters: ClassifyParameters) -> dict[str, Any]:
    predictions = top_predictions(answer.logits, model.card, parameters.top_k, parameters.min_score)
    fields: dict[str, Any] = {"predictions": [vars(prediction) for prediction in predictions]}
    if answer.unfamiliar is not None:
        fields["unfamiliar"] = answer.unfamiliar
    return fields
