"""A request's parameters, which may stand in its query or beside its image, as form or JSON fields."""

from functools import cache
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from pydantic import BaseModel, Field, ValidationError

from bplat.progress import printable
from bplat.serve.errors import Refusal

MAX_IGNORED = 64  # names listed in a reply


class Parameters(BaseModel, frozen=True):
    model: str | None = Field(None, description="One of the names in /models. By default, the first.")


class ClassifyParameters(Parameters, frozen=True):
    top_k: int = Field(5, ge=1, description="How many classes to return. It is cut to the class count.")
    min_score: float = Field(0, ge=0, le=1, allow_inf_nan=False, description="Leave out predictions below this score.")


class ExplainParameters(ClassifyParameters, frozen=True):
    layer: int | None = Field(None, ge=0, description="By default, three quarters of the way up.")
    head: int = Field(0, ge=0, description="Counts the cluster heads.")
    query: str = Field("0.5,0.5", description="X,Y in fractions of the upright image.")


P = TypeVar("P", bound=Parameters)


def read_parameters(kind: type[P], query: bytes, fields: dict[str, Any]) -> tuple[P, list[str]]:
    """The parameters, and the names given that are not among them. The query wins over a field of the same name."""
    if not (query or fields):
        return _defaults(kind), []
    given = fields | dict(parse_qsl(query.decode(errors="replace"), keep_blank_values=True))
    known = kind.__pydantic_fields__
    # As text, so that JSON follows the query's rules: true is not the number 1.
    values = {name: str(given[name]) for name in known if given.get(name) not in (None, "")}
    try:
        parameters = kind.model_validate(values)
    except ValidationError as error:
        raise Refusal(400, "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())) from None
    ignored = [name for name in given if name not in known][:MAX_IGNORED]
    return parameters, [printable(name[:100]) for name in ignored]


@cache
def _defaults(kind: type[P]) -> P:
    return kind.model_validate({})
