"""The one bound on the work in hand, in images and in bytes. Used only from the event loop."""

from dataclasses import dataclass

from bplat.serve.errors import Refusal


@dataclass
class Admission:
    max_images: int
    max_bytes: int
    images: int = 0
    bytes: int = 0

    def require_room(self, images: int = 0, size: int = 0) -> None:
        if self.images + images > self.max_images or self.bytes + size > self.max_bytes:
            raise Refusal(429, "the service is full: try again shortly")


class Ticket:
    """One request's share. Bytes are charged as they arrive, so a stalled upload holds only what it has sent."""

    def __init__(self, admission: Admission) -> None:
        self._admission, self._images, self._bytes = admission, 0, 0

    def take(self, images: int = 0, size: int = 0) -> None:
        self._admission.require_room(images, size)
        self._move(images, size)

    def release(self) -> None:
        self._move(-self._images, -self._bytes)

    def _move(self, images: int, size: int) -> None:
        self._images += images
        self._bytes += size
        self._admission.images += images
        self._admission.bytes += size
