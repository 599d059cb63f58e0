"""A model file of any of the three kinds, with its card."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from bplat.card import CARD_KEY, Card, safetensors_metadata
from bplat.errors import BplatError

Kind = Literal["checkpoint", "onnx", "engine"]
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


def read_artifact(path: Path) -> Artifact:
    if not path.is_file():
        raise BplatError(f"{path} is a folder, not a model file" if path.is_dir() else f"no such model file: {path}")
    content = path.read_bytes()
    if path.suffix in (".engine", ".plan"):
        return _engine(path, content)
    try:
        kind: Kind
        if content[8:10] == b'{"':
            kind, metadata = "checkpoint", safetensors_metadata(content)
        else:
            kind, metadata = "onnx", _onnx_metadata(content)
    except ValueError as error:
        raise BplatError(f"{path} is damaged, or is not a checkpoint, an ONNX file or an engine") from error
    if CARD_KEY not in metadata:
        raise BplatError(f"{path} has no model card: it is damaged, or was not written by bplat train or bplat export")
    card = Card.from_json(metadata[CARD_KEY], path)
    if kind == "onnx" and card.export is None:
        raise BplatError(f"{path} has a checkpoint's card: it was not written by bplat export")
    return Artifact(path, kind, card, content)


def sidecar(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def sidecar_text(card: Card, origin: EngineOrigin) -> str:
    return json.dumps({"engine": asdict(origin), "card": asdict(card)})


def _onnx_metadata(content: bytes) -> dict[str, str]:
    import onnx  # here, so that a checkpoint runs where only torch is installed
    from google.protobuf.message import DecodeError

    try:
        return {entry.key: entry.value for entry in onnx.load_from_string(content).metadata_props}
    except DecodeError as error:
        raise ValueError from error


def _engine(path: Path, content: bytes) -> Artifact:
    try:
        values = json.loads(sidecar(path).read_bytes())
        card, origin = Card.from_json(json.dumps(values["card"]), sidecar(path)), EngineOrigin(**values["engine"])
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise BplatError(f"the engine's card {sidecar(path)} is missing or damaged: {REBUILD}") from error
    if hashlib.sha256(content).hexdigest() != origin.sha256:
        raise BplatError(f"{path} is not the engine that {sidecar(path).name} describes: {REBUILD}")
    return Artifact(path, "engine", card, content, origin)
