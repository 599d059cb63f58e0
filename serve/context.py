"""What the middleware and the route of one request tell each other."""

from dataclasses import dataclass

from starlette.types import Scope

from bplat.serve.admission import Ticket
from bplat.serve.served_model import ServedModel
from bplat.serve.service import Service

SCOPE_KEY = "bplat"


@dataclass(slots=True)
class RequestContext:
    service: Service
    id: str
    path: str  # without the root path
    headers: dict[bytes, bytes]
    ticket: Ticket
    upload_seconds: float | None = None  # None until the whole body has arrived
    deadline: float = 0  # on time.monotonic's clock
    model: ServedModel | None = None

    def use_model(self, name: str | None) -> ServedModel:
        """It stays open until the request ends, even if a reload replaces it."""
        self.model = self.service.model(name)
        self.model.requests += 1
        return self.model

    def admit(self, images: int) -> None:
        """Charge the request to its model, or refuse it."""
        assert self.model
        self.ticket.assign(self.service.names.index(self.model.name), images)

    def release(self) -> None:
        self.ticket.release()
        if self.model:
            self.service.release(self.model)


def context_of(scope: Scope) -> RequestContext:
    return scope[SCOPE_KEY]
