"""A checkpoint is one safetensors file with its card inside. Nothing is ever unpickled."""

import hashlib
import inspect
import re
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from timm.models import PretrainedCfg
from timm.utils import reparameterize_model
from torch import Tensor, nn

from bplat.card import CARD_KEY, IMPORT_IT, Card, SelfTest, safetensors_header, variant_of
from bplat.errors import BplatError, first_line
from bplat.files import write_atomically
from bplat.images.bundled import drawn_images
from bplat.model.config import VARIANTS, Config, default_patch
from bplat.model.pixels import PixelModel
from bplat.progress import warn

SELF_TEST_IMAGES = 12
ROUNDING_SHARE = 0.05  # of the logits' range: how far casting the weights to 16 bits may move them
FOLDED = "folded"  # among a card's arguments: the weights are those of the network with its branches folded


def build_model(card: Card, *, pretrained: PretrainedCfg | None = None, **overrides: object) -> nn.Module:
    """`pretrained` says where weights are to be found. See `bplat.model.hub`."""
    # is_model also keeps out timm's "hf-hub:" names, with which a card could start a download.
    if not timm.is_model(card.architecture) or ":" in card.architecture:
        raise BplatError(f"timm knows no architecture called {card.architecture!r}")
    arguments = card.arguments | overrides
    if unsafe := {"checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay", "cache_dir"} & set(arguments):
        raise BplatError(f"a model's arguments may not name files to load: {', '.join(sorted(unsafe))}")
    is_folded = arguments.pop(FOLDED, False)
    try:
        model = timm.create_model(
            card.architecture, pretrained is not None, pretrained, num_classes=len(card.classes), **arguments
        )
    except (TypeError, ValueError, AssertionError, RuntimeError) as error:
        unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if unknown and unknown[1] in arguments:
            settings = ", ".join(_settings_of(card.architecture))
            raise BplatError(f"{card.architecture} has no setting {unknown[1]}: it has {settings}") from error
        raise BplatError(f"cannot build {card.architecture} with {card.arguments}: {first_line(error)}") from error
    return reparameterize_model(model, inplace=True) if is_folded else model


def arguments_for(architecture: str, size: int, given: dict[str, Any]) -> dict[str, Any]:
    """A card's arguments. timm marks the architectures that are built for one size; others refuse `img_size`."""
    if variant := variant_of(architecture):
        return {"patch_size": default_patch(VARIANTS[variant], size), **given, "img_size": size}
    config = timm.get_pretrained_cfg(architecture)
    return given | {"img_size": size} if config and config.fixed_input_size else dict(given)


def has_branches(model: nn.Module) -> bool:
    """Whether it trains with parallel branches or norms that fold into one layer, as MobileOne and RepVGG do."""
    return any(hasattr(part, way) for part in model.modules() for way in ("fuse", "reparameterize", "switch_to_deploy"))


def seal(model: nn.Module, card: Card) -> Card:
    """The card with this model's hash and self-test in it. The model must be on the CPU, in eval mode."""
    candidates = drawn_images(range(2 * SELF_TEST_IMAGES), card.size)
    logits = torch.from_numpy(PixelModel(model, card).logits(candidates))
    # Keep the clearest answers among the flat and among the shaded images: a near-tie could fail a sound backend.
    best = logits.topk(2).values
    clearest = (best[:, 0] - best[:, 1]).view(-1, 2).topk(SELF_TEST_IMAGES // 2, dim=0).indices
    seeds = sorted((clearest * 2 + torch.arange(2)).flatten().tolist())
    return replace(card, version=_hash(model.state_dict()), self_test=SelfTest(seeds, logits[seeds].tolist()))


def save_checkpoint(path: Path, weights: dict[str, Tensor], card: Card, *, half: bool = False) -> Card:
    """`half` stores the matrices in float16. The hash and the self-test are then those of the rounded weights."""
    weights = storable(weights)
    if half:
        weights |= {name: tensor.half() for name, tensor in weights.items() if tensor.ndim > 1}
    with torch.random.fork_rng(devices=[]):
        model = build_model(card).eval()
    model.load_state_dict(weights)
    card = seal(model, card)
    write_atomically(path, save(weights, {CARD_KEY: card.to_json()}))
    return card


def load_checkpoint(path: str | PathLike[str]) -> tuple[nn.Module, Card]:
    """The model, on the CPU and in eval mode, and its card."""
    if not Path(path).is_file():
        raise BplatError(f"no such checkpoint file: {path}")
    return parse_checkpoint(Path(path).read_bytes(), Path(path))


def parse_checkpoint(content: bytes, path: Path) -> tuple[nn.Module, Card]:
    weights, metadata = parse_tensors(content, path)
    if CARD_KEY not in metadata:
        raise BplatError(f"{path} has no model card: {IMPORT_IT}")
    card = Card.from_json(metadata[CARD_KEY], path)
    rounded = any(tensor.dtype in (torch.bfloat16, torch.float16) for tensor in weights.values())
    if not rounded and _hash(weights) != card.version:
        raise BplatError(f"{path} is damaged: its weights do not match the hash in its card")
    model = build_model(card)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise BplatError(f"the weights in {path} do not fit {card.architecture} as its card describes it") from error
    cast_since_saved = rounded and _hash(model.state_dict()) != card.version
    return model.eval(), _reseal_rounded(model, card, path) if cast_since_saved else card


def serialise(model: nn.Module, card: Card) -> bytes:
    """A checkpoint's bytes, for a model that `seal` has already described."""
    return save(storable(model.state_dict()), {CARD_KEY: card.to_json()})


def storable(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies, since safetensors refuses tensors that share memory, as some of CoaT's do."""
    return {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}


def _reseal_rounded(model: nn.Module, card: Card, path: Path) -> Card:
    """Weights cast to 16 bits no longer match their hash, so the self-test vouches for them, and they get a new one."""
    if card.self_test is None:
        raise BplatError(f"the card of {path} has no self-test")
    expected = torch.tensor(card.self_test.logits)
    found = torch.from_numpy(PixelModel(model, card).logits(drawn_images(card.self_test.seeds, card.size)))
    spread = (expected.amax(1) - expected.amin(1)).median()
    if not (found - expected).abs().amax(1).median() <= ROUNDING_SHARE * spread:
        raise BplatError(f"{path} is damaged: its answers differ from its card's by more than 16-bit weights explain")
    resealed = seal(model, card)
    warn(f"{path} has been cast to 16 bits: running it in fp32, as version {resealed.version}")
    return resealed


def parse_tensors(content: bytes, path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        return load(content), safetensors_header(content).get("__metadata__", {})
    except SafetensorError as error:
        cause = first_line(error) if content[8:9] == b"{" else IMPORT_IT
        raise BplatError(f"{path} is not a readable safetensors checkpoint: {cause}") from error


def _settings_of(architecture: str) -> list[str]:
    """The names that `--set model.NAME=VALUE` takes."""
    model = timm.create_model(architecture)
    names = [*inspect.signature(type(model)).parameters]
    if isinstance(getattr(model, "config", None), Config):
        names = [entry.name for entry in fields(Config)] + names
    return [name for name in names if name not in ("config", "cfg", "num_classes", "kwargs", "device", "dtype")]


def _hash(weights: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode() + weights[name].contiguous().numpy().tobytes())
    return digest.hexdigest()[:12]
