"""Opening a model: the self-test, files that are almost right, cards from a later release, and closing."""

import gc
import json
import weakref
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import InferenceSession
from safetensors.torch import load_file, save_file

from bplat import BplatError, Classifier, pretrained
from bplat.card import CARD_KEY, Card, Familiarity
from bplat.runtime import choice
from bplat.runtime.artifact import read_artifact
from bplat.runtime.backend import Outputs
from bplat.runtime.loaded import LoadedModel
from bplat.runtime.selftest import SelfTestError, run_self_test
from tests.images import CAT, ROOT

RELEASED = ROOT / "tests/released"


@pytest.mark.parametrize("wrong_size", [1, 2, 4, 8, 16, 24])
def test_a_backend_that_is_wrong_in_one_bucket_fails_the_self_test(wrong_size):
    model = LoadedModel(RELEASED / "tiny.onnx", device="cpu")

    class Bucketed:
        name, device, precision, batch_sizes = "fake", "cuda:0", "fp32", (1, 2, 4, 8, 16, 24)

        def run(self, images):
            return Outputs(model.run(images).logits + 1e-3 * (len(images) == wrong_size))

    with pytest.raises(SelfTestError, match=f"at batch {wrong_size}:"):
        run_self_test(Bucketed(), model.card)


def test_on_a_cpu_every_image_goes_through_the_smallest_and_the_largest_batch(monkeypatch):
    sizes, run = [], InferenceSession.run
    monkeypatch.setattr(InferenceSession, "run", lambda *call: sizes.append(len(call[2]["image"])) or run(*call))
    LoadedModel(device="cpu", threads=2)
    assert sizes == [1] * 12 + [8] * 2


def write_almost_right(fault):
    artifact = read_artifact(RELEASED / "tiny.onnx")
    model = onnx.load_from_string(artifact.content)
    if fault == "size":
        onnx.helper.set_model_props(model, {CARD_KEY: replace(artifact.card, size=32).to_json()})
    elif fault == "input":
        model.graph.input[0].name = model.graph.node[0].input[0] = "pixels"
    elif fault == "zeros":
        largest = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
        largest.raw_data = bytes(len(largest.raw_data))
    onnx.save(model, "m.onnx", save_as_external_data=fault == "external")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("size", "needs the input image: UINT8 [batch, 32, 32, 3], but it has image: UINT8 [batch, 16, 16, 3]"),
        ("input", "but it has pixels"),
        ("external", "separate file"),
        ("zeros", "self-test"),
    ],
)
def test_a_file_that_is_almost_right_gets_one_line_from_every_command(cli, colours, fault, cause):
    write_almost_right(fault)
    commands = [
        ["classify", CAT, "--model"],
        ["explain", CAT, "--out", "maps.png", "--model"],
        ["eval", "--data", colours, "--model"],
        ["bench", "--device", "cpu", "--model"],
        ["parity", "--checkpoint", RELEASED / "tiny.safetensors", "--images", 16, "--model"],
    ]
    for command in commands + [["engine", "--onnx"]] * (fault != "zeros"):  # building needs no GPU, but its test does
        outcome = cli(*command, "m.onnx")
        assert outcome.code == 1 and cause in outcome.err, command


def write_checkpoint(change_tensor=lambda tensor: tensor, **card_changes):
    source = RELEASED / "tiny.safetensors"
    card = replace(read_artifact(source).card, **card_changes)
    weights = {name: change_tensor(tensor) for name, tensor in load_file(source).items()}
    save_file(weights, "m.safetensors", {CARD_KEY: card.to_json()})


@pytest.mark.parametrize("command", [["export", "--checkpoint"], ["classify", CAT, "--model"]])
def test_a_checkpoint_whose_card_has_another_size_gets_one_line(cli, command):
    write_checkpoint(size=32)
    outcome = cli(*command, "m.safetensors")
    assert outcome.code == 1 and "failed its self-test" in outcome.err


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_checkpoint_cast_to_16_bits_opens_and_exports_under_a_version_of_its_own(cli, dtype):
    write_checkpoint(lambda tensor: tensor.to(dtype))
    cast, original = (Classifier(path, device="cpu") for path in ("m.safetensors", RELEASED / "tiny.safetensors"))
    assert cast.card.version != original.card.version
    assert cast.classify(CAT)[0].score == pytest.approx(original.classify(CAT)[0].score, abs=0.02)
    outcome = cli("export", "--checkpoint", "m.safetensors", "--images", 16)
    assert outcome.code == 0 and "cast to 16 bits" in outcome.err


def test_damaged_weights_in_16_bits_are_refused():
    write_checkpoint(lambda tensor: tensor.bfloat16() * (tensor.ndim != 2))
    with pytest.raises(BplatError, match="is damaged"):
        Classifier("m.safetensors")


def test_keys_that_a_later_release_adds_are_ignored_at_every_depth():
    card = replace(read_artifact(pretrained.GRAPH).card, familiarity=Familiarity(1.0, ""))
    values = asdict(card)
    export = values["export"]
    for section in (values, export, export["embedding"], *export["probes"], *export["blocks"]):
        section["later"] = 1
    for key in ("training", "self_test", "familiarity"):
        values[key]["later"] = {"nested": []}
    assert Card.from_json(json.dumps(values), "x") == card


def test_exports_of_one_checkpoint_share_a_version_but_not_an_artifact_id():
    fp32, int8 = (Classifier(RELEASED / name, device="cpu") for name in ("tiny.onnx", "tiny-int8.onnx"))
    assert fp32.card.version == int8.card.version and fp32.artifact != int8.artifact


@pytest.mark.parametrize("path", [pretrained.GRAPH, pretrained.CHECKPOINT])
@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_a_models_backends_go_at_once_with_no_help_from_the_garbage_collector(path, ending, monkeypatch):
    backends = []
    monkeypatch.setattr(choice, "run_self_test", lambda backend, card: backends.append(weakref.ref(backend)))
    model, image = LoadedModel(path, device="cpu", threads=2, concurrent=True), np.zeros((1, 32, 32, 3), np.uint8)
    model.run_with_routing(image)
    gc.disable()
    try:
        if ending == "closed":
            model.close()
            with pytest.raises(BplatError, match="closed"):
                model.run(image)
        else:
            del model
        assert {backend() for backend in backends} == {None}
    finally:
        gc.enable()


def test_a_machine_without_a_gpu_is_told_of_none(no_gpu, cli):
    assert "passed over" not in cli("classify", CAT, "--model", Path(RELEASED, "tiny.onnx")).err
