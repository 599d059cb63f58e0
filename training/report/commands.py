"""The command lines that the report offers. They hold the run's own paths and flags, so they can be pasted anywhere."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bplat.data.options import DataOptions

PATH_OPTIONS = ("init", "teacher", "unlabelled")
LOCAL = "local-dir:"  # before the folder of a timm model


@dataclass(frozen=True)
class Commands:
    folder: Path  # the run's
    data: str
    options: Mapping[str, Any]  # those of `bplat train`, each under its flag's name

    @property
    def checkpoint(self) -> str:
        return str(self.folder.absolute() / "model.safetensors")

    def on_data(self, *words: str) -> str:
        """A command whose last word is followed by the data set, which it reads as the run did."""
        return shlex.join(["bplat", *words, _anchored(self.data), *DataOptions.among(self.options).flags()])

    def new_run(self, suffix: str, *flags: str) -> str:
        """Another kind of run on the same data and split, in a folder beside this one."""
        seed = ["--seed", str(self.options["seed"])] if self.options.get("seed") else []
        return f"{self.on_data('train', '--data')} {shlex.join([*seed, *flags, '--out', self._beside(suffix)])}"

    def longer_run(self, epochs: int) -> str:
        words = ["bplat", "train", "--data", _anchored(self.data)]
        for name, value in self.options.items():
            words += _flags(name, value)
        return shlex.join([*words, "--epochs", str(epochs), "--out", self._beside("longer")])

    def eval_on_new_images(self) -> str:
        return shlex.join(["bplat", "eval", "--model", self.checkpoint, "--data", "NEW_PICTURES"])

    def export(self) -> str:
        return shlex.join(["bplat", "export", "--checkpoint", self.checkpoint])

    def _beside(self, suffix: str) -> str:
        return f"{self.folder.resolve()}-{suffix}"


def _flags(name: str, value: Any) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if name == "overrides":
        settings = {key: setting for key, setting in value.items() if key not in ("epochs", "model")}
        settings |= {f"model.{key}": setting for key, setting in value.get("model", {}).items()}
        return [word for key, setting in settings.items() for word in ("--set", f"{key}={json.dumps(setting)}")]
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, list):
        return [word for item in value for word in (flag, item)]
    if name in ("arch", "parent") and value.startswith(LOCAL):
        return [flag, LOCAL + _anchored(value.removeprefix(LOCAL))]
    return [flag, _anchored(value) if name in PATH_OPTIONS else str(value)]


def _anchored(source: str) -> str:
    """A data set may also be given by a name, such as cifar10."""
    return str(Path(source).absolute()) if Path(source).exists() else source
