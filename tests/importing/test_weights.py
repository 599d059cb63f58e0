"""Networks that timm builds, from a file, a folder or a module."""

import argparse
import json
import sys
import types
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file
from timm.data import create_transform
from timm.models._hub import save_for_hf
from timm.utils import reparameterize_model
from torchvision import transforms

from bplat import BplatError, Classifier, import_model, pretrained, train
from bplat.card import Card
from bplat.model import load_checkpoint
from tests.importing.networks import CLASSES, FLAGS, PHOTOS, RESIZE, TRANSFORM, assert_answers, inputs, network

TINY_BPLAT = {"img_size": 32, "width": 32, "depth": 1}


def under(prefix, model):
    return {prefix + key: tensor for key, tensor in model.state_dict().items()}


def from_file(content, arch="test_resnet", **flags):
    torch.save(content, "w.pth")
    return import_model("w.pth", "m.safetensors", arch=arch, **FLAGS | flags)


@pytest.fixture
def lightning_dictionary(monkeypatch):
    name = "lightning.fabric.utilities.data"
    kind = type("AttributeDict", (dict,), {"__module__": name})
    for module in ("lightning", "lightning.fabric", "lightning.fabric.utilities", name):
        monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(AttributeDict=kind))
    return kind


@pytest.mark.parametrize("layout", ["plain", "compiled", "script", "lightning"])
def test_weights_are_found_however_a_training_loop_saved_them(layout, lightning_dictionary):
    model, other = network(), network(seed=1)
    content = {
        "plain": model.state_dict(),
        "compiled": {"model": under("module._orig_mod.", model), "best": np.float64(0.5), "seen": np.arange(3)},
        "script": {
            "state_dict": other.state_dict(),
            "state_dict_ema": under("module.", model),
            "args": argparse.Namespace(data=Path("images")),
        },
        "lightning": {
            "state_dict": under("net.", model) | {"criterion.weight": torch.ones(4)},
            "hyper_parameters": lightning_dictionary(lr=0.1),
        },
    }[layout]
    assert_answers(from_file(content), model(inputs()))


class Trap:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (lambda: {"model": network().state_dict(), "x": Trap()}, {}, r"holds code \(.*open\)"),
        (network, {}, r"holds code \(timm.*ResNet"),
        (lambda: network(layers=[1, 2, 1, 1]).state_dict(), {}, "no place for the weights layer2.1"),
        (lambda: network("test_efficientnet").state_dict(), {}, r"lacks \d+ of test_resnet's"),
        (lambda: under("a.", network()) | under("b.", network()), {}, "several networks, under a., b."),
        (lambda: network().state_dict(), {"classes": ["a", "b"]}, "has 4 outputs .* 2 class names"),
        (lambda: network(in_chans=1).state_dict(), {}, "--set model.in_chans=1"),
        (lambda: network().state_dict() | {"fc.bias": torch.full([4], torch.nan)}, {}, "NaN"),
        (lambda: network().state_dict(), {"std": None, "crop_pct": None}, "never guesses them: --crop-pct, --std$"),
        (lambda: network().state_dict(), {"mean": "123.7,116,104"}, "write 123.7 as 123.7/255"),
        (lambda: network().state_dict(), {"crop_pct": 87.5}, "at most 1"),
        (lambda: network().state_dict(), {"arch": "bplat_n", "set": ["model.window=2"]}, "no setting.*window_size"),
    ],
)
def test_what_cannot_be_imported_rightly_gets_its_cause(content, flags, cause):
    with pytest.raises(BplatError, match=cause):
        from_file(content(), **flags)
    assert [path.name for path in Path().iterdir()] == ["w.pth"]


@pytest.mark.parametrize(
    "wrong",
    [{"crop_pct": 0.78}, {"resize": "squash"}, {"interpolation": "bicubic"}, {"mean": [0.42, 0.5, 0.6]}, {"bgr": True}],
)
def test_a_setting_that_is_not_the_sources_fails_the_proof(wrong):
    with pytest.raises(BplatError, match="not written, since it failed: the source from 50 files"):
        import_model(network(), "m.safetensors", transform=TRANSFORM, **FLAGS | wrong)
    assert not list(Path().iterdir())


def test_a_transform_states_the_preprocessing_by_itself():
    model = network().train()
    bgr = transforms.Compose([TRANSFORM, lambda x: x.flip(0)])
    import_model(model, "m.safetensors", transform=bgr, classes=CLASSES, threads=1)
    assert model.training
    card = assert_answers("m.safetensors", model.eval()(inputs(bgr)))
    assert (card.crop_pct, card.rounding, card.geometry.interpolation) == (0.8, "nearest", "bilinear")
    assert card.mean + card.std == pytest.approx(FLAGS["mean"] + FLAGS["std"], abs=1e-5)


def test_a_module_whose_weights_do_not_say_how_it_was_built_is_not_rebuilt_wrongly():
    with pytest.raises(BplatError, match="on the same pixels"):
        import_model(network(act_layer="gelu"), "m.safetensors", **FLAGS)


def test_a_grey_network_gets_the_grey_that_it_was_trained_on():
    model = network(in_chans=1)
    file = from_file(model.state_dict(), set={"model.in_chans": 1}, mean=0.4, std=0.2)
    grey = transforms.Compose([RESIZE, transforms.Grayscale(), transforms.Normalize(0.4, 0.2)])
    assert_answers(file, model(inputs(grey)))


def test_a_bplat_from_another_loop_gets_the_static_graph():
    model = network("bplat_n", **TINY_BPLAT)
    import_model(model, "m.onnx", bgr=True, **FLAGS)
    assert assert_answers("m.onnx", model(inputs().flip(1)), 5e-3).export.blocks


def test_a_folder_of_timms_states_everything_and_the_result_can_be_fine_tuned(cli, colours):
    model = network()
    settings = {"input_size": (3, 32, 32), "crop_pct": 0.9, "crop_mode": "squash", "mean": (0.5,) * 3}
    save_for_hf(model, "folder", {"label_names": CLASSES}, safe_serialization=True)
    config = json.loads(Path("folder/config.json").read_text())
    config["pretrained_cfg"] |= settings
    Path("folder/config.json").write_text(json.dumps(config))
    result = cli("import", "folder", "--out", "m.safetensors", "--json", "--threads", 1)
    report = json.loads(result.out)
    assert report["passed"] and report["taken"]["crop_pct"] == {"value": 0.9, "from": "timm's configuration"}
    transform = create_transform(**settings, **{key: config["pretrained_cfg"][key] for key in ("interpolation", "std")})
    card = assert_answers(report["file"], model(inputs(transform)))

    tuned = train(colours, "run", init="m.safetensors", freeze=True, device="cpu", threads=1)
    assert load_checkpoint(tuned)[1].geometry == card.geometry

    del config["pretrained_cfg"]["mean"], config["label_names"]
    Path("folder/config.json").write_text(json.dumps(config))
    assert cli("import", "folder", "--out", "n.onnx").err.endswith("never guesses them: --classes, --mean")


def test_weights_may_have_their_branches_folded_already():
    model = network("repvgg_a0")
    for norm in model.modules():
        norm.momentum = 1.0  # so that one pass gives it true statistics
    model.train()(torch.cat([inputs(), torch.randn(14, 3, 32, 32)]))
    model.eval()
    file = from_file(reparameterize_model(model).state_dict(), "repvgg_a0")
    assert_answers(file, model(inputs()), 2e-3)

    save_for_hf(reparameterize_model(model), "folder", {"label_names": CLASSES}, safe_serialization=True)
    with pytest.raises(BplatError, match="saved with its training-time branches folded"):
        import_model("folder", "n.onnx")


def test_data_gives_the_accuracy_that_flags_alone_cannot_prove(cli, bundled):
    model, card = bundled
    save_file(model.state_dict(), "w.safetensors")
    Path("classes.txt").write_text("\r\n".join(card.classes) + "\r\n\r\n", "utf-8-sig")
    for label, photo in zip(("cat", "airplane"), PHOTOS, strict=True):
        Path("data", label).mkdir(parents=True)
        Path("data", label, "0.jpg").write_bytes(Path(photo).read_bytes())
    command = ["import", "w.safetensors", "--arch", "bplat_n", "--classes", "classes.txt", "--out", "m.safetensors"]
    command += ["--threads", 1, "--img-size", 32, "--resize", "squash", "--interpolation", "bicubic"]
    command += ["--mean", ",".join(map(str, card.mean)), "--std", ",".join(map(str, card.std))]
    assert "nothing has checked the flags" in cli(*command).out
    assert "top-1 50.0% on 2 images" in cli(*command, "--data", "data").out
    imported = load_checkpoint("m.safetensors")[1]
    assert (imported.classes, imported.format_version) == (card.classes, 1)


def test_only_a_card_that_an_older_release_would_misread_has_a_new_format(bundled):
    for change in ({"crop_pct": 0.9}, {"rounding": "nearest"}, {"resize_filter": "bilinear with antialiasing"}):
        card = replace(bundled[1], **change)
        assert json.loads(card.to_json())["format_version"] == 2 and Card.from_json(card.to_json(), "x") == card
    assert json.loads(replace(bundled[1], resize="crop").to_json())["format_version"] == 1


@pytest.mark.parametrize("file", ["w.pth", "w.safetensors", "w.onnx"])
def test_other_commands_send_a_foreign_file_to_import(cli, colours, file):
    torch.save(network().state_dict(), "w.pth")
    save_file(network().state_dict(), "w.safetensors")
    graph = onnx.load(pretrained.GRAPH)
    del graph.metadata_props[:]
    onnx.save(graph, "w.onnx")
    with pytest.raises(BplatError, match="bplat import"):
        Classifier(file)
    assert "bplat import" in cli("export", "--checkpoint", file).err
    assert "bplat import" in cli("train", "--data", colours, "--arch", file).err
    assert "cannot write" in cli("import", file, "--out", "w.safetensors").err
