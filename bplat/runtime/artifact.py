"""A model file of any of the three kinds, with its card."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from bplat.card import CARD_KEY, IMPORT_IT, Card, Export, from_known_keys, safetensors_header
from bplat.errors import BplatError

Kind = Literal["checkpoint", "onnx", "engine"]
PYTORCH_SIGNATURES = (b"PK\x03\x04", b"\x80\x02")  # a zip archive, or before torch 1.6 a pickle
REBUILD = "rebuild it on this machine with bplat engine --onnx FILE.onnx"


@dataclass(frozen=True)
class EngineOrigin:
    """What an engine is tied to. It lies beside the plan, with the card, in ENGINE.json."""

    library: str  # the module and its version
    gpu: str | None  # None if it was built without one
    max_batch: int
    sha256: str


@dataclass(frozen=True)
class Artifact:
    path: Path
    kind: Kind
    card: Card
    content: bytes = field(repr=False)  # as read, so that replacing the file cannot change a loaded model
    origin: EngineOrigin | None = None

    @property
    def export(self) -> Export:
        """Of an ONNX file or an engine."""
        assert self.card.export
        return self.card.export

    @cached_property
    def id(self) -> str:
        """The start of the file's SHA-256. The card's version is the same for every export of one checkpoint."""
        return hashlib.sha256(self.content).hexdigest()[:12]


def read_artifact(path: Path) -> Artifact:
    if not path.is_file():
        raise BplatError(f"{path} is a folder, not a model file" if path.is_dir() else f"no such model file: {path}")
    content = path.read_bytes()
    if path.suffix in (".engine", ".plan"):
        return _engine(path, content)
    if content.startswith(PYTORCH_SIGNATURES):
        raise BplatError(f"{path} is a PyTorch file, with no model card: {IMPORT_IT}")
    try:
        artifact = _checkpoint(path, content) if content[8:10] == b'{"' else _onnx(path, content)
    except ValueError as error:
        raise BplatError(f"{path} is damaged, or is not a checkpoint, an ONNX file or an engine") from error
    if artifact is None:
        raise BplatError(f"{path} has no model card: {IMPORT_IT}")
    return artifact


def sidecar(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def sidecar_text(card: Card, origin: EngineOrigin) -> str:
    return json.dumps({"engine": asdict(origin), "card": asdict(card)})


def _checkpoint(path: Path, content: bytes) -> Artifact | None:
    header = safetensors_header(content)
    text = header.pop("__metadata__", {}).get(CARD_KEY)
    if text is None:
        return None
    if any(tensor.get("dtype") in ("BF16", "F16") for tensor in header.values()):
        from bplat.model.checkpoint import parse_checkpoint, serialise

        model, card = parse_checkpoint(content, path)  # back in fp32, with a self-test of its own
        return Artifact(path, "checkpoint", card, serialise(model, card))
    return Artifact(path, "checkpoint", Card.from_json(text, path), content)


def _onnx(path: Path, content: bytes) -> Artifact | None:
    from bplat.runtime.onnx_file import read_card  # here, so that a checkpoint runs where only torch is installed

    card = read_card(content, path)
    return Artifact(path, "onnx", card, content) if card else None


def _engine(path: Path, content: bytes) -> Artifact:
    try:
        values = json.loads(sidecar(path).read_bytes())
        card = Card.from_json(json.dumps(values["card"]), sidecar(path))
        origin = from_known_keys(EngineOrigin, values["engine"])
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BplatError(f"the engine's card {sidecar(path)} is missing or damaged: {REBUILD}") from error
    if hashlib.sha256(content).hexdigest() != origin.sha256:
        raise BplatError(f"{path} is not the engine that {sidecar(path).name} describes: {REBUILD}")
    return Artifact(path, "engine", card, content, origin)
