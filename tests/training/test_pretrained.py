"""Frozen backbones and other architectures. The hub is a cache that the tests fill, read in offline mode."""

import signal
from pathlib import Path

import huggingface_hub.constants
import pytest
import timm
import torch
from timm.layers import PatchEmbed
from timm.models._hub import save_for_hf
from torch.nn.modules.module import register_module_forward_pre_hook

from bplat.model import hub, load_checkpoint
from bplat.training.setup import plan
from tests.images import write_classes
from tests.training.runs import card, losses, version

CPU = ["--threads", 1, "--device", "cpu"]
SMALL = "test_vit.r160_in1k"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("hub").resolve()))


def publish(repository, **arguments):
    folder = Path("hub", "models--" + repository.replace("/", "--"))
    torch.manual_seed(0)
    model = timm.create_model(SMALL, **arguments)
    save_for_hf(model, folder / "snapshots" / ("0" * 40), model_args=arguments, safe_serialization=True)
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text("0" * 40)
    return model


@pytest.fixture
def backbone(monkeypatch):
    for module in (hub, plan):
        monkeypatch.setattr(module, "DEFAULT_BACKBONE", SMALL)
        monkeypatch.setattr(module, "BACKBONE_SIZE", 32)
    return publish(f"timm/{SMALL}")


def test_pretrained_alone_fits_only_a_classifier_and_resumes_without_repeating_a_feature(cli, colours, backbone):
    outcome = cli("train", "--data", colours, "--pretrained", *CPU)
    assert "cross-validation chose" in outcome.err
    model, trained = load_checkpoint("runs/pretrained/model.safetensors")
    assert trained.training.accuracy["val_top1"] == 1 and trained.temperature and trained.familiarity
    assert torch.equal(model.blocks[0].attn.qkv.weight, backbone.blocks[0].attn.qkv.weight)
    assert Path("runs/pretrained/report.html").exists() and not Path("runs/pretrained/cached-outputs").exists()

    def stopping(module, inputs):
        if isinstance(module, PatchEmbed) and len(inputs[0]) > 2:
            if not batches:
                signal.raise_signal(signal.SIGINT)
            batches.append(len(inputs[0]))

    batches = []
    flags = ["train", "--data", colours, "--pretrained", "--epochs", 9, "--out", "stopped", *CPU]
    with register_module_forward_pre_hook(stopping):
        stopped = cli(*flags)
        assert (stopped.code, batches) == (130, [32])
        assert "epochs has no effect" in stopped.err
        assert cli(*flags, "--resume").code == 0
    assert (batches[:3], version("stopped")) == ([32, 16, 12], trained.version)


@pytest.mark.parametrize("flags", [["--no-freeze"], ["--arch", f"timm/{SMALL}"]])
def test_a_named_or_unfrozen_backbone_is_fine_tuned(cli, colours, backbone, flags):
    last = ["--epochs", 2, "--set", "keep=last", "--out", "run", *CPU]
    assert cli("train", "--data", colours, "--pretrained", *flags, *last).code == 0
    assert losses("run")[0] < 0.5  # the classifier was fitted first
    tuned = load_checkpoint("run/model.safetensors")[0].blocks[0].attn.qkv.weight
    assert 0 < (tuned - backbone.blocks[0].attn.qkv.weight).abs().max() < 1e-3


def test_a_published_cnn_keeps_its_statistics_and_its_gentle_rate_from_one_version_to_the_next(cli, colours):
    published = timm.create_model("test_resnet")
    save_for_hf(published, "cnn", safe_serialization=True)
    last = ["--data", colours, "--epochs", 1, "--set", "keep=last", *CPU]
    assert cli("train", "--arch", "local-dir:cnn", "--pretrained", "--out", "first", *last).code == 0
    assert cli("train", "--init", "first/model.safetensors", "--out", "second", *last).code == 0
    model, second = load_checkpoint("second/model.safetensors")
    assert torch.equal(model.bn1.running_var, published.bn1.running_var)
    assert second.training.recipe["lr"] == card("first").training.recipe["lr"]


@pytest.mark.parametrize("name", ["hf-hub:a/b", "a/b", f"local-dir:hub/models--a--b/snapshots/{'0' * 40}"])
def test_a_hub_name_gives_a_checkpoint_that_opens_without_the_hub(cli, colours, name):
    published = publish("a/b", depth=1)
    outcome = cli("train", "--data", colours, "--arch", name, "--pretrained", "--freeze", "--img-size", 32, *CPU)
    assert outcome.code == 0, outcome.err
    Path("hub").rename("gone")
    (checkpoint,) = Path("runs").glob("*/model.safetensors")
    model, trained = load_checkpoint(checkpoint)
    assert (len(model.blocks), trained.mean) == (1, [0.5] * 3)
    assert torch.equal(model.patch_embed.proj.weight, published.patch_embed.proj.weight)


@pytest.mark.parametrize("flags", [[], ["--arch", "hf-hub:a/b"]])
def test_with_no_network_one_line_says_how_to_supply_the_weights(cli, colours, flags):
    outcome = cli("train", "--data", colours, "--pretrained", *flags, *CPU)
    assert outcome.code == 1 and not Path("runs").exists()
    assert "hf download" in outcome.err.splitlines()[-1] and "local-dir:" in outcome.err.splitlines()[-1]


def test_a_network_with_two_classifiers_is_frozen_and_then_fine_tuned_on_other_classes(cli, colours):
    narrow = ["--set", "model.depth=1", "--set", "model.embed_dim=24", *CPU]
    cli("train", "--data", colours, "--arch", "deit_tiny_distilled_patch16_224", "--freeze", "--out", "first", *narrow)
    assert card("first").training.accuracy["val_top1"] == 1
    data = write_classes(Path("new"), {"grey": 5, "red": 5})
    flags = ["--no-freeze", "--img-size", 48, "--epochs", 1, "--lr", 0, "--set", "warmup_epochs=0", "--out", "second"]
    outcome = cli("train", "--data", data, "--init", "first/model.safetensors", *flags, *CPU)
    assert outcome.code == 0 and "shapes differ" not in outcome.err
    first, second = (load_checkpoint(f"{run}/model.safetensors")[0] for run in ("first", "second"))
    assert torch.equal(second.head_dist.weight[1], first.head_dist.weight[2])


def test_the_papers_recipe_trains_a_network_that_has_no_stochastic_depth(cli):
    data = write_classes(Path("data"), {"blue": 2, "red": 2})
    outcome = cli("train", "--data", data, "--arch", "ghostnet_050", "--recipe", "paper", "--epochs", 1, *CPU)
    assert outcome.code == 0 and "drop_path has no effect" in outcome.err


def test_a_size_that_is_too_small_for_a_network_gets_one_line(cli, colours):
    outcome = cli("train", "--data", colours, "--arch", "inception_v3", "--img-size", 32, *CPU)
    assert "inception_v3 does not run at 32 px: try --img-size 299" in outcome.err.splitlines()[-1]


def test_a_network_that_the_datas_size_does_not_fit_trains_at_its_own(cli):
    data = write_classes(Path("data"), {"blue": 2, "red": 2})
    narrow = ["--set", "model.embed_dims=[8,8,8,8]", "--set", "model.depths=[1,1,1,1]", *CPU]
    outcome = cli("train", "--data", data, "--arch", "efficientformer_l1", "--freeze", "--out", "run", *narrow)
    assert (outcome.code, card("run").size) == (0, 224)


def test_a_network_that_shares_weights_between_its_layers_is_saved(cli):
    data = write_classes(Path("data"), {"blue": 2, "red": 2})
    narrow = ["--set", "model.embed_dims=[8,8,8,8]", "--set", "model.num_heads=8", *CPU]
    assert cli("train", "--data", data, "--arch", "coat_lite_tiny", "--epochs", 1, "--out", "run", *narrow).code == 0
    assert card("run").training.epochs == 1
