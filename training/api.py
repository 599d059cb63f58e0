"""`bplat train`, as a function."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from bplat.errors import BplatError
from bplat.files import AnyPath
from bplat.machine import usable_cores
from bplat.progress import console
from bplat.runtime.torch_backend import torch_threads
from bplat.training.processes import join
from bplat.training.recipe import read_overrides
from bplat.training.run.fit import Run
from bplat.training.run.folder import RunFolder
from bplat.training.setup.plan import Options
from bplat.training.setup.start import new_run, resumed_run


def train(
    data: AnyPath,
    out: AnyPath | None = None,
    *,
    freeze: bool | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    no_flip: bool = False,
    no_color: bool = False,
    no_mix: bool = False,
    config: AnyPath | None = None,
    set: Mapping[str, Any] | Sequence[str] | None = None,  # named after --set
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    threads: int | None = None,
    **choices: Any,
) -> Path:
    """Train a classifier, and return the path of its checkpoint. Each keyword is the flag of the same name.

    `choices` are the fields of `Options`, such as `variant`, `pretrained`, `init`, `img_size` and `group`.
    `set` takes recipe settings, as `{"shift": 0, "model.depth": 4}` or as `["shift=0"]`.
    A mistake raises `BplatError`. An interrupt saves the run, and then raises `KeyboardInterrupt`.
    """
    numbers = {"epochs": epochs, "batch_size": batch_size, "lr": lr, "freeze": freeze}
    flags: dict[str, Any] = {name: value for name, value in numbers.items() if value is not None}
    flags |= {"flip": False} if no_flip else {}
    flags |= {"color": 0.0} if no_color else {}
    flags |= {"mixup": 0.0, "cutmix": 0.0} if no_mix else {}
    overrides = read_overrides(Path(config) if config else None, set or ()) | read_overrides(None, flags)
    choices = {name: os.fspath(value) if isinstance(value, PathLike) else value for name, value in choices.items()}
    options = Options(overrides=overrides, pretrained=choices.pop("pretrained", None) or None, **choices)

    name = options.variant or ("pretrained" if options.pretrained else "n")
    name = Path(options.arch.rpartition(":")[2]).resolve().name if options.arch else name
    folder, data = RunFolder(Path(out) if out else Path("runs", name)), os.fspath(data)
    if options.teacher and Path(options.teacher).resolve() == folder.model.resolve():
        raise BplatError(f"the student would take the place of its teacher, {options.teacher}: pass another --out")
    if threads is not None and threads < 1:
        raise BplatError(f"threads must be at least 1, not {threads}")
    threads = threads or min(torch.get_num_threads(), usable_cores())

    with torch_threads(threads), join(device) as processes, folder.locked() if processes.leader else nullcontext():
        console.quiet = not processes.leader
        if resume:
            saved = folder.load()
            setup = resumed_run(data, options.resumed(Options(**saved.options), saved.card), saved.card)
        else:
            folder.claim(overwrite)
            saved, setup = None, new_run(data, folder.path.resolve().name, options)
        Run(setup, folder, processes, saved).fit()
    return folder.model
