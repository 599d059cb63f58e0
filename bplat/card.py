"""The model card: all that is needed to use weights rightly. It travels inside each artifact as JSON."""

import json
import math
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from types import UnionType
from typing import Any, Literal, cast, get_args, get_origin

from bplat.errors import BplatError, failing_as

CARD_KEY = "bplat.card"
IMPORT_IT = "a model that was trained elsewhere needs bplat import first"  # for a file that has no card
# A reader ignores keys that it does not know, so a card takes the lowest version whose readers get its answers right.
# Version 2 added the crop's share, the interpolation and the rounding.
FORMAT_VERSION = 2
FILTER_SUFFIX = " with antialiasing"  # as in Pillow's Image.resize

Resize = Literal["squash", "pad", "crop"]
Interpolation = Literal["bicubic", "bilinear"]
# "none" crops at fractions of a pixel. The others resize to whole pixels, and then differ in where they cut an odd
# margin: torchvision and timm round half of it to the nearest even pixel, and transformers rounds it down.
Rounding = Literal["none", "nearest", "down"]
Precision = Literal["fp32", "fp16", "int8"]


@dataclass(frozen=True)
class Geometry:
    """How an image of any shape becomes a model's input of size x size pixels."""

    size: int
    resize: Resize = "squash"
    crop_pct: float | None = None  # the share that is kept: of the shorter side in "crop", of both in "squash"
    interpolation: Interpolation = "bicubic"
    rounding: Rounding = "none"
    # Shrinking a large photograph first, in the decoder, is quicker. Other libraries do not, and for a model of theirs
    # a margin of 2 moved scores by 0.01.
    margin: int = 2  # that first step leaves the shorter side at least this many times `size`

    def __post_init__(self) -> None:
        if not isinstance(self.size, int) or self.size < 1:
            raise ValueError(f"the input size is {self.size!r}")
        if not isinstance(self.margin, int) or self.margin < 2:
            raise ValueError(f"the margin of resizing is {self.margin!r}")
        if self.resize not in get_args(Resize):
            raise ValueError(f"unknown resize mode {self.resize!r}")
        if not 0.5 <= self.kept_share <= 1:
            raise ValueError(f"the crop's share is {self.crop_pct!r}, and must be at least 0.5 and at most 1")
        if self.resize == "pad" and (self.crop_pct is not None or self.rounding != "none"):
            raise ValueError("pad keeps the whole image, so it takes no crop")
        if self.interpolation not in get_args(Interpolation):
            raise ValueError(f"unknown interpolation {self.interpolation!r}")
        if self.rounding not in get_args(Rounding):
            raise ValueError(f"unknown rounding {self.rounding!r}")

    @property
    def needed_side(self) -> int:
        """The size to give `open_image` and `as_seen`, which leave twice that."""
        return self.size * self.margin // 2

    @property
    def kept_share(self) -> float:
        """`crop_pct`, or by default ImageNet's 0.875 in a crop and the whole image otherwise."""
        if self.crop_pct is not None:
            return self.crop_pct
        return 0.875 if self.resize == "crop" else 1.0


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
    seen: str | None = None  # the images that these weights, their ancestors or their teacher trained on, if known
    teacher: str | None = None
    labels_hash: str | None = None  # of which file has which label, so that a resumed run notices a change
    groups: int | None = None  # of related images among the training images; None if the run did not look for them
    seen_hashes: str = ""  # perceptual hashes of the images in `seen`, which recognise them when saved again
    held_out_hashes: str = ""  # the same for `held_out`


@dataclass(frozen=True)
class SelfTest:
    """Eager PyTorch's logits on the drawn images with these seeds."""

    seeds: list[int]
    logits: list[list[float]]


@dataclass(frozen=True)
class Tolerance:
    """How far a sound run may lie from its reference: see bplat/runtime/tolerance.py.

    Each pair holds the largest difference of a logit, and the embedding's error as a share of its length.
    """

    median: list[float]  # over the images
    worst: list[float]


@dataclass(frozen=True)
class PhotoTest:
    """What a backend must answer for the lossless crops of photographs with these seeds, and how closely."""

    seeds: list[int]
    logits: list[list[float]]
    embeddings: list[list[float]] | None
    tolerance: Tolerance


@dataclass(frozen=True)
class Probe:
    """Where one layer's routing can be read in the ONNX graph. Shapes: K clusters of w tokens, H cluster heads."""

    picks: str  # int64 [batch, 2 (queries, keys), H, K, w]
    attention: str  # float [batch, H, K, w, w]


@dataclass(frozen=True)
class BlockPlaces:
    """The tensors of one block in the ONNX graph, by meaning, for the CPU kernels. Empty where it has none."""

    attention_norm: str
    attention: str  # all heads, plus the position encoding
    ffn_norm: str
    activation: str
    queries_and_keys: str = ""
    position_convolution: str = ""
    mix_convolution: str = ""
    mix: str = ""  # the activation, plus the GELU of its convolution
    output_norm: str = ""
    window_scores: str = ""  # with their bias added
    window_values: str = ""
    sphere: str = ""  # the cluster heads' normalised queries and keys
    cosines: str = ""
    cluster_scores: str = ""  # with the tie-break subtracted
    picks: str = ""
    cluster_bias: str = ""


@dataclass(frozen=True)
class Embedding:
    """Where the classifier's input lies in the ONNX graph."""

    tensor: str  # float32 [batch, width]
    width: int
    is_output: bool = False


@dataclass(frozen=True)
class Export:
    precision: Precision
    batch_size: int | None  # None: any
    probes: list[Probe] = field(default_factory=list)
    blocks: list[BlockPlaces] | None = None
    embedding: Embedding | None = None
    self_test: PhotoTest | None = None
    # A file without one is tested on the card's drawn images, as these two say.
    self_test_logits: list[list[float]] | None = None  # int8's own, which a backend must give in place of eager's
    self_test_bound: float | None = None  # on the median difference


@dataclass(frozen=True)
class Familiarity:
    """What tells an image from the training images: see bplat/runtime/familiarity.py."""

    bound: float  # an image at a greater distance is unfamiliar
    tensors: str  # base64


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
    format_version: int = field(init=False)
    resize_filter: str = "bicubic" + FILTER_SUFFIX
    crop_pct: float | None = None  # this, the next two, `size`, `resize` and `resize_filter` make up `geometry`
    rounding: Rounding = "none"
    resize_margin: int = 2
    temperature: float | None = None  # scores are the softmax of the logits over this
    familiarity: Familiarity | None = None

    def __post_init__(self) -> None:
        is_plain = self.geometry == Geometry(self.size, self.resize, margin=self.resize_margin)
        object.__setattr__(self, "format_version", 1 if is_plain else 2)
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise ValueError("mean and std need three values each, and std must be positive")
        if not self.classes or not all(isinstance(name, str) for name in self.classes):
            raise ValueError("classes must be a list of names")
        if self.temperature is not None and not 0 < self.temperature < math.inf:
            raise ValueError(f"the temperature is {self.temperature!r}")
        if self.export and self.export.precision not in get_args(Precision):
            raise ValueError(f"unknown precision {self.export.precision!r}")

    @property
    def variant(self) -> str | None:
        return variant_of(self.architecture)

    @property
    def has_clusters(self) -> bool:
        return bool(self.variant and self.arguments.get("cluster_heads", self.arguments.get("heads", 2) // 2))

    @cached_property
    def geometry(self) -> Geometry:
        interpolation = cast(Interpolation, self.resize_filter.removesuffix(FILTER_SUFFIX))
        return Geometry(self.size, self.resize, self.crop_pct, interpolation, self.rounding, self.resize_margin)

    def with_geometry(self, geometry: Geometry) -> "Card":
        return replace(
            self,
            size=geometry.size,
            resize=geometry.resize,
            crop_pct=geometry.crop_pct,
            resize_filter=geometry.interpolation + FILTER_SUFFIX,
            rounding=geometry.rounding,
            resize_margin=geometry.margin,
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes, source: object) -> "Card":
        with failing_as(f"{source} has a damaged model card", ValueError, TypeError, KeyError, AttributeError):
            values = json.loads(text)
            if values["format_version"] > FORMAT_VERSION:
                raise BplatError(f"{source} has card format {values['format_version']}: upgrade bplat to open it")
            return from_known_keys(cls, values)


def variant_of(architecture: str) -> str | None:
    """A BPLAT's size, such as "s". Any other architecture has none."""
    return architecture.removeprefix("bplat_") if architecture.startswith("bplat_") else None


def from_known_keys(kind: Any, value: Any) -> Any:
    """A dataclass from JSON, to which a later release may have added keys. Those within it are read in the same way."""
    if is_dataclass(kind) and value is not None:
        known = {entry.name: entry.type for entry in fields(kind) if entry.init}
        return kind(**{key: from_known_keys(known[key], item) for key, item in value.items() if key in known})  # type: ignore[operator]
    if get_origin(kind) is UnionType:  # something or None
        return from_known_keys(get_args(kind)[0], value)
    if get_origin(kind) is list and is_dataclass(get_args(kind)[0]) and value is not None:
        return [from_known_keys(get_args(kind)[0], item) for item in value]
    return value


def safetensors_header(content: bytes) -> dict[str, Any]:
    """The file starts with a length and a JSON header. The library reads this part only from a path."""
    return json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
