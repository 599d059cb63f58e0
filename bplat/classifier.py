"""The Python interface to a model."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bplat.errors import BplatError, ImageError
from bplat.explain.views import VIEW_OF_OPTION, Evidence, Maps, Occlusion, read_maps
from bplat.files import AnyPath
from bplat.images.decode import as_seen, open_image
from bplat.images.fit import field_of_view, fit
from bplat.machine import batched, map_ahead
from bplat.runtime.backend import Logits, Outputs, Pixels, Predictions
from bplat.runtime.loaded import LoadedModel

ImageSource = AnyPath | bytes | Image.Image | NDArray[np.uint8]


class Classifier(LoadedModel):
    """A checkpoint, an ONNX file or an engine that has passed its card's self-test. Safe to share between threads."""

    def classify(self, image: ImageSource, top_k: int = 5, *, min_score: float = 0.0) -> Predictions:
        """The best classes first, leaving out those that score below `min_score`."""
        _check_limits(top_k, min_score)
        return self.predictions(self.run(self._pixels(image)[None]), top_k, min_score)[0]

    def classify_many(
        self, images: Iterable[ImageSource], top_k: int = 5, *, min_score: float = 0.0
    ) -> list[Predictions]:
        """What `classify` gives for each image, decoded in parallel and run in batches."""
        _check_limits(top_k, min_score)
        return [row for outputs in self._run_all(images) for row in self.predictions(outputs, top_k, min_score)]

    def embed(self, images: Iterable[ImageSource]) -> NDArray[np.float32]:
        """float32 [images, width]: the features that the model's last layer classifies."""
        self.require("embeddings")
        batches = list(self._run_all(images))
        if not batches:  # only the model knows the width
            batches = [self.run(np.zeros((1, self.card.size, self.card.size, 3), np.uint8))[:0]]
        embeddings = Outputs.join(batches).embeddings
        assert embeddings is not None
        return embeddings

    def explain(
        self,
        image: ImageSource,
        *,
        view: Literal["maps", "evidence"] = "maps",
        label: str | None = None,
        layer: int | None = None,
        head: int | None = None,
        query: tuple[float, float] | None = None,
    ) -> Maps | Evidence:
        """What `bplat explain` draws. `label` is for the evidence, and `layer`, `head` and `query` for the maps."""
        if view not in VIEW_OF_OPTION.values():
            raise BplatError(f"the view must be maps or evidence, not {view!r}")
        for name, value in {"label": label, "layer": layer, "head": head, "query": query}.items():
            if value is not None and VIEW_OF_OPTION[name] != view:
                raise BplatError(f"a {name} goes with the view {VIEW_OF_OPTION[name]}, not with {view}")
        upright, card = self._upright(image), self.card
        pixels, box = fit(upright, card.geometry), field_of_view(*upright.size, card.geometry)
        if view == "maps":
            return read_maps(self.run_with_routing(pixels[None]), box, query or (0.5, 0.5), layer, head or 0)
        occlusion = Occlusion(pixels, box, card, label)
        batches = batched(occlusion, self.max_batch)
        return occlusion.evidence([row for batch in batches for row in self.logits(np.stack(batch))])

    def logits(self, images: Pixels) -> Logits:
        """uint8 RGB [batch, size, size, 3] to float32 [batch, classes]."""
        size, images = self.card.size, np.ascontiguousarray(images)
        if images.dtype != np.uint8 or images.shape[1:] != (size, size, 3):
            raise BplatError(f"expected uint8 [batch, {size}, {size}, 3], not {images.dtype} {list(images.shape)}")
        return self.run(images).logits if len(images) else np.zeros((0, len(self.card.classes)), np.float32)

    def __repr__(self) -> str:
        return f"<Classifier {self.card.name}: {self.backend} on {self.device}, {self.precision}>"

    def _run_all(self, images: Any) -> Iterator[Outputs]:
        def decode(numbered: tuple[int, ImageSource]) -> Pixels:
            number, image = numbered
            try:
                return self._pixels(image)
            except ImageError as error:
                name = image if isinstance(image, str | PathLike) else f"image {number}"
                raise type(error)(f"{name}: {error}") from error

        decoded = map_ahead(decode, enumerate([images] if _is_one_image(images) else images))
        return (self.run(np.stack(batch)) for batch in batched(decoded, self.max_batch))

    def _pixels(self, image: ImageSource) -> Pixels:
        return fit(self._upright(image), self.card.geometry)

    def _upright(self, image: ImageSource) -> Image.Image:
        if isinstance(image, str | PathLike):
            image = Path(image).read_bytes()
        elif isinstance(image, np.ndarray):
            image = _from_array(image)
        if not isinstance(image, bytes | Image.Image):
            raise TypeError(f"expected a path, bytes, a PIL image or an array, not {type(image).__name__}")
        side = self.card.geometry.needed_side
        return as_seen(open_image(image, side) if isinstance(image, bytes) else image, side)


def _check_limits(top_k: int, min_score: float) -> None:
    if top_k < 1:
        raise BplatError(f"top_k must be at least 1, not {top_k}")
    if not 0 <= min_score <= 1:
        raise BplatError(f"min_score must be from 0 to 1, not {min_score}")


def _is_one_image(images: object) -> bool:
    """A path, bytes and an array can all be iterated, but not as images."""
    if isinstance(images, np.ndarray) and images.dtype.kind not in "OSU":
        return images.ndim == 2 or (images.ndim == 3 and images.shape[2] <= 4)
    return isinstance(images, str | PathLike | bytes | Image.Image)


def _from_array(array: NDArray[Any]) -> Image.Image:
    """Floats are refused, since nothing says whether they run to 1 or to 255, or are normalised already."""
    channels_last = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if array.dtype != np.uint8 or not channels_last or not array.size:
        raise ImageError(
            "an array must be uint8, as [height, width] or [height, width, 3 or 4] in RGB order, "
            f"not {array.dtype} {list(array.shape)}"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
