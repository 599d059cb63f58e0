"""What a run asks of a way to train, and the cache in which that may keep a fixed network's outputs."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save
from torch import Tensor, nn

from bplat.data.dataset import digest
from bplat.files import write_atomically
from bplat.model.pixels import PixelModel
from bplat.progress import track
from bplat.training.calibrate import Rows
from bplat.training.processes import Processes, Stopped
from bplat.training.run.folder import RunProgress
from bplat.training.setup.splits import Split
from bplat.training.setup.start import Setup

CHUNK = 32  # images a file
MAPPED_FILES = 16_384  # at once; Linux allows a process 65,530 mappings

Compute = Callable[[Tensor], dict[str, Tensor]]  # from indices of the split to tensors with one row for each


class Learner(ABC):
    """It trains `setup.model` in place. `cache` is a folder of its own, which lasts as long as the run."""

    state: nn.Module  # the model and whatever is learnt beside it
    optimizers: list[torch.optim.Optimizer]

    def __init__(self, setup: Setup, cache: Path, processes: Processes) -> None:
        self.setup, self.cache, self.processes = setup, cache, processes

    def begin(self) -> None:  # noqa: B027
        """Once, before a new run is first saved."""

    @abstractmethod
    def prepare(self, progress: RunProgress, stop: threading.Event) -> None:
        """Each time that the run starts or resumes: say what follows, and fill any cache."""

    @abstractmethod
    def finish_epoch(self, stop: threading.Event) -> dict[str, float]:
        """Train to the end of the epoch, and return its `loss`, `lr` and `seconds`."""

    def outputs(self, split: Split, indices: Tensor) -> tuple[Rows, Rows]:
        """The model's logits and embeddings for these images."""
        return PixelModel(self.setup.model.eval(), split.card).outputs(split.pixels(indices).cpu().numpy())

    def tensors(self) -> dict[str, Tensor]:
        """All that a resumed run needs: `state`, and that of the optimisers."""
        tensors = self.state.state_dict()
        for number, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer.{number}.{index}.{key}": tensor for key, tensor in state.items()}
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        weights = dict(tensors)
        for number, optimizer in enumerate(self.optimizers):
            state: dict[int, dict[str, Tensor]] = {}
            for name in [name for name in weights if name.startswith(f"optimizer.{number}.")]:
                *_, index, key = name.split(".")
                state.setdefault(int(index), {})[key] = weights.pop(name)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        self.state.load_state_dict(weights)

    def augmented_examples(self) -> NDArray[np.uint8] | None:
        """For the report."""
        return None


class OutputCache:
    """What a fixed network makes of each image: computed once, and kept on disk, where a resumed run finds it."""

    def __init__(self, parent: Path, split: Split) -> None:
        self.folder = parent / digest("".join(split.digests).encode())  # renamed files come in another order
        self.chunks = torch.arange(len(split)).split(CHUNK)
        # load_file maps a file into memory, and reads only the rows that are used.
        self._mapped = lru_cache(MAPPED_FILES)(lambda number: load_file(self._file(number)))

    def fill(self, compute: Compute, title: str, processes: Processes, stop: threading.Event) -> None:
        """Each process computes its share, and then what it cannot see because another machine holds it."""
        numbers = range(len(self.chunks))
        for share in (numbers[processes.rank :: processes.count], numbers):
            missing = [number for number in share if not self._file(number).exists()]
            for number in track(missing, title, len(missing), hidden=not processes.leader):
                if stop.is_set():
                    break
                with torch.no_grad():
                    outputs = {name: rows.cpu().contiguous() for name, rows in compute(self.chunks[number]).items()}
                write_atomically(self._file(number), save(outputs))
            if processes.any(stop.is_set()):
                raise Stopped

    def rows(self, name: str, indices: Tensor) -> Tensor:
        places = (divmod(index, CHUNK) for index in indices.tolist())
        return torch.stack([self._mapped(number)[name][row] for number, row in places])

    def _file(self, number: int) -> Path:
        return self.folder / f"{number}.safetensors"
