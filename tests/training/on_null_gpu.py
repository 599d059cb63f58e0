"""`bplat train` for each list of flags, on a GPU whose numbers are rubbish. A wait inside a step is an error.

Each run sends SIGTERM to its whole process group at its third step, and its exit status is printed.
"""

import json
import os
import signal
import sys

import torch

from bplat.cli import main
from bplat.training import batches, loop
from bplat.training.processes import Processes

real_step = loop.Trainer._step
LAST_WATCHED = 5


def step(self, *batch):
    """From the end of the first step, which sets things up, so that making the batches is watched too."""
    if self.progress.step == 2:
        os.killpg(0, signal.SIGTERM)
    loss = real_step(self, *batch)
    torch.cuda.set_sync_debug_mode("error" if self.progress.step < LAST_WATCHED else "default")
    return loss


if __name__ == "__main__":
    os.setpgid(0, 0)
    loop.Trainer._step = step
    loop.GPU_CHECK_EVERY = LAST_WATCHED + 1
    Processes.total = lambda self, values: torch.zeros(values.shape)
    batches.usable_cores = lambda: 3  # two loader workers
    for flags in json.loads(sys.argv[1]):
        torch.cuda.is_bf16_supported = lambda including_emulation=False, flags=flags: "fp16" not in flags
        sys.argv = ["bplat", "train", *flags, "--device", "cuda"]
        try:
            main()
        except SystemExit as ended:
            print(ended.code)
