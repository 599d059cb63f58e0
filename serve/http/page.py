"""The web page and the API's viewer. Their links are relative and their files local, so they work anywhere."""

from functools import partial
from importlib.resources import files
from pathlib import Path

import fastapi_swagger
from fastapi import APIRouter, Request
from fastapi.openapi.docs import get_swagger_ui_html
from PIL import Image
from starlette.responses import FileResponse, Response

from bplat.card import Geometry
from bplat.images.data_uri import image_uri
from bplat.images.fit import Box, field_of_view
from bplat.runtime.backend import Pixels
from bplat.serve.http.routes import read_request
from bplat.serve.http.schemas import ClassifyParameters
from bplat.serve.scheduling.decoder import Target

PAGE = Path(__file__).parents[1] / "page"
PAGE_POLICY = "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'"
SWAGGER_UI = Path(fastapi_swagger.__file__).with_name("resources")
SAMPLE = files("bplat.export") / "photos/chelsea.jpg"
PREVIEW_SIZE = 512  # the longer side, at most
THUMBNAIL_SIZE = 80

router = APIRouter(include_in_schema=False)


@router.get("/")
async def page() -> Response:
    return FileResponse(PAGE / "index.html", headers={"Content-Security-Policy": PAGE_POLICY})


@router.get("/page/sample.jpg")
async def sample() -> Response:
    return Response(SAMPLE.read_bytes(), media_type="image/jpeg")


@router.get("/docs")
async def docs() -> Response:
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="bplat API",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="docs/favicon-32x32.png",
    )


class PreviewParameters(ClassifyParameters, frozen=True):
    thumbnail: bool = False  # for a row that is closed
    repeated: bool = False  # the page has had this answer before, so it is not counted or kept again


@router.post("/preview")
async def preview(request: Request) -> Response:
    """What /classify gives, and an `image` for the page to show, since a browser cannot read every format.

    Unless that is a thumbnail, there is also the model's `input`, which the page sends to /explain in the file's place.
    """
    asked = await read_request(request, PreviewParameters)
    model, parameters, threads = asked.model, asked.parameters, asked.decoder.slow_threads
    fitted = await asked.decode(model.input)
    images: dict[str, object]
    if parameters.thumbnail:
        images = {"image": await threads.call(partial(_thumbnail_uri, fitted.pixels))}
    else:  # decoded afresh, since a file is decoded at a scale that depends on its target
        draw = partial(draw_preview, geometry=model.card.geometry)
        image, view = await asked.decode(Target(PREVIEW_SIZE // 2, draw, model.metrics.decode))
        png = await threads.call(partial(image_uri, Image.fromarray(fitted.pixels), "PNG"))
        images = {"image": image, "view": view, "input": {"image": png, "view": fitted.view}}
    return asked.reply(asked.answer(await asked.infer(fitted.pixels), recorded=not parameters.repeated) | images)


def draw_preview(upright: Image.Image, geometry: Geometry) -> tuple[str, Box]:
    """A data: URI, undistorted and without the model's padding, and the fractions of the image that it covers."""
    width, height = upright.size
    left, top, right, bottom = (min(max(edge, 0.0), 1.0) for edge in field_of_view(width, height, geometry))
    seen_width, seen_height = (right - left) * width, (bottom - top) * height
    scale = min(1, PREVIEW_SIZE / max(seen_width, seen_height))
    size = max(1, round(seen_width * scale)), max(1, round(seen_height * scale))
    seen = upright.resize(size, Image.Resampling.BICUBIC, (left * width, top * height, right * width, bottom * height))
    return image_uri(seen), (left, top, right, bottom)


def _thumbnail_uri(pixels: Pixels) -> str:
    return image_uri(Image.fromarray(pixels).resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE)), quality=80)
