"""What the tests of whole runs share."""

import json
from pathlib import Path

from bplat.model import load_checkpoint
from bplat.training import loop

TINY = ["--set", "model.width=32", "--set", "model.depth=1", "--batch-size", "8", "--threads", "1", "--device", "cpu"]


def card(run):
    return load_checkpoint(f"{run}/model.safetensors")[1]


def version(run):
    return card(run).version


def losses(run):
    return [json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def held_out(run):
    return set(json.loads(Path(run, "split.json").read_text())["held_out"])


def at_step(monkeypatch, step, action):
    real = loop.Trainer._step

    def hooked(self, images, *targets):
        if self.progress.step == step:
            action(images)
        return real(self, images, *targets)

    monkeypatch.setattr(loop.Trainer, "_step", hooked)
