"""The names that `--arch` takes, and pretrained weights from the Hugging Face hub or from a folder."""

import difflib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors import SafetensorError
from timm.models import PretrainedCfg, parse_model_name, split_model_name_tag
from timm.models._hub import load_model_config_from_hf, load_model_config_from_path
from torch import nn

from bplat.card import Card
from bplat.errors import BplatError, first_line
from bplat.model.checkpoint import build_model
from bplat.progress import note, short_list

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"  # Apache 2.0
BACKBONE_SIZE = 140  # px, or 10 x 10 patches; the 518 that it was made for costs twenty times as much


@dataclass(frozen=True)
class Source:
    """An architecture, and where its pretrained weights are."""

    architecture: str  # in timm's registry, so that a card never starts a download
    config: PretrainedCfg
    arguments: dict[str, Any] = field(default_factory=dict)


def is_default_backbone(architecture: str) -> bool:
    return split_model_name_tag(architecture)[0] == split_model_name_tag(DEFAULT_BACKBONE)[0]


def find_source(name: str) -> Source:
    """`name` is NAME, NAME.TAG, OWNER/NAME on the hub, hf-hub:OWNER/NAME or local-dir:FOLDER."""
    if name.startswith("timm/"):
        name = name.removeprefix("timm/")  # timm's own repositories are named after its registry
    if "/" not in name and ":" not in name:
        return _registered(name)
    if ":" not in name:
        name = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}"
    try:
        place, identifier = parse_model_name(name)
        with _downloading(identifier):
            read = load_model_config_from_path if place == "local-dir" else load_model_config_from_hf
            config, architecture, arguments = read(identifier)
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise BplatError(f"{name} is not a timm model: {first_line(error)}") from error
    _registered(architecture)
    known = {key: value for key, value in config.items() if key in PretrainedCfg.__dataclass_fields__}
    arguments.pop("num_classes", None)  # the card's classes decide that
    return Source(architecture, PretrainedCfg(**known), arguments)


def load_pretrained(source: Source, card: Card, **overrides: object) -> nn.Module:
    """The model that `card` describes, with the source's weights in all but its classifier."""
    config = source.config
    if not config.has_weights:
        raise BplatError(f"timm has no pretrained weights for {source.architecture}: leave out --pretrained")
    note(f"loading the pretrained weights of {source.architecture}")  # a download, or its retries, can take a minute
    try:
        with _downloading(config.hf_hub_id or source.architecture):
            return build_model(card, pretrained=config, **overrides)
    except (OSError, SafetensorError) as error:
        raise BplatError(f"cannot read the weights of {source.architecture}: {first_line(error)}") from error


def pretrained_backbone(classes: list[str]) -> tuple[nn.Module, Card]:
    """The default backbone, in eval mode. Its classifier is untrained, so only its embeddings mean anything."""
    source = find_source(DEFAULT_BACKBONE)
    mean, std = list(source.config.mean), list(source.config.std)
    arguments = {"img_size": BACKBONE_SIZE}
    card = Card("backbone", source.architecture, arguments, BACKBONE_SIZE, "squash", mean, std, classes, False)
    return load_pretrained(source, card).eval(), card


def _registered(name: str) -> Source:
    architecture, tag = split_model_name_tag(name)
    if not timm.is_model(architecture):
        close = difflib.get_close_matches(architecture, timm.list_models(), n=1)
        raise BplatError(
            f"timm knows no architecture called {name!r}" + (f": did you mean {close[0]}?" if close else "")
        )
    try:
        return Source(name, timm.get_pretrained_cfg(name) or PretrainedCfg())
    except RuntimeError as error:
        tagged = timm.list_pretrained(f"{architecture}.*")
        raise BplatError(f"{architecture} has no tag {tag!r}: use {short_list([architecture, *tagged])}") from error


@contextmanager
def _downloading(repository: str) -> Iterator[None]:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it logs every retry
    try:
        yield
    except LocalEntryNotFoundError as error:
        freeze = " --freeze" if repository == f"timm/{DEFAULT_BACKBONE}" else ""
        raise BplatError(
            f"cannot reach the Hugging Face hub for {repository}: run `hf download {repository}` on a machine that can "
            f"and copy its ~/.cache/huggingface here, or give bplat train the files as --arch local-dir:FOLDER{freeze}"
        ) from error
    except HfHubHTTPError as error:
        raise BplatError(f"the Hugging Face hub did not give {repository}: {first_line(error)}") from error
