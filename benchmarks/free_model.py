"""`bplat`, with a model that costs nothing and is scheduled as a GPU's is. It shows the most that a GPU could be fed.

Its answers are meaningless, which is why it is here and not in the product.
"""

from typing import Any

import numpy as np

from bplat.cli import main
from bplat.runtime.backend import Outputs, Pixels
from bplat.runtime.loaded import LoadedModel
from bplat.serve import service


class FreeModel(LoadedModel):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.concurrency = 1
        self._one = super().run(np.zeros((1, self.card.size, self.card.size, 3), np.uint8))

    def run(self, images: Pixels, alone: bool = True) -> Outputs:
        logits, embeddings = self._one.logits, self._one.embeddings
        count = len(images)
        return Outputs(logits.repeat(count, 0), None if embeddings is None else embeddings.repeat(count, 0))


if __name__ == "__main__":
    service.LoadedModel = FreeModel  # type: ignore[misc]
    main()
