"""What a fixed network makes of each image: computed once, and kept on disk, where a resumed run finds it."""

import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from bplat.data.samples import digest
from bplat.files import write_atomically
from bplat.progress import track
from bplat.training.processes import Processes
from bplat.training.run.stopping import Stopped
from bplat.training.setup.splits import Split

CHUNK = 32  # images a file
MAPPED_FILES = 16_384  # at once; Linux allows a process 65,530 mappings

Compute = Callable[[Tensor], dict[str, Tensor]]  # from indices of the split to tensors with one row for each


class OutputCache:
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
