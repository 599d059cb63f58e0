"""The routes that take image files. In each the image goes one way: body, decoder, batcher, model, reply."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Generic, TypeVar
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.responses import Response

from bplat.errors import ImageError
from bplat.progress import printable
from bplat.runtime.backend import Pixels, top_predictions
from bplat.serve.errors import Refusal, in_one_line
from bplat.serve.http import bodies, schemas
from bplat.serve.http.exchange import exchange_of, service_of
from bplat.serve.http.schemas import ClassifyParameters, Parameters
from bplat.serve.request import PendingRequest
from bplat.serve.scheduling.decoder import Decoder, Target
from bplat.serve.service import ImageOutputs, ServedModel

P = TypeVar("P", bound=Parameters, covariant=True)
T = TypeVar("T")

MAX_IGNORED = 64  # names listed in a reply

router = APIRouter()


@dataclass(frozen=True, slots=True)
class ImageRequest(Generic[P]):
    pending: PendingRequest
    files: list[bodies.Upload]
    parameters: P
    ignored: list[str]
    decoder: Decoder
    model: ServedModel
    deadline: float

    async def decode(self, target: Target[T]) -> T:
        """For a request of one image."""
        (image,) = await self.decoder.decode([self.files[0].data], target, self.deadline)
        if isinstance(image, ImageError):
            raise image
        return image

    async def infer(self, pixels: Pixels) -> ImageOutputs:
        return (await self.model.infer([pixels], self.deadline))[0]

    def answer(
        self: "ImageRequest[ClassifyParameters]", outputs: ImageOutputs, file: int = 0, recorded: bool = True
    ) -> dict[str, Any]:
        """The reply's fields for one of the files."""
        ranked = top_predictions(outputs.logits, self.model.card, self.parameters.top_k)
        if recorded:
            self.pending.record_answer(self.files[file].data, ranked[0], outputs, alone=len(self.files) == 1)
        fields = {"predictions": [vars(each) for each in ranked if not each.score < self.parameters.min_score]}
        return fields if outputs.unfamiliar is None else fields | {"unfamiliar": outputs.unfamiliar}

    def reply(self, fields: dict[str, Any], identified: bool = True) -> Response:
        content = self.model.identity | fields if identified else fields
        if self.ignored:
            content["ignored"] = self.ignored
        return Response(to_json(content, inf_nan_mode="null"), media_type="application/json")


async def read_request(
    request: Request,
    kind: type[P],
    parser: Callable[[bytes], bodies.Form] = bodies.one_image,
    model_name: str | None = None,
) -> ImageRequest[P]:
    """Read the images and the parameters, and charge the request to the model that its route or they name."""
    exchange = exchange_of(request)
    service, pending, body = exchange.service, exchange.pending, exchange.body
    form = parser(body) if bodies.is_raw(body) else await service.decoder.parse(parser, body)
    parameters, ignored = _read_parameters(kind, request.scope["query_string"], form.fields)
    model = pending.use_model(model_name or parameters.model)
    pending.charge_model(len(form.files))
    return ImageRequest(pending, form.files, parameters, ignored, service.decoder, model, pending.deadline)


@router.post("/invocations", response_model=schemas.Classified, openapi_extra=schemas.one_image(ClassifyParameters))
@router.post("/classify", response_model=schemas.Classified, openapi_extra=schemas.one_image(ClassifyParameters))
async def classify(request: Request) -> Response:
    """One image: the multipart field `file`, the raw body, or JSON with base64. /invocations is SageMaker's name."""
    asked = await read_request(request, ClassifyParameters, partial(bodies.one_image, batch_route="/classify/batch"))
    image = await asked.decode(asked.model.input)
    return asked.reply(asked.answer(await asked.infer(image.pixels)))


@router.post(
    "/classify/batch", response_model=schemas.BatchClassified, openapi_extra=schemas.several_images(ClassifyParameters)
)
async def classify_batch(request: Request) -> Response:
    """Several multipart `file` fields. Each gets its predictions or its own error, in order."""
    parser = partial(bodies.several_images, max_files=service_of(request).settings.files_per_request)
    asked = await read_request(request, ClassifyParameters, parser)
    return await classify_each(asked, "results")


async def classify_each(asked: ImageRequest[ClassifyParameters], key: str, identified: bool = True) -> Response:
    """The reply has an entry for each file under `key`."""
    model, decoder = asked.model, asked.decoder
    images = await decoder.decode([file.data for file in asked.files], model.input, asked.deadline)
    sound = [image.pixels for image in images if not isinstance(image, ImageError)]
    answers = iter(await model.infer(sound, asked.deadline))

    def write_reply() -> Response:
        results = []
        for number, (file, image) in enumerate(zip(asked.files, images, strict=True)):
            if isinstance(image, ImageError):
                results.append({"filename": file.filename, "error": file.error or str(image)})
            else:
                results.append({"filename": file.filename} | asked.answer(next(answers), number))
        return asked.reply({key: results}, identified)

    return await decoder.slow_threads.call(write_reply)  # it may list every class for hundreds of files


@router.post("/embed", response_model=schemas.Embedded, openapi_extra=schemas.one_image(Parameters))
async def embed(request: Request) -> Response:
    """The features that the model's classifier reads, for one image. 501 for a file that does not give them."""
    parser = partial(bodies.one_image, batch_route="/v2/models/NAME/infer, which has the output embedding")
    asked = await read_request(request, Parameters, parser)
    asked.model.loaded.require("embeddings")
    image = await asked.decode(asked.model.input)
    answer = await asked.infer(image.pixels)
    assert answer.embedding is not None
    return asked.reply({"embedding": answer.embedding.tolist()})


def _read_parameters(kind: type[P], query: bytes, fields: dict[str, Any]) -> tuple[P, list[str]]:
    """The parameters, and the names given that are not among them. The query wins over a field of the same name."""
    if not query and not fields:
        return _defaults(kind), []
    given = fields | dict(parse_qsl(query.decode(errors="replace"), keep_blank_values=True))
    known = kind.__pydantic_fields__
    # As text, so that JSON follows the query's rules: true is not the number 1.
    values = {name: str(given[name]) for name in known if given.get(name) not in (None, "")}
    try:
        parameters = kind.model_validate(values)
    except ValidationError as error:
        raise Refusal(400, in_one_line(error.errors())) from None
    ignored = [name for name in given if name not in known][:MAX_IGNORED]
    return parameters, [printable(name[:100]) for name in ignored]


@cache
def _defaults(kind: type[Parameters]) -> Any:
    return kind.model_validate({})
