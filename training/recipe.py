"""The recipes, and how a user changes one."""

import difflib
import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from bplat.errors import BplatError, failing_as

TAUGHT_IMAGES = 125_000  # that a student is shown, counting repeats, if its usual epochs would show it fewer
MOST_TAUGHT_EPOCHS = 100
INHERITED_IMAGES, INHERITED_EPOCHS = 5400, 4  # the least of each


@dataclass(frozen=True)
class Recipe:
    """The defaults are `fast` on a data set of CIFAR's size."""

    epochs: int = 30
    batch_size: int = 128  # over all processes
    optimizer: Literal["muon", "adamw", "relative"] = "muon"  # "relative" is for an inherited BPLAT
    lr: float = 3e-3
    min_lr: float = 0.0
    weight_decay: float = 0.2
    beta2: float = 0.99
    schedule: Literal["linear", "cosine"] = "linear"
    warmup_epochs: float = 0.5
    smoothing: float = 0.1
    drop_path: float = 0.0
    centroid_loss: float = 1e-4
    centroid_decay: float = 0.999
    centroid_warmup: bool = True
    augment: Literal["light", "deit"] = "light"
    square_first: bool = True  # deit: make an image square as the served model does, before anything else
    flip: bool = True
    shift: float = 0.1  # the largest move, as a share of the side
    color: float = 0.1  # light: how far brightness, contrast and saturation vary; deit: 0 drops the colour operations
    erase: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0
    repeats: int = 1
    balance: bool = True  # sample classes equally when their sizes differ
    keep: Literal["best", "last"] = "best"  # "last" also holds out no images
    amp: Literal["auto", "on", "off"] = "auto"
    compile: Literal["auto", "on", "off"] = "auto"
    freeze: bool = False  # fit only the classifier
    classifier_first: bool = False  # fit it before the first step, so that a random one cannot distort the backbone
    freeze_statistics: bool = False  # BatchNorm keeps those that it came with
    crop: float = 0.55  # with a teacher or a parent, in place of `shift`: the smallest crop, as a share of the side
    map_loss: float = 4.0  # with a teacher or a parent: the weight of matching its features
    forced_steps: int = 100  # with a parent: the steps over which the student is weaned off the parent's stream
    model: dict[str, Any] = field(default_factory=dict)  # arguments of the architecture

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            fine, wanted = _check(setting.name, setting.type, value)
            if not fine:
                raise BplatError(f"the recipe's {setting.name} must be {wanted}, not {value!r}")


def _check(name: str, kind: object, value: Any) -> tuple[bool, str]:
    if get_origin(kind) is Literal:
        return value in get_args(kind), " or ".join(get_args(kind))
    if name == "crop":
        return type(value) in (int, float) and 0 < value <= 1, "a number in (0, 1]"
    if kind is float:
        below = 1 if name in ("beta2", "smoothing", "drop_path", "centroid_decay", "shift", "color") else math.inf
        return type(value) in (int, float) and 0 <= value < below, f"a number in [0, {below})"
    if kind is int:
        least = 2 if name == "batch_size" else 1
        return type(value) is int and value >= least, f"a whole number of at least {least}"
    return (type(value) is bool, "true or false") if kind is bool else (type(value) is dict, "a table")


def fast(images: int) -> Recipe:
    """A small data set gets smaller batches and more epochs, or it would see too few steps."""
    return Recipe(epochs=40, batch_size=32, warmup_epochs=2.0) if images < 5000 else Recipe()


def fine_tuned(images: int) -> Recipe:
    recipe = fast(images)
    return replace(recipe, epochs=recipe.epochs // 2, lr=recipe.lr / 3, weight_decay=0.05)


def published(images: int, lr: float) -> Recipe:
    """For weights that learnt from millions of images, and must not lose that to a few hundred.

    On a CPU, Muon's iteration on such a model's wide layers would cost more than the gradients do.
    """
    return replace(fine_tuned(images), optimizer="adamw", lr=lr, freeze_statistics=True)


def inherited(images: int) -> Recipe:
    """Small batches, since each image brings thousands of targets. A small folder is gone through more often."""
    batch_size = 16 if images < 5000 else 32
    return Recipe(
        epochs=min(max(INHERITED_EPOCHS, INHERITED_IMAGES // images), MOST_TAUGHT_EPOCHS),
        batch_size=batch_size,
        optimizer="relative",
        lr=0.007,
        weight_decay=0.0,
        warmup_epochs=round(min(1.0, 5 * batch_size / images), 4),
        smoothing=0.05,
        keep="last",
        freeze_statistics=True,
        map_loss=10.0,
    )


def frozen() -> Recipe:
    """The backbone sees each image once, as it is."""
    return Recipe(epochs=1, freeze=True, flip=False, shift=0.0, color=0.0)


def taught(recipe: Recipe, images: int) -> Recipe:
    """A student does not overfit as a lone network does, so it trains for longer and keeps its last epoch."""
    epochs = max(recipe.epochs, min(TAUGHT_IMAGES // images, MOST_TAUGHT_EPOCHS))
    return replace(recipe, epochs=epochs, keep="last")


def paper(variant: str | None, batch_size: int | None) -> Recipe:
    batch_size = batch_size or {"s": 128, "b": 64}.get(variant or "", 256)
    return Recipe(
        epochs=300,
        batch_size=batch_size,
        optimizer="adamw",
        lr=5e-4 * batch_size / 256,
        min_lr=1e-5,
        weight_decay=0.05,
        schedule="cosine",
        warmup_epochs=5.0,
        drop_path=0.1,
        centroid_warmup=False,
        augment="deit",
        shift=0.125,
        erase=0.25,
        mixup=0.8,
        cutmix=1.0,
        repeats=3,
        balance=False,
        keep="last",
    )


def read_overrides(config: Path | None, settings: Mapping[str, Any] | Sequence[str]) -> dict[str, Any]:
    """A TOML file's values, and over them those of each `--set KEY=VALUE`."""
    values: dict[str, Any] = {}
    if config:
        with failing_as(f"{config} is not a UTF-8 TOML file", tomllib.TOMLDecodeError, UnicodeDecodeError):
            values = tomllib.loads(config.read_text(encoding="utf-8-sig"))
    for key, value in settings.items() if isinstance(settings, Mapping) else map(parse_setting, settings):
        if key.startswith("model."):
            values["model"] = values.get("model", {}) | {key.removeprefix("model."): value}
        else:
            values[key] = value

    values = {key.replace("-", "_"): value for key, value in values.items()}
    for key in ("amp", "compile"):
        if isinstance(values.get(key), bool):
            values[key] = "on" if values[key] else "off"
    known = [setting.name for setting in fields(Recipe)]
    for key in values:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            advice = f"did you mean {close[0]}?" if close else "docs/training.md lists them"
            raise BplatError(f"a recipe has no setting {key!r}: {advice}")
    Recipe(**values)  # a bad value is refused before the data is read
    return values


def parse_setting(setting: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals:
        raise BplatError(f"--set takes KEY=VALUE, not {setting!r}")
    if text.lower() in ("true", "false"):
        return key, text.lower() == "true"
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return key, text
