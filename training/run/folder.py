"""What a run keeps on disk, and how it is taken up again."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors.torch import save

from bplat.card import Card
from bplat.errors import BplatError
from bplat.files import CHECKPOINT, RUN_FILE, check_output, write_atomically
from bplat.model.checkpoint import parse_tensors, storable
from bplat.training.report.page import MISTAKES_FILE

STATE_KEY = "bplat.state"
FORMAT_VERSION = 1


@dataclass
class RunProgress:
    step: int = 0
    loss_sum: float = 0.0  # over this epoch so far, as is `seconds`
    seconds: float = 0.0
    best: float = -1.0
    history: list[dict[str, float]] = field(default_factory=list)  # a row for each epoch
    start: dict[str, float] | None = None  # the row of the weights that a fine-tuning run began with


@dataclass(frozen=True)
class Saved:
    options: dict[str, Any]
    card: Card
    progress: RunProgress
    tensors: dict[str, torch.Tensor]  # as `Learner.tensors` gives them


class RunFolder:
    """A run that replaces another keeps its state in a file of its own until it has a checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.safetensors"
        self.state = path / "resume.safetensors"  # exists from the first step to the last
        self.next_state = path / "resume-next.safetensors"
        self.settings = path / "run.json"
        self.split = path / "split.json"
        self.metrics = path / "metrics.jsonl"
        self.report = path / "report.html"
        self.mistakes = path / MISTAKES_FILE
        self.events = path / "tensorboard"
        self.cache = path / "cached-outputs"
        self.start = self.cache / "start.safetensors"  # a checkpoint of the weights that the run began with
        self.replacing = False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock when its process ends, so a crash leaves none behind."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise BplatError(f"another run is using {self.path}: wait for it to end, or pass another --out") from None
        try:
            yield
        finally:
            unused = bool(made) and all(entry.name == ".lock" for entry in self.path.iterdir())
            lock.release()
            if unused:  # a command that was refused leaves nothing
                with suppress(OSError):
                    Path(lock.lock_file).unlink(missing_ok=True)
                    for folder in made:
                        folder.rmdir()

    def claim(self, overwrite: bool) -> None:
        """For a new run, which replaces only what a run wrote."""
        check_output(self.model, CHECKPOINT)
        for path in (self.settings, self.split, self.metrics, self.report, self.mistakes, self.events, self.cache):
            check_output(path, RUN_FILE)
        unfinished = self.state.exists() or self.next_state.exists()
        if unfinished and not overwrite:
            raise BplatError(f"{self.path} holds an unfinished run: pass --resume, --overwrite or another --out")
        if self.model.exists() and not overwrite:
            raise BplatError(f"{self.path} holds a finished run: pass --overwrite or another --out")
        self.replacing = unfinished or self.model.exists()

    def drop_old_run(self) -> None:
        """Once the new run's checkpoint has taken the place of the old one's."""
        for file in (self.settings, self.split, self.metrics, self.report, self.mistakes):
            file.unlink(missing_ok=True)
        shutil.rmtree(self.events, ignore_errors=True)
        self.next_state.replace(self.state)
        self.replacing = False

    def drop_cache(self) -> None:
        shutil.rmtree(self.cache, ignore_errors=True)

    def save(self, saved: Saved) -> None:
        header = {
            "format_version": FORMAT_VERSION,
            "options": saved.options,
            "card": saved.card.to_json(),
            "progress": asdict(saved.progress),
        }
        if not self.replacing:
            write_atomically(self.metrics, "".join(json.dumps(row) + "\n" for row in saved.progress.history))
        write_atomically(self._own_state, save(storable(saved.tensors), {STATE_KEY: json.dumps(header)}))

    def load(self) -> Saved:
        """The latest run's state."""
        self.replacing = self.next_state.exists()
        file = self._own_state
        if not file.exists():
            cause = "its run is finished" if self.model.exists() else "it holds no run"
            raise BplatError(f"nothing to resume in {self.path}: {cause}")
        tensors, metadata = parse_tensors(file.read_bytes(), file)
        if STATE_KEY not in metadata:
            raise BplatError(f"{file} is not a run's saved state")
        header = json.loads(metadata[STATE_KEY])
        if header["format_version"] > FORMAT_VERSION:
            raise BplatError(f"{file} has format {header['format_version']}: upgrade bplat to resume it")
        card = Card.from_json(header["card"], file)
        return Saved(header["options"], card, RunProgress(**header["progress"]), tensors)

    @property
    def _own_state(self) -> Path:
        return self.next_state if self.replacing else self.state
