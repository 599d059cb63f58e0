"""Weights for a network that timm builds: read from a file without running its code, and loaded exactly."""

import pickle
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from bplat.card import Card
from bplat.errors import BplatError, first_line, short_list
from bplat.model.checkpoint import FOLDED, build_model, has_branches
from bplat.model.stem import Affine
from bplat.progress import note

# What training scripts save beside their weights. Each is read as a placeholder, so none of its code runs.
IGNORED_OBJECTS = [
    *("argparse.Namespace", "types.SimpleNamespace", "pathlib.PosixPath", "pathlib.WindowsPath"),
    *("pathlib._local.PosixPath", "pathlib._local.WindowsPath", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
]
DICTIONARIES = [f"{package}.utilities.data.AttributeDict" for package in ("lightning.fabric", "lightning_fabric")]
# Where a file holds several sets of weights: an average over training comes first, as in timm.
PREFERRED_PREFIXES = [r"(.*[._])?ema[._].*", r"(state_dict|model)\..*", r".*"]
NOT_WEIGHTS = re.compile(r"loss|criterion|n_averaged|total_ops|total_params")
ADVICE = "check --arch, --img-size and --set model.NAME=VALUE"


@dataclass(frozen=True)
class Weights:
    architecture: str
    arguments: dict[str, Any]
    tensors: dict[str, Tensor]  # perhaps among others, and under a prefix
    module: nn.Module | None = None  # the source's own network, where there is one

    @property
    def channels(self) -> int:
        return self.arguments.get("in_chans", 3)


class _Ignored:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Every tensor in the file, with the keys of nested dictionaries joined by dots."""
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    stand_ins = [(_Ignored, name) for name in IGNORED_OBJECTS] + [(OrderedDict, name) for name in DICTIONARIES]
    try:
        with torch.serialization.safe_globals(stand_ins):  # type: ignore[arg-type]
            content = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        code = re.search(r"GLOBAL (\S+)|(TorchScript)", str(error))
        if code:
            raise BplatError(
                f"{path} holds code ({code[1] or code[2]}), which bplat does not run: "
                "save only model.state_dict(), or give the module itself to bplat.import_model"
            ) from error
        cause = f": {first_line(error)}" if is_safetensors else ""
        raise BplatError(f"{path} is cut short, or is not a safetensors or PyTorch file{cause}") from error
    return dict(_flattened(content))


def build_with(weights: Weights, card: Card) -> tuple[nn.Module, Card]:
    """The network as it was trained, in eval mode. The card says so if its branches had been folded."""
    model = build_model(card)
    prefixes = _prefixes(model, weights.tensors)
    if not prefixes and has_branches(model):
        folded_card = replace(card, arguments=card.arguments | {FOLDED: True})
        folded = build_model(folded_card)
        if prefixes := _prefixes(folded, weights.tensors):
            note("these weights were saved with their training-time branches already folded")
            model, card = folded, folded_card
    if not prefixes:
        raise BplatError(_why_not_found(model, weights))

    prefix = _choose(prefixes)
    found = {key.removeprefix(prefix): tensor for key, tensor in weights.tensors.items() if key.startswith(prefix)}
    wanted, derived = model.state_dict(), dict(model.named_buffers())  # older files hold buffers that are now derived
    others = tuple(other.removeprefix(prefix) for other in prefixes if other != prefix and other.startswith(prefix))
    unused = [key for key in found if key not in wanted and key not in derived and not key.startswith(others)]
    if unused := [key for key in unused if not NOT_WEIGHTS.search(key)]:
        raise BplatError(f"{card.architecture} has no place for the weights {short_list(unused)}: {ADVICE}")
    found = {key: tensor for key, tensor in found.items() if key in wanted}
    _check_shapes(found, wanted, card)
    model.load_state_dict(found, strict=False)
    return model.eval(), card


def for_rgb(model: nn.Module, card: Card, colour_matrix: NDArray[np.float32]) -> tuple[nn.Module, Card]:
    """The same network taking RGB: a grey or BGR network's mix of the colours goes into its first layer."""
    card = replace(card, arguments={name: value for name, value in card.arguments.items() if name != "in_chans"})
    if np.array_equal(colour_matrix, np.eye(3)):
        return model, card
    tensors, mix, rgb = model.state_dict(), torch.from_numpy(colour_matrix), build_model(card)
    for name, layer in rgb.named_modules():
        if isinstance(layer, nn.Conv2d) and layer.in_channels == 3:
            tensors[f"{name}.weight"] = torch.einsum("oihw,ic->ochw", tensors[f"{name}.weight"], mix)
        elif isinstance(layer, Affine) and len(layer.weight) == 3:  # BPLAT scales each colour first
            tensors |= {f"{name}.{part}": tensors[f"{name}.{part}"] @ mix for part in ("weight", "bias")}
    rgb.load_state_dict(tensors)
    return rgb.eval(), card


def _flattened(content: object, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield name, content
    elif isinstance(content, Mapping):
        for key, value in content.items():
            yield from _flattened(value, f"{name}.{key}" if name else str(key))


def _needed(model: nn.Module) -> list[str]:
    return [key for key in model.state_dict() if not key.endswith("num_batches_tracked")]


def _prefixes(model: nn.Module, tensors: dict[str, Tensor]) -> list[str]:
    """Each prefix under which the file has all of the model's weights, such as "state_dict.module."."""
    needed = _needed(model)
    starts = [key.removesuffix(needed[0]) for key in tensors if key.endswith(needed[0])]
    return [start for start in starts if all(start + key in tensors for key in needed)]


def _choose(prefixes: list[str]) -> str:
    for pattern in PREFERRED_PREFIXES:
        if best := [prefix for prefix in prefixes if re.fullmatch(pattern, prefix)]:
            break
    if len(best) > 1:
        raise BplatError(f"the file holds several networks, under {short_list(best)}: save the one that you want alone")
    if len(prefixes) > 1:
        note(f"of the weights under {short_list([repr(prefix) for prefix in prefixes])}, taking {best[0]!r}")
    return best[0]


def _why_not_found(model: nn.Module, weights: Weights) -> str:
    needed = _needed(model)
    missing = [key for key in needed if not any(name.endswith(key) for name in weights.tensors)] or needed
    examples = short_list(list(weights.tensors)[:3]) or "no tensors"
    lack = f"{len(missing)} of {weights.architecture}'s {len(needed)} weights, such as {missing[0]}"
    return f"the source lacks {lack}; it begins with {examples}: {ADVICE}"


def _check_shapes(found: dict[str, Tensor], wanted: dict[str, Tensor], card: Card) -> None:
    for key, tensor in found.items():
        shape, expected = list(tensor.shape), list(wanted[key].shape)
        if shape != expected and shape[1:] == expected[1:] and expected[:1] == [len(card.classes)]:
            raise BplatError(f"the network has {shape[0]} outputs ({key}), but there are {expected[0]} class names")
        if shape != expected:
            advice = "pass --set model.in_chans=1" if (shape[1:2], expected[1:2]) == ([1], [3]) else ADVICE
            raise BplatError(f"{key} is {shape} in the source, but {expected} in {card.architecture}: {advice}")
