"""The network whose embeddings an audit compares."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike

import numpy as np
from numpy.typing import NDArray

from bplat.card import Card
from bplat.data.loading import load
from bplat.data.samples import Sample
from bplat.errors import BplatError
from bplat.machine import usable_cores
from bplat.parallel import batched
from bplat.progress import note
from bplat.runtime.backend import Pixels
from bplat.runtime.loaded import load_model

BATCH = 32


@dataclass(frozen=True)
class Network:
    name: str
    card: Card
    embed: Callable[[Pixels], NDArray[np.float32]]

    def features(self, samples: list[Sample]) -> NDArray[np.float32]:
        """One row for each sample. They must all be readable."""
        batches = batched(load(samples, self.card.geometry, "computing features"), BATCH)
        rows = [self.embed(np.stack([item.pixels for item in batch])) for batch in batches]
        if sum(map(len, rows)) != len(samples):
            raise BplatError("some images changed while they were being read: run the audit again")
        return np.concatenate(rows)


@contextmanager
def open_network(model: str | PathLike[str] | None, device: str, threads: int | None) -> Iterator[Network]:
    """The model's own features, or with None those of the pretrained backbone, which needs torch."""
    if model is None:
        from bplat.runtime.torch_backend import torch_threads

        with torch_threads(threads or usable_cores()):
            yield _backbone(device)
        return
    with load_model(model, device=device, threads=threads) as loaded:
        if not loaded.has_embeddings:
            raise BplatError(f"{model} gives no embeddings: export it again, or pass its checkpoint")
        note("a model's features agree with the labels that it trained on, so it misses wrong labels among those")

        def embed(images: Pixels) -> NDArray[np.float32]:
            embeddings = loaded.run(images).embeddings
            assert embeddings is not None
            return embeddings

        yield Network(loaded.card.name, loaded.card, embed)


def _backbone(device: str) -> Network:
    from bplat.model.hub import DEFAULT_BACKBONE, pretrained_backbone
    from bplat.model.pixels import PixelModel
    from bplat.runtime.torch_device import torch_device

    chosen = torch_device(device)
    note(f"using the pretrained {DEFAULT_BACKBONE} on {chosen}")
    backbone, card = pretrained_backbone(["unused"])
    model = PixelModel(backbone.to(chosen), card)
    return Network(DEFAULT_BACKBONE, card, lambda images: model.outputs(images)[1])
