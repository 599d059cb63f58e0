"""The parameters, the request forms and the replies, for the OpenAPI document. Routes write their JSON directly."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from bplat.explain.views import Evidence, Maps
from bplat.runtime.backend import Prediction

UNFAMILIAR = "Whether the image is unlike those that the model was trained on. Absent if the model cannot tell."


class Parameters(BaseModel, frozen=True):
    model: str | None = Field(None, description="One of the names in /models. By default, the first.")


class ClassifyParameters(Parameters, frozen=True):
    top_k: int = Field(5, ge=1, description="How many classes to return. It is cut to the class count.")
    min_score: float = Field(0, ge=0, le=1, allow_inf_nan=False, description="Leave out predictions below this score.")


class ExplainParameters(ClassifyParameters, frozen=True):
    view: Literal["maps", "evidence"] = Field("maps", description="Clusters and attention, or what supports a class.")
    label: str | None = Field(None, description="The class whose evidence is wanted. By default, the best.")
    layer: int | None = Field(None, ge=0, description="By default, three quarters of the way up.")
    head: int = Field(0, ge=0, description="Counts the cluster heads.")
    query: str = Field("0.5,0.5", description="X,Y in fractions of the upright image.")
    fitted: str | None = Field(
        None, description="LEFT,TOP,RIGHT,BOTTOM: the image is the model's input, and shows this box of the original."
    )


class Error(BaseModel):
    error: str


class Reply(BaseModel):
    model: str
    version: str = Field(description="A hash of the weights.")
    artifact: str = Field(description="A hash of the model's file, which tells its precisions apart.")
    trained: bool = Field(True, description="Present, and false, only for untrained weights.")
    ignored: list[str] = Field([], description="Parameters that were given and are not known. Absent if none.")


class Classified(Reply):
    predictions: list[Prediction]
    unfamiliar: bool | None = Field(None, description=UNFAMILIAR)


class Embedded(Reply):
    embedding: list[float]


class FileResult(BaseModel):
    filename: str
    predictions: list[Prediction] | None = None
    unfamiliar: bool | None = Field(None, description=UNFAMILIAR)
    error: str | None = None


class BatchClassified(Reply):
    results: list[FileResult]


class Predicted(BaseModel):
    predictions: list[FileResult]


class Explained(Classified):
    maps: Maps | None = Field(None, description="Absent with view=evidence.")
    evidence: Evidence | None = Field(None, description="Only with view=evidence.")


FILE = {"type": "string", "format": "binary"}
REFUSALS: dict[int | str, Any] = {"default": {"model": Error, "description": "An error, with its cause in words."}}


def request_body(forms: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {kind: {"schema": schema} for kind, schema in forms.items()}}}


def one_image(parameters: type[Parameters]) -> dict[str, Any]:
    forms = {
        "multipart/form-data": _object_with("file", FILE),
        "application/octet-stream": FILE,
        "application/json": _object_with("image", {"type": "string", "description": "Base64, or a data: URI."}),
    }
    return request_body(forms) | _query(parameters)


def several_images(parameters: type[Parameters]) -> dict[str, Any]:
    form = _object_with("file", {"type": "array", "items": FILE})
    return request_body({"multipart/form-data": form}) | _query(parameters)


def _object_with(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "required": [name], "properties": {name: schema}}


def _query(parameters: type[Parameters]) -> dict[str, Any]:
    listed = [
        {"name": name, "in": "query", "description": f"{schema['description']} May be a field too.", "schema": schema}
        for name, schema in parameters.model_json_schema()["properties"].items()
    ]
    return {"parameters": listed}
