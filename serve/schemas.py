"""The replies and request forms, for the OpenAPI document. Routes write their JSON directly."""

from typing import Any

from pydantic import BaseModel, Field

from bplat.explain.maps import Maps
from bplat.runtime.predictions import Prediction


class Error(BaseModel):
    error: str


class Identity(BaseModel):
    model: str
    version: str = Field(description="A hash of the weights.")
    trained: bool = Field(True, description="Present, and false, only for untrained weights.")


class Classified(Identity):
    predictions: list[Prediction]


class FileResult(BaseModel):
    filename: str
    predictions: list[Prediction] | None = None
    error: str | None = None


class BatchClassified(Identity):
    results: list[FileResult]


class Explained(Classified):
    maps: Maps


FILE = {"type": "string", "format": "binary"}
MEANINGS: dict[int | str, str] = {
    400: "A damaged image, an empty body or a bad parameter.",
    401: "A missing or wrong API key.",
    408: "The upload was too slow.",
    413: "Past a limit.",
    415: "Not an image in an accepted format.",
    429: "The service is full: see Retry-After.",
    503: "The GPU failed.",
    504: "Past the deadline.",
    "default": "Any other error.",
}
REFUSALS = {status: {"model": Error, "description": meaning} for status, meaning in MEANINGS.items()}


def request_body(forms: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {kind: {"schema": schema} for kind, schema in forms.items()}}}


def _with(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "required": [name], "properties": {name: schema}}


ONE_IMAGE = request_body(
    {
        "multipart/form-data": _with("file", FILE),
        "application/octet-stream": FILE,
        "application/json": _with("image", {"type": "string", "description": "Base64, or a data: URI."}),
    }
)
MANY_IMAGES = request_body({"multipart/form-data": _with("file", {"type": "array", "items": FILE})})
