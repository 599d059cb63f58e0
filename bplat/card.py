"""The model card: all that is needed to use weights rightly. It travels inside each artifact as JSON."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

from bplat.errors import BplatError

CARD_KEY = "bplat.card"
FORMAT_VERSION = 1

Resize = Literal["squash", "pad", "crop"]
Precision = Literal["fp32", "fp16", "int8"]


@dataclass(frozen=True)
class Training:
    """What the weights were trained on, and what they scored there."""

    data: str
    images: int
    epochs: int
    recipe: dict[str, Any]
    fingerprint: str  # of the training split's files, so that scoring them is recognised
    held_out: list[str] = field(default_factory=list)  # digests of the files set aside for validation
    accuracy: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class SelfTest:
    """Eager PyTorch's logits on the drawn images with these seeds."""

    seeds: list[int]
    logits: list[list[float]]


@dataclass(frozen=True)
class Probe:
    """Where one layer's routing can be read in the ONNX graph. Shapes: K clusters of w tokens, H cluster heads."""

    picks: str  # int64 [batch, 2 (queries, keys), H, K, w]
    attention: str  # float [batch, H, K, w, w]


@dataclass(frozen=True)
class Export:
    precision: Precision
    batch_size: int | None  # None: any
    probes: list[Probe] = field(default_factory=list)


@dataclass(frozen=True)
class Card:
    name: str
    architecture: str  # a timm name
    arguments: dict[str, Any]  # for timm.create_model, beside num_classes
    size: int  # the input is size x size
    resize: Resize
    mean: list[float]
    std: list[float]
    classes: list[str]
    trained: bool
    version: str = ""  # a hash of the weights
    training: Training | None = None
    self_test: SelfTest | None = None
    export: Export | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        if self.resize not in get_args(Resize):
            raise ValueError(f"unknown resize mode {self.resize!r}")
        if not isinstance(self.size, int) or self.size < 1:
            raise ValueError(f"the input size is {self.size!r}")
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise ValueError("mean and std need three values each, and std must be positive")
        if not self.classes or not all(isinstance(name, str) for name in self.classes):
            raise ValueError("classes must be a list of names")
        if self.export and self.export.precision not in get_args(Precision):
            raise ValueError(f"unknown precision {self.export.precision!r}")

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes, source: object) -> "Card":
        try:
            values = json.loads(text)
            if values["format_version"] > FORMAT_VERSION:
                raise BplatError(f"{source} has card format {values['format_version']}: upgrade bplat to open it")
            if training := values.get("training"):
                values["training"] = Training(**training)
            if self_test := values.get("self_test"):
                values["self_test"] = SelfTest(**self_test)
            if export := values.get("export"):
                values["export"] = Export(**export | {"probes": [Probe(**probe) for probe in export["probes"]]})
            return cls(**values)
        except (ValueError, TypeError, KeyError) as error:
            raise BplatError(f"{source} has a damaged model card: {error}") from error


def safetensors_metadata(content: bytes) -> dict[str, str]:
    """The file starts with a length and a JSON header. The library reads this part only from a path."""
    return json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__", {})
