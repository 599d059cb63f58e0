"""`bplat train`, as a function."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch

from bplat.card import Resize
from bplat.data.options import DataOptions
from bplat.errors import BplatError
from bplat.machine import usable_cores
from bplat.progress import console
from bplat.runtime.torch_backend import torch_threads
from bplat.training.processes import join
from bplat.training.recipe import read_overrides
from bplat.training.run.fit import Run
from bplat.training.run.folder import RunFolder
from bplat.training.setup.options import Options
from bplat.training.setup.start import new_run, resumed_run

AnyPath = str | PathLike[str]


def train(
    data: AnyPath,
    out: AnyPath | None = None,
    *,
    variant: str | None = None,
    arch: str | None = None,
    pretrained: bool = False,
    parent: str | None = None,
    freeze: bool | None = None,
    init: AnyPath | None = None,
    teacher: AnyPath | None = None,
    unlabelled: AnyPath | None = None,
    label_column: str | None = None,
    path_column: str | None = None,
    exclude: Sequence[str] | None = None,
    layout: str | None = None,
    group: str | None = None,
    img_size: int | None = None,
    resize: Resize | None = None,
    recipe: Literal["fast", "paper"] | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    no_flip: bool = False,
    no_color: bool = False,
    no_mix: bool = False,
    config: AnyPath | None = None,
    set: Mapping[str, Any] | Sequence[str] = (),  # named after --set
    seed: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    threads: int | None = None,
) -> Path:
    """Train a classifier, and return the path of its checkpoint. Each keyword is the flag of the same name.

    `set` takes recipe settings, as `{"shift": 0, "model.depth": 4}` or as `["shift=0"]`.
    A mistake raises `BplatError`. An interrupt saves the run, and then raises `KeyboardInterrupt`.
    """
    flags: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size, "lr": lr, "freeze": freeze}
    flags |= {"flip": False} if no_flip else {}
    flags |= {"color": 0.0} if no_color else {}
    flags |= {"mixup": 0.0, "cutmix": 0.0} if no_mix else {}
    overrides = read_overrides(Path(config) if config else None, set)
    overrides |= read_overrides(None, {name: value for name, value in flags.items() if value is not None})
    options = Options(
        variant=variant,
        arch=arch,
        pretrained=pretrained or None,
        init=os.fspath(init) if init else None,
        img_size=img_size,
        resize=resize,
        recipe=recipe,
        seed=seed,
        overrides=overrides,
        teacher=os.fspath(teacher) if teacher else None,
        unlabelled=os.fspath(unlabelled) if unlabelled else None,
        parent=parent,
        **asdict(DataOptions(label_column, path_column, exclude, layout, group)),
    )
    folder = RunFolder(Path(out) if out else _default_folder(options))
    if teacher and Path(teacher).resolve() == folder.model.resolve():
        raise BplatError(f"the student would take the place of its teacher, {teacher}: pass another --out")

    if threads is not None and threads < 1:
        raise BplatError(f"threads must be at least 1, not {threads}")
    threads = threads or min(torch.get_num_threads(), usable_cores())

    with torch_threads(threads), join(device) as processes, folder.locked() if processes.leader else nullcontext():
        console.quiet = not processes.leader
        if resume:
            saved = folder.load()
            setup = resumed_run(os.fspath(data), options.resumed(Options(**saved.options), saved.card), saved.card)
        else:
            folder.claim(overwrite)
            saved, setup = None, new_run(os.fspath(data), folder.path.resolve().name, options)
        Run(setup, folder, processes, saved).fit()
    return folder.model


def _default_folder(options: Options) -> Path:
    if options.arch:
        return Path("runs", Path(options.arch.rpartition(":")[2]).resolve().name)
    return Path("runs", options.variant or ("pretrained" if options.pretrained else "n"))
