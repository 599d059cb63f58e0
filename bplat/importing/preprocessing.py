"""What a foreign network expects of its input: stated by flags or a configuration, or measured from a pipeline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import product
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bplat.card import Geometry, Interpolation, Resize, Rounding
from bplat.errors import BplatError, failing_as
from bplat.images.fit import fit
from bplat.runtime.backend import Pixels

Inputs = NDArray[np.float32]  # [images, channels, size, size], as the foreign network takes them
Pipeline = Callable[[Image.Image], Any]  # from an RGB image to a tensor or an array, channels first or last
Numbers = str | float | Sequence[float]
Taken = dict[str, tuple[Any, str]]  # each setting's value, and where it came from

MARGIN = 6  # at 224 px, a photograph of 12 megapixels is still decoded at half scale
MODES: list[Resize] = ["squash", "crop"]
ROUNDINGS: list[Rounding] = ["nearest", "down"]
LUMA = [0.299, 0.587, 0.114]  # how Pillow, OpenCV and torchvision all make grey


@dataclass(frozen=True)
class Preprocessing:
    """The fields are named after the flags. None means "not stated"."""

    img_size: int | None = None
    resize: Resize | None = None
    crop_pct: float | None = None
    interpolation: Interpolation | None = None
    mean: list[float] | None = None  # in RGB order, for pixels from 0 to 1
    std: list[float] | None = None
    bgr: bool | None = None
    rounding: Rounding | None = None

    def stated(self, origin: str) -> Taken:
        return {name: (value, origin) for name, value in vars(self).items() if value is not None}

    def missing_flags(self) -> list[str]:
        needed = ["img_size", "resize", "crop_pct", "interpolation", "mean", "std"]
        if self.resize in ("squash", "pad"):
            needed.remove("crop_pct")
        return [f"--{name.replace('_', '-')}" for name in needed if getattr(self, name) is None]

    def geometry(self) -> Geometry:
        """A crop is cut at whole pixels, by default as torchvision and timm cut it."""
        assert self.img_size is not None and self.resize and self.interpolation
        whole = Geometry(self.img_size, self.resize, interpolation=self.interpolation, margin=MARGIN)
        if self.resize != "crop" and self.crop_pct in (None, 1):
            return whole
        return replace(whole, crop_pct=self.crop_pct, rounding=self.rounding or "nearest")

    def colour_matrix(self, channels: int) -> NDArray[np.float32]:
        """[channels, 3]: each of the network's input channels as a mix of normalised red, green and blue."""
        if channels == 3:
            return np.eye(3, dtype=np.float32)[[2, 1, 0] if self.bgr else [0, 1, 2]]
        if self.bgr or len(set(self.mean or ())) > 1 or len(set(self.std or ())) > 1:
            raise BplatError("the network takes grey images: give --mean and --std one value each, and no --bgr")
        return np.array([LUMA], np.float32)

    def normalise(self, pixels: Pixels, channels: int) -> Inputs:
        mean, std = (np.array(values, np.float32)[:, None, None] for values in (self.mean, self.std))
        rgb = (pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C") / 255 - mean) / std
        return np.einsum("ic,nchw->nihw", self.colour_matrix(channels), rgb)


def parse_number(flag: str, given: str | float | None) -> float | None:
    """Text may be a fraction, such as 224/232 or 123.68/255."""
    if given is None:
        return None
    numerator, _, denominator = str(given).partition("/")
    try:
        return float(Fraction(numerator) / Fraction(denominator or 1))
    except (ValueError, ZeroDivisionError):
        raise BplatError(f"{flag} takes numbers, such as 0.875 or 224/256, not {given!r}") from None


def parse_numbers(flag: str, given: Numbers | None) -> list[float] | None:
    """A mean or a std, as three values."""
    if given is None:
        return None
    parts = given.strip("()[]").split(",") if isinstance(given, str) else np.ravel(given).tolist()
    values = [parse_number(flag, part) or 0.0 for part in parts]
    if len(values) not in (1, 3):
        raise BplatError(f"{flag} takes three numbers as R,G,B, or one for all, not {given!r}")
    if max(values) > 1:
        raise BplatError(f"{flag} is for pixels from 0 to 1: write {max(values):g} as {max(values):g}/255")
    return values * (3 // len(values))


def run_pipeline(pipeline: Pipeline, images: Sequence[Image.Image]) -> Inputs:
    # It is the user's code, or a library's.
    with failing_as("the source's preprocessing gives no input of one size", Exception):
        outputs = np.stack([np.asarray(pipeline(image), np.float32).squeeze() for image in images])
    if outputs.ndim == 3:
        outputs = outputs[:, None]
    elif outputs.ndim == 4 and outputs.shape[3] == 3:
        outputs = outputs.transpose(0, 3, 1, 2)
    if outputs.ndim != 4 or outputs.shape[1] not in (1, 3) or outputs.shape[2] != outputs.shape[3]:
        raise BplatError(f"the source's preprocessing gives {list(outputs.shape[1:])}, not a square RGB or grey image")
    return np.ascontiguousarray(outputs)


def measure(pipeline: Pipeline, photographs: Sequence[Image.Image]) -> Preprocessing:
    """The settings that come closest to what a pipeline does. The proof then says whether they are close enough.

    Image processors spell their settings in many ways, and each applies them in its own, so none are read.
    """
    targets = run_pipeline(pipeline, photographs)
    _, channels, size, _ = targets.shape

    plain = [Image.new("RGB", (size, size), colour) for colour in ("black", "white", "blue")]
    black, white, blue = run_pipeline(pipeline, plain)[:, :, size // 2, size // 2].astype(np.float64)
    if not (white > black).all():
        raise BplatError("the source's preprocessing is not a resize and a normalisation: white comes out no brighter")
    bgr = bool(channels == 3 and blue[0] > black[0])
    std = 1 / (white - black)
    in_rgb = (np.resize(values[::-1] if bgr else values, 3) for values in (0 - black * std, std))
    means, stds = ([float(f"{value:.6g}") for value in values] for values in in_rgb)  # without float32's noise
    colours = Preprocessing(size, mean=means, std=stds, bgr=bgr or None)

    def error(candidate: Preprocessing, count: int) -> float:
        pixels = np.stack([fit(image, candidate.geometry()) for image in photographs[:count]])
        return float(abs(candidate.normalise(pixels, channels) - targets[:count]).mean())

    # Two images show which crops come close. Only some shapes show the rounding, so the best few get them all.
    crops = [
        replace(colours, resize=resize, crop_pct=size / side, interpolation="bicubic", rounding=rounding)
        for resize, side, rounding in product(MODES, range(size, size * 3 // 2 + 1), ROUNDINGS)
    ]
    close = sorted(crops, key=lambda candidate: error(candidate, 2))[:4]
    finalists = [replace(crop, interpolation=name) for crop, name in product(close, get_args(Interpolation))]
    best = min(finalists, key=lambda candidate: error(candidate, len(photographs)))
    return best if best.geometry().crop_pct else replace(best, crop_pct=None, rounding=None)
