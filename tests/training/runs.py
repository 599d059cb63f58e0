"""What the tests of whole runs share."""

import itertools
import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from bplat.model import load_checkpoint
from bplat.training.modes.supervised import Objective

TINY = ["--set", "model.width=32", "--set", "model.depth=1", "--batch-size", "8", "--threads", "1", "--device", "cpu"]


def card(run):
    return load_checkpoint(f"{run}/model.safetensors")[1]


def version(run):
    return card(run).version


def losses(run):
    return [json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def held_out(run):
    return set(json.loads(Path(run, "split.json").read_text())["held_out"])


@contextmanager
def each_step(action):
    """Call `action(images)` as each step's batch enters the loss."""

    def hook(module, batch):
        if isinstance(module, Objective):
            action(batch[0])

    with register_module_forward_pre_hook(hook):
        yield


def at_step(step, action):
    """As `each_step`, for one step, counted from 0."""
    steps = itertools.count()
    return each_step(lambda images: action(images) if next(steps) == step else None)


def stopped_at(step, number=signal.SIGTERM):
    return at_step(step, lambda _: signal.raise_signal(number))


def in_two_processes(*arguments):
    """Run `bplat` under torchrun, and return its outcome and each process's last weights."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", Path(__file__).with_name("two_processes.py"), *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done, torch.load("rank0.pt"), torch.load("rank1.pt")
