"""Training on the null GPU. Its numbers are rubbish, so the reading of the loss is replaced."""

import os
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from bplat.training import batches
from bplat.training.api import train
from bplat.training.modes import supervised
from bplat.training.processes import Processes
from bplat.training.run.folder import RunFolder
from tests.null_gpu.device import take_counts
from tests.training.runs import each_step

STEPS = 10  # more than the loader's workers prepare ahead
TINY = {"model.width": 32, "model.depth": 2}
STUDENT = {"model.heads": 4, "model.patch_size": 4}


def stopped_run(data, out, bfloat16=True, **flags):
    """The CUDA calls of each whole step but the first, the making of its batch included."""
    calls = []

    def step(_images):
        if len(calls) == 1:
            os.killpg(0, signal.SIGTERM)
        calls.append(take_counts())

    with (
        each_step(step),
        patch.object(supervised, "GPU_CHECK_EVERY", STEPS),
        patch.object(Processes, "total", lambda _, values: torch.zeros(values.shape)),
        patch.object(batches, "usable_cores", lambda: 3),
        patch.object(torch.cuda, "is_bf16_supported", lambda including_emulation=False: bfloat16),
        pytest.raises(KeyboardInterrupt),
    ):
        train(data, out, batch_size=4, device="cuda", **{"set": TINY} | flags)
    return calls[2:]


def each_kind_of_run(data, teacher, parent):
    os.setpgid(0, 0)
    for name, flags in {
        "fast": {"set": TINY | {"erase": 0.5, "cutmix": 1}},
        "fp16": {"bfloat16": False},
        "workers": {"recipe": "paper"},
        "taught": {"teacher": teacher},
        "inherited": {"variant": "s", "pretrained": True, "parent": parent, "img_size": 16, "set": TINY | STUDENT},
    }.items():
        for calls in stopped_run(data, name, **flags):
            assert calls["launch"] > 100, (name, calls)
            assert not [call for call in calls if "Synchronize" in call or call == "cudaMemcpy"], (name, calls)
        assert RunFolder(Path(name)).load().progress.step == STEPS


def test_a_step_never_waits_for_the_gpu_and_sigterm_to_the_process_group_saves_it(null_gpu, colours, first_run, parent):
    assert "Traceback" not in null_gpu.call(each_kind_of_run, str(colours), str(first_run), parent).stderr


def long_run_without_headers(data):
    os.setpgid(0, 0)
    with patch.object(supervised, "sysconfig", SimpleNamespace(get_path=lambda _: "nowhere")):
        stopped_run(data, "long", epochs=100_000)


def test_a_long_run_goes_on_eagerly_where_it_cannot_compile(null_gpu, colours):
    assert "lacks Python.h" in null_gpu.call(long_run_without_headers, str(colours)).stderr
