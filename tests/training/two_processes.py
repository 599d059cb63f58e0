"""`bplat`, but each process leaves its own final weights behind."""

import os

import torch

from bplat.cli import main
from bplat.training.run import Run

real_fit = Run.fit


def fit(self):
    real_fit(self)
    torch.save(self.model.state_dict(), f"rank{os.environ['RANK']}.pt")


if __name__ == "__main__":
    Run.fit = fit
    main()
