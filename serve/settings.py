"""Everything that an operator can set. `bplat serve` has a flag and an environment variable for each."""

from dataclasses import dataclass, field
from pathlib import Path

from bplat.errors import BplatError

MIB = 2**20


@dataclass(frozen=True)
class Settings:
    model: Path | None = None
    name: str | None = None
    backend: str = "auto"
    device: str = "auto"
    precision: str = "auto"
    threads: int | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    max_batch: int = 32
    max_pending_images: int = 512
    max_pending_mib: int = 256
    max_body_mib: int = 32
    max_megapixels: float = 120
    max_files: int = 256
    decode_mib: int = 1024
    upload_seconds: float = 30
    deadline_seconds: float = 30
    drain_seconds: float = 0
    api_key: tuple[str, ...] = field(default=(), repr=False)
    public_metrics: bool = False
    cors_origin: tuple[str, ...] = ()
    access_log: bool = True

    def __post_init__(self) -> None:
        if self.name is not None and (not self.name or "/" in self.name):
            raise BplatError("--name stands in URLs: it cannot be empty or contain a slash")
        if not all(key and key.isascii() and key.isprintable() and " " not in key for key in self.api_key):
            raise BplatError("an API key must be printable ASCII, with no spaces, and not empty")
        if self.max_body_mib > self.max_pending_mib:
            raise BplatError("--max-body-mib is above --max-pending-mib, so the largest bodies could never get in")

    @property
    def files_per_request(self) -> int:
        return min(self.max_files, self.max_pending_images)


def parse_port(text: str) -> int:
    if text.startswith("tcp://"):  # Kubernetes sets BPLAT_PORT so for a Service named bplat
        return Settings.port
    if not (text.isascii() and text.isdigit() and int(text) < 2**16):
        raise BplatError(f"the port must be a number from 0 to 65535, not {text!r}")
    return int(text)
