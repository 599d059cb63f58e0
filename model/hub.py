"""The names that `--arch` takes, and pretrained weights from the Hugging Face hub or from a folder."""

import difflib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import timm
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import SafetensorError
from timm.models import PretrainedCfg, parse_model_name, split_model_name_tag
from timm.models._hub import load_model_config_from_hf, load_model_config_from_path
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from bplat.card import Card
from bplat.errors import BplatError, first_line, short_list
from bplat.model.checkpoint import build_model, has_branches, seal
from bplat.progress import note, warn

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"  # Apache 2.0
BACKBONE_SIZE = 140  # px, or 10 x 10 patches; the 518 that it was made for costs twenty times as much


@dataclass(frozen=True)
class TimmSource:
    """An architecture, and where its pretrained weights are."""

    architecture: str  # in timm's registry, so that a card never starts a download
    config: PretrainedCfg
    arguments: dict[str, Any] = field(default_factory=dict)
    stated: dict[str, Any] = field(default_factory=dict)  # `config` without timm's defaults


class NotTimmError(BplatError):
    """A folder or a repository whose configuration is another library's."""


def is_default_backbone(architecture: str) -> bool:
    return split_model_name_tag(architecture)[0] == split_model_name_tag(DEFAULT_BACKBONE)[0]


def find_source(name: str) -> TimmSource:
    """What `--arch` names, as a network that takes RGB."""
    if Path(name).is_file():
        raise BplatError(f"{name} is a file: bring it in with bplat import, and give the result to --init")
    return _for_rgb(read_source(name), name)


def read_source(name: str) -> TimmSource:
    """`name` is NAME, NAME.TAG, OWNER/NAME on the hub, hf-hub:OWNER/NAME or local-dir:FOLDER.

    A name on the hub may end in @REVISION.
    """
    if "@" in name and "/" not in name and ":" not in name:
        name = f"timm/{name}"
    if name.startswith("timm/") and "@" not in name:
        name = name.removeprefix("timm/")  # timm's own repositories are named after its registry
    if "/" not in name and ":" not in name:
        return _registered(name)
    if ":" not in name:
        name = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}"
    try:
        place, identifier = parse_model_name(name)
        with downloading(identifier):
            read = load_model_config_from_path if place == "local-dir" else load_model_config_from_hf
            config, architecture, arguments = read(identifier)
    except KeyError as error:
        raise NotTimmError(
            f"{name} is not a timm model: it cannot be trained, but bplat import may serve it"
        ) from error
    except (ValueError, TypeError, OSError, AssertionError) as error:
        raise BplatError(f"{name} is not a timm model: {first_line(error)}") from error
    _registered(architecture)
    known = {key: value for key, value in config.items() if key in PretrainedCfg.__dataclass_fields__}
    arguments.pop("num_classes", None)  # the card's classes decide that
    return TimmSource(architecture, PretrainedCfg(**known), arguments, known)


def is_timms_own(source: TimmSource) -> bool:
    """Whether its tag and its number of classes are those of weights in timm's registry."""
    name = f"{split_model_name_tag(source.architecture)[0]}.{source.config.tag}"
    return name in timm.list_pretrained() and timm.get_pretrained_cfg(name).num_classes == source.config.num_classes


def load_pretrained(source: TimmSource, card: Card, **overrides: object) -> nn.Module:
    """`card`'s model, with the source's weights. Another number of classes gets a new classifier."""
    config = source.config
    if not config.has_weights:
        raise BplatError(f"timm has no pretrained weights for {source.architecture}: leave out --pretrained")
    note(f"loading the pretrained weights of {source.architecture}")  # a download, or its retries, can take a minute
    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)  # it would list every key that does not fit
    try:
        with downloading(config.hf_hub_id or source.architecture), _all_weights_loaded(source):
            return build_model(card, pretrained=config, **overrides)
    except (OSError, SafetensorError) as error:
        raise BplatError(f"cannot read the weights of {source.architecture}: {first_line(error)}") from error


def pretrained_backbone() -> tuple[nn.Module, Card]:
    """The default backbone, in eval mode. Its classifier is untrained, so only its embeddings mean anything."""
    source = find_source(DEFAULT_BACKBONE)
    mean, std = list(source.config.mean), list(source.config.std)
    arguments = {"img_size": BACKBONE_SIZE}
    card = Card(DEFAULT_BACKBONE, source.architecture, arguments, BACKBONE_SIZE, "squash", mean, std, ["0", "1"], False)
    model = load_pretrained(source, card).eval()
    return model, seal(model, card)


def _for_rgb(source: TimmSource, name: str) -> TimmSource:
    """timm spreads a grey model's first layer over three channels, which gives a grey image the same features."""
    config = source.config
    channels = source.arguments.get("in_chans") or config.input_size[0]
    if channels not in (1, 3):
        raise BplatError(f"{name} takes {channels} channels, and bplat's images have three")
    if len(config.mean) == len(config.std) == 1:
        config = replace(config, mean=tuple(config.mean) * 3, std=tuple(config.std) * 3)
    if len(config.mean) != 3 or len(config.std) != 3:
        raise BplatError(f"the mean and std in the configuration of {name} must have one value each, or three")
    if channels == 3:
        return replace(source, config=config)
    note(f"{name} takes one channel: it will see the mean of red, green and blue")
    return replace(source, config=config, arguments=source.arguments | {"in_chans": 3})


@contextmanager
def _all_weights_loaded(source: TimmSource) -> Iterator[None]:
    """For a new classifier, timm loads whichever weights fit, even none, and does not return torch's account of it."""
    accounts: list[Any] = []  # each module's hook is handed the same one, for the whole model
    modules: list[nn.Module] = []
    with ExitStack() as hooks:

        def watch(_parent: nn.Module, _name: str, module: nn.Module | None) -> None:
            if module is not None:
                modules.append(module)
                hooks.enter_context(module.register_load_state_dict_post_hook(lambda _, keys: accounts.append(keys)))

        hooks.enter_context(register_module_module_registration_hook(watch))
        try:
            yield
        finally:  # with as many classes as before, timm fails by itself, but does not say why
            if accounts and source.config.source:  # timm's own registry knows what its files may lack
                _check_keys(source, modules, *accounts[-1])


def _check_keys(source: TimmSource, modules: list[nn.Module], missing: list[str], unused: list[str]) -> None:
    classifier = source.config.classifier or ()
    heads = tuple(f"{name}." for name in ["head", *([classifier] if isinstance(classifier, str) else classifier)])
    missing = [key for key in missing if not key.startswith(heads) and not key.endswith("num_batches_tracked")]
    if missing:
        if unused and any(map(has_branches, modules)) and not any(key.endswith(missing[0]) for key in unused):
            raise BplatError(
                f"{source.architecture} was saved with its training-time branches folded: "
                f"give its file of weights to bplat import, with --arch {source.architecture}"
            )
        instead = f", and has {unused[0]}, which the model lacks: rename its keys" if unused else ""
        raise BplatError(
            f"the file lacks {len(missing)} of {source.architecture}'s weights, such as {missing[0]}{instead}"
        )
    if unused:
        warn(f"{source.architecture} has no use for these weights in the file: {short_list(unused)}")


def _registered(name: str) -> TimmSource:
    architecture, tag = split_model_name_tag(name)
    if not timm.is_model(architecture):
        close = difflib.get_close_matches(architecture, timm.list_models(), n=1)
        raise BplatError(
            f"timm knows no architecture called {name!r}" + (f": did you mean {close[0]}?" if close else "")
        )
    try:
        config = timm.get_pretrained_cfg(name) or PretrainedCfg()
        return TimmSource(name, config, stated=config.to_dict())
    except RuntimeError as error:
        tagged = timm.list_pretrained(f"{architecture}.*")
        raise BplatError(f"{architecture} has no tag {tag!r}: use {short_list([architecture, *tagged])}") from error


@contextmanager
def downloading(repository: str) -> Iterator[None]:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it logs every retry
    try:
        yield
    except Exception as error:
        if cause := _why_not_downloaded(repository, error):
            raise BplatError(cause) from error
        raise


def _why_not_downloaded(identifier: str, error: Exception) -> str | None:
    repository, _, revision = identifier.partition("@")
    reply = error.__cause__.response if isinstance(error.__cause__, HfHubHTTPError) else None
    # The hub's client has used requests, httpx and httpx2, and each has a ProxyError of its own.
    if type(error).__name__ == "ProxyError" or (reply is not None and reply.status_code == 407):
        said = first_line(error) if reply is None else "407 Proxy Authentication Required"
        return f"the proxy refused the way to the Hugging Face hub ({said}): check HTTPS_PROXY, and its password"
    if isinstance(error, GatedRepoError):
        return f"{repository} is gated: accept its terms on the Hugging Face hub, then run `hf auth login`"
    if isinstance(error, RepositoryNotFoundError):
        return f"the Hugging Face hub has no {repository}: check the name, or if it is private, run `hf auth login`"
    if isinstance(error, RevisionNotFoundError):
        return f"{repository} has no revision {revision!r} on the Hugging Face hub"
    if isinstance(error, HfHubHTTPError):
        return f"the Hugging Face hub did not give {identifier}: {' '.join(str(error).split())[:300]}"
    if isinstance(error, LocalEntryNotFoundError):
        freeze = " --freeze" if repository == f"timm/{DEFAULT_BACKBONE}" else ""
        download = f"hf download {repository}" + (f" --revision {revision}" if revision else "")
        return (
            f"cannot reach the Hugging Face hub for {repository}: run `{download}` on a machine that can "
            f"and copy its ~/.cache/huggingface here, or give bplat train the files as --arch local-dir:FOLDER{freeze}"
        )
    return None
