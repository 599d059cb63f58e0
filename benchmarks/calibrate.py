"""Give a checkpoint a temperature and a familiarity, as training does. This is how the bundled model got its own.

    python -m benchmarks.calibrate bplat/pretrained/bplat-n-cifar10.safetensors cifar10 calibrated.safetensors

It reads only the training split and the images that were held out of it. The weights and their version stay the same.
"""

import argparse
from pathlib import Path

import torch

from bplat.data.sources import open_dataset
from bplat.model.checkpoint import load_checkpoint, save_checkpoint
from bplat.model.pixels import PixelModel
from bplat.training.calibrate import calibrated
from bplat.training.splits import prepare

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("data", help="what it was trained on")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    model, card = load_checkpoint(arguments.checkpoint)
    splits = prepare(open_dataset(arguments.data), card, seed=0, need_val=True, resuming=True)
    if not card.training or splits.fingerprint != card.training.fingerprint:
        raise SystemExit(f"{arguments.data} is not what {card.name} was trained on")
    network = PixelModel(model.eval(), card)
    fitted = calibrated(model, card, splits, lambda split, indices: network.outputs(split.pixels(indices).numpy()))
    saved = save_checkpoint(arguments.out, model.state_dict(), fitted)
    print(f"version {saved.version} (was {card.version}), temperature {saved.temperature}")
