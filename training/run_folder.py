"""What a run keeps on disk, and how it is taken up again."""

import json
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import nn

from bplat.card import Card
from bplat.errors import BplatError
from bplat.files import write_atomically
from bplat.model.checkpoint import parse_tensors

STATE_KEY = "bplat.state"
FORMAT_VERSION = 1


@dataclass
class Progress:
    step: int = 0
    loss_sum: float = 0.0  # over this epoch so far, as is `seconds`
    seconds: float = 0.0
    best: float = -1.0
    history: list[dict[str, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Saved:
    options: dict[str, Any]
    card: Card
    progress: Progress
    tensors: dict[str, torch.Tensor]

    def restore(self, model: nn.Module, optimizers: list[torch.optim.Optimizer]) -> None:
        model.load_state_dict(self._under("model."))
        for number, optimizer in enumerate(optimizers):
            state: dict[int, dict[str, torch.Tensor]] = {}
            for name, tensor in self._under(f"optimizer.{number}.").items():
                index, key = name.split(".")
                state.setdefault(int(index), {})[key] = tensor
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _under(self, prefix: str) -> dict[str, torch.Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.safetensors"
        self.state = path / "resume.safetensors"  # exists from the first step to the last
        self.settings = path / "run.json"
        self.split = path / "split.json"
        self.metrics = path / "metrics.jsonl"
        self.report = path / "report.html"
        self.events = path / "tensorboard"

    def refuse_if_used(self) -> None:
        if self.state.exists():
            raise BplatError(f"{self.path} holds an unfinished run: pass --resume, --overwrite or another --out")
        if self.model.exists():
            raise BplatError(f"{self.path} holds a finished run: pass --overwrite or another --out")

    def clear(self) -> None:
        for file in (self.model, self.state, self.settings, self.split, self.metrics, self.report):
            file.unlink(missing_ok=True)
        shutil.rmtree(self.events, ignore_errors=True)

    def save(
        self,
        options: dict[str, Any],
        card: Card,
        progress: Progress,
        model: nn.Module,
        optimizers: list[torch.optim.Optimizer],
    ) -> None:
        tensors = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
        for number, optimizer in enumerate(optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer.{number}.{index}.{key}": tensor for key, tensor in state.items()}
        header = {
            "format_version": FORMAT_VERSION,
            "options": options,
            "card": card.to_json(),
            "progress": asdict(progress),
        }
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        write_atomically(self.metrics, "".join(json.dumps(row) + "\n" for row in progress.history))
        write_atomically(self.state, save(tensors, {STATE_KEY: json.dumps(header)}))

    def load(self) -> Saved:
        if not self.state.exists():
            cause = "its run is finished" if self.model.exists() else "it holds no run"
            raise BplatError(f"nothing to resume in {self.path}: {cause}")
        tensors, metadata = parse_tensors(self.state.read_bytes(), self.state)
        if STATE_KEY not in metadata:
            raise BplatError(f"{self.state} is not a run's saved state")
        header = json.loads(metadata[STATE_KEY])
        if header["format_version"] > FORMAT_VERSION:
            raise BplatError(f"{self.state} has format {header['format_version']}: upgrade bplat to resume it")
        card = Card.from_json(header["card"], self.state)
        return Saved(header["options"], card, Progress(**header["progress"]), tensors)
