import copy
import json
from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch

from bplat import BplatError, pretrained
from bplat.card import Card
from bplat.model import FeaturePyramid, load_checkpoint
from bplat.model.checkpoint import build_model
from tests.models import TINY


@pytest.mark.parametrize(("variant", "paper", "slack"), [("t", 5.8e6, 0.06), ("s", 14.4e6, 0.02), ("b", 57.2e6, 0.02)])
def test_parameter_counts_are_the_papers(variant, paper, slack):
    model = timm.create_model(f"bplat_{variant}", num_classes=100, img_size=32)
    assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(paper, rel=slack)


@pytest.mark.parametrize("variant", "ntsb")
@pytest.mark.parametrize("size", [32, 224])
def test_every_weight_of_every_variant_gets_a_gradient(variant, size):
    model = timm.create_model(f"bplat_{variant}", num_classes=7, img_size=size, depth=2)
    logits = model(torch.randn(2, 3, size, size))
    assert logits.shape == (2, 7)
    assert model.config.patch_size == (16 if size == 224 else 4 if variant == "n" else 2)
    (logits.square().sum() + model.centroid_loss()).backward()
    assert [name for name, weight in model.named_parameters() if not weight.grad.any()] == []


@pytest.mark.parametrize(
    ("arguments", "nearest"),
    [({"img_size": 30, "patch_size": 4}, "24 or 32"), ({"img_size": 32, "window_size": 3}, "24 or 48")],
)
def test_a_size_that_does_not_fit_is_refused_with_the_nearest_that_do(arguments, nearest):
    with pytest.raises(BplatError, match=f"use {nearest}$"):
        timm.create_model("bplat_n", **arguments)


def test_a_model_can_be_copied_in_the_middle_of_training():
    model, images = timm.create_model("bplat_n", img_size=32, **TINY), torch.randn(2, 3, 32, 32)
    model(images)
    assert torch.equal(copy.deepcopy(model).eval()(images), model.eval()(images))


def test_features_follow_an_input_whose_size_changes_from_call_to_call():
    features = timm.create_model("bplat_t", features_only=True, out_indices=(0, 1), **TINY)
    assert features.feature_info.reduction() == [16, 16]
    for height, width in [(224, 224), (96, 208), (250, 130), (16, 32)]:
        maps = features(torch.randn(2, 3, height, width))
        assert [tuple(m.shape) for m in maps] == [(2, 32, -(-height // 16), -(-width // 16))] * 2
        assert all(m.isfinite().all() for m in maps)


def test_intermediates_and_the_classifier_behave_as_timm_expects():
    model, images = timm.create_model("bplat_n", img_size=32, **TINY).eval(), torch.randn(1, 3, 32, 48)
    final, (last,) = model.forward_intermediates(images, 1, norm=True, output_fmt="NLC")
    assert torch.equal(final, model.forward_features(images))
    assert torch.equal(last, final)
    model.reset_classifier(0)
    assert torch.equal(model(images), final.mean(1))
    model.reset_classifier(3)
    assert model(images).shape == (1, 3)


def test_the_pyramid_has_a_map_at_each_stride():
    maps = FeaturePyramid(timm.create_model("bplat_t", **TINY), 8)(torch.randn(1, 3, 64, 96))
    assert [tuple(m.shape[1:]) for m in maps.values()] == [(8, 16, 24), (8, 8, 12), (8, 4, 6), (8, 2, 3)]


def test_a_checkpoint_with_one_flipped_bit_is_refused():
    content = bytearray(pretrained.CHECKPOINT.read_bytes())
    content[-5000] ^= 1
    Path("m.safetensors").write_bytes(content)
    with pytest.raises(BplatError, match="do not match the hash"):
        load_checkpoint("m.safetensors")


def test_a_card_cannot_make_timm_load_other_files(bundled):
    card = bundled[1]
    with pytest.raises(BplatError, match="may not name files"):
        build_model(replace(card, arguments={"checkpoint_path": "weights.pth"}))
    with pytest.raises(BplatError, match="no architecture"):
        build_model(replace(card, architecture="local-dir:somewhere"))


def test_a_card_survives_json_and_a_newer_format_asks_for_an_upgrade(bundled):
    card = bundled[1]
    assert Card.from_json(card.to_json(), "x") == card
    with pytest.raises(BplatError, match="upgrade bplat"):
        Card.from_json(json.dumps({"format_version": 3}), "x")
    with pytest.raises(BplatError, match="damaged model card"):
        Card.from_json(card.to_json().replace('"squash"', '"stretch"'), "x")
