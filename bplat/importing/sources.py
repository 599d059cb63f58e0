"""Each kind of source, opened as one value: a network, and what the source says of its classes and its input."""

import copy
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

import onnx
from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset
from torch import Tensor, nn
from torchvision.transforms import Compose, Grayscale

from bplat.card import Card
from bplat.errors import BplatError, first_line
from bplat.files import CHECKPOINT, AnyPath
from bplat.importing.graph import GraphInput, read_graph
from bplat.importing.preprocessing import Pipeline, Preprocessing
from bplat.importing.weights import Weights, read_tensors
from bplat.model import BPLAT, hub

FILE_SUFFIXES = (".onnx", ".safetensors", ".pth", ".pt", ".tar", ".ckpt", ".bin")
CROP_MODES = {"center": "crop", "squash": "squash"}  # timm's names, and ours


@dataclass(frozen=True)
class Source:
    network: Weights | nn.Module | onnx.ModelProto
    channels: int = 3
    origin: str = ""  # what states the classes and the preprocessing, in words
    classes: list[str] | None = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    pipeline: Pipeline | None = None
    pipeline_name: str = "its image processor"


def open_source(
    source: AnyPath | nn.Module,
    arch: str | None,
    arguments: dict[str, Any],
    img_size: int | None,
    as_checkpoint: bool,
) -> Source:
    if isinstance(source, nn.Module):
        return _module(source, arch, arguments, as_checkpoint)
    path = Path(source)
    if path.is_file() and path.suffix.lower() != ".onnx":
        if arch is None and CHECKPOINT.describes(path):
            raise BplatError(f"{path} already has a model card: bplat serve and bplat export take it as it is")
        tensors = read_tensors(path)
        if arch is None:
            raise BplatError(f"{path} holds only weights: name their architecture with --arch, such as --arch resnet50")
        return _weights(tensors, arch, arguments)
    if not path.exists() and (path.suffix.lower() in FILE_SUFFIXES or str(source).startswith((".", "/"))):
        raise BplatError(f"no such file or folder: {source}")
    if arch:
        raise BplatError(f"{source} has an architecture of its own: --arch is for a file of weights")
    if path.is_file():
        return _onnx(path)
    name = f"local-dir:{path}" if path.is_dir() else str(source)
    try:
        published = hub.read_source(name)
    except hub.NotTimmError:
        return _transformers(name.removeprefix("local-dir:").removeprefix("hf-hub:"))
    return _timm(published, arguments, img_size)


def imagenet_classes(count: int = 1000) -> list[str] | None:
    if subset := infer_imagenet_subset({"num_classes": count}):
        return ImageNetInfo(subset).label_descriptions()
    return None


def _weights(
    tensors: dict[str, Tensor], arch: str, arguments: dict[str, Any], module: nn.Module | None = None
) -> Source:
    known = hub.read_source(arch)
    weights = Weights(known.architecture, known.arguments | arguments, tensors, module)
    return Source(weights, weights.channels)


def _module(module: nn.Module, arch: str | None, arguments: dict[str, Any], as_checkpoint: bool) -> Source:
    """A BPLAT is always built again from its weights, since only then does it get the static graph."""
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = getattr(module, "_orig_mod", None) or module.module  # type: ignore[assignment]
    module = copy.deepcopy(module).cpu().float().eval()
    if isinstance(module, BPLAT):
        arguments = {name: value for name, value in vars(module.config).items() if value is not None} | arguments
    if arch is None and (as_checkpoint or isinstance(module, BPLAT)):
        arch = getattr(module, "pretrained_cfg", {}).get("architecture")
    if arch:
        return _weights(module.state_dict(), arch, arguments, module)
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    return Source(module, 1 if first and first.in_channels == 1 else 3)


def _onnx(path: Path) -> Source:
    graph = read_graph(path)
    image = GraphInput.of(graph)
    mean, std = ([0.0] * 3, [1 / 255] * 3) if image.is_uint8 else (None, None)  # it normalises by itself
    return Source(graph, image.channels, "the graph's input", None, Preprocessing(image.size, mean=mean, std=std))


def _timm(published: hub.TimmSource, arguments: dict[str, Any], img_size: int | None) -> Source:
    """Only what the configuration states is taken, and none of timm's defaults."""
    config, stated = published.config, published.stated
    channels, height, width = config.input_size
    if height != width:
        raise BplatError(f"{published.architecture} takes {height} x {width} px, and bplat serves only square inputs")
    if config.crop_mode not in CROP_MODES:
        raise BplatError(f"{published.architecture} has the crop mode {config.crop_mode}, which bplat lacks")
    if config.num_classes < 1:
        raise BplatError(f"{published.architecture} has no classifier: fit one with bplat train --pretrained --arch")

    arguments = published.arguments | arguments
    channels = arguments.setdefault("in_chans", channels)
    mean, std = (list(stated[key]) * (3 // len(stated[key])) if key in stated else None for key in ("mean", "std"))
    preprocessing = Preprocessing(
        height if "input_size" in stated else None,
        CROP_MODES[config.crop_mode],  # type: ignore[arg-type]
        stated.get("crop_pct"),
        stated.get("interpolation"),
        mean,
        std,
    )
    size = img_size or height
    pipeline = None
    if not preprocessing.missing_flags():
        settings = {key: getattr(config, key) for key in ("interpolation", "mean", "std", "crop_pct", "crop_mode")}
        settings |= {key: settings[key][:channels] for key in ("mean", "std")}
        pipeline = Compose([Grayscale()] * (channels == 1) + [create_transform(size, **settings)])

    if "img_size" in arguments or config.fixed_input_size:
        arguments["img_size"] = size  # timm then resamples the position embeddings
    shape = Card(
        "", published.architecture, arguments, size, "squash", [0.0] * 3, [1.0] * 3, [""] * config.num_classes, True
    )
    model = hub.load_pretrained(published, shape).eval()
    weights = Weights(published.architecture, arguments, model.state_dict(), model)
    return Source(weights, weights.channels, "timm's configuration", _timm_classes(published), preprocessing, pipeline)


def _timm_classes(published: hub.TimmSource) -> list[str] | None:
    """timm's own ImageNet models name no classes. A thousand outputs alone do not make a model one of them."""
    config = published.config
    if names := config.label_names:
        names = [names.get(str(i), str(i)) for i in range(config.num_classes)] if isinstance(names, dict) else names
        return [str(name) for name in names]
    if hub.is_timms_own(published):
        return imagenet_classes(config.num_classes)
    return None


def _transformers(name: str) -> Source:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    repository, _, revision = (name, "", "") if Path(name).is_dir() else name.partition("@")
    options: dict[str, Any] = {"revision": revision or "main", "trust_remote_code": False}
    try:
        with hub.downloading(name):
            config = transformers.AutoConfig.from_pretrained(repository, **options)
            _check_task(name, config)
            module, account = transformers.AutoModelForImageClassification.from_pretrained(
                repository, dtype="float32", weights_only=True, output_loading_info=True, **options
            )
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        cause = (
            "it needs code of its own, which bplat does not run" if "custom code" in str(error) else first_line(error)
        )
        raise BplatError(f"cannot open {name} with timm or transformers: {cause}") from error
    if missing := sorted(account["missing_keys"]):  # transformers would leave them random
        raise BplatError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}")

    classes = [config.id2label[index] for index in range(config.num_labels)]
    named = classes != [f"LABEL_{index}" for index in range(len(classes))]
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(repository, **options)
        pipeline = Compose([processor, itemgetter("pixel_values")])
    except (OSError, ValueError):  # it has none, so the flags must state everything
        pipeline = None
    channels = getattr(config, "num_channels", 3)
    return Source(module.eval(), channels, "its configuration", classes if named else None, pipeline=pipeline)


def _check_task(name: str, config: Any) -> None:
    kinds = config.architectures or []
    if kinds and not any("ForImageClassification" in kind for kind in kinds):
        raise BplatError(f"{name} is a {kinds[0]}, not an image classifier")
    if (task := getattr(config, "problem_type", None)) not in (None, "single_label_classification"):
        raise BplatError(f"{name} was trained for {task}, and bplat gives each image one class")
