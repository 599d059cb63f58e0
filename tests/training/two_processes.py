"""`bplat`, but each process leaves its own final weights behind."""

import os

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from bplat.cli import main
from bplat.training.modes.supervised import Objective


def keep(module, _batch):
    if isinstance(module, Objective):
        trained.append(module.model)


if __name__ == "__main__":
    trained = []
    register_module_forward_pre_hook(keep)
    try:
        main()
    finally:
        torch.save(trained[-1].state_dict(), f"rank{os.environ['RANK']}.pt")
