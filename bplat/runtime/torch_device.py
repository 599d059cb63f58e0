"""A user's `--device` as a torch device that works."""

import torch

from bplat.errors import UnavailableError
from bplat.machine import parse_device
from bplat.runtime.gpu import require_gpu


def torch_device(device: str) -> torch.device:
    device = parse_device(device)
    if device == "auto":
        return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    chosen = torch.device(device)
    if chosen.type == "cuda":
        if not torch.cuda.is_available():
            require_gpu(chosen.index, int((torch.version.cuda or "0").partition(".")[0]))
            if torch.version.cuda is None:
                raise UnavailableError("this PyTorch has no CUDA: install a CUDA build, or pass --device cpu")
            raise UnavailableError(
                f"PyTorch sees no GPU: check that nvidia-smi shows a driver for CUDA {torch.version.cuda} "
                "(in Docker, pass --gpus all), or pass --device cpu"
            )
        if chosen.index >= torch.cuda.device_count():
            raise UnavailableError(f"there is no {device}: PyTorch sees {torch.cuda.device_count()} GPU(s)")
    return chosen
