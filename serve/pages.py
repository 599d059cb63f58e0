"""The web page and the API's viewer. Their links are relative and their files local, so they work anywhere."""

from importlib.resources import files
from pathlib import Path

import fastapi_swagger
from fastapi import FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.responses import FileResponse, Response
from starlette.staticfiles import StaticFiles

PAGE = Path(__file__).with_name("page")
PAGE_POLICY = "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'"
SWAGGER_UI = Path(fastapi_swagger.__file__).with_name("resources")
SAMPLE = files("bplat.export") / "photos/chelsea.jpg"


def add_pages(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(PAGE / "index.html", headers={"Content-Security-Policy": PAGE_POLICY})

    @app.get("/page/sample.jpg", include_in_schema=False)
    async def sample() -> Response:
        return Response(SAMPLE.read_bytes(), media_type="image/jpeg")

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title="bplat API",
            swagger_js_url="docs/swagger-ui-bundle.js",
            swagger_css_url="docs/swagger-ui.css",
            swagger_favicon_url="docs/favicon-32x32.png",
        )

    app.mount("/page", StaticFiles(directory=PAGE))
    app.mount("/docs", StaticFiles(directory=SWAGGER_UI))
