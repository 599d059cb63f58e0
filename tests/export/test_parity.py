"""Sound graphs pass the gate, and each kind of broken one is caught."""

import copy
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from bplat import pretrained
from bplat.card import Tolerance
from bplat.export import static_clusters
from bplat.export.api import gate_for
from bplat.export.exporter import to_graph, with_card
from bplat.export.gate.checks import Report
from bplat.export.gate.comparison import check_levels
from bplat.export.gate.structure import check_structure
from bplat.images.bundled import bundled_crops
from bplat.model.checkpoint import seal
from bplat.model.pixels import PixelModel
from bplat.runtime.artifact import read_artifact
from bplat.runtime.backend import BackendOptions
from bplat.runtime.eager import EagerReference, as_artifact
from bplat.runtime.loaded import LoadedModel
from bplat.runtime.onnxruntime import fused, kernels
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.selftest import SelfTestError
from bplat.runtime.tolerance import Expectation
from tests.models import TINY, lively

FREE, PINNED = "fp32: median error of the logits", "fp32, pinned: worst error of the logits"
SHORTFALL = "fp32, pinned: worst shortfall of a pick"


def check(model, card, artifact, images=16):
    return gate_for(model, card, "fp32", None, images, 0.5).check(
        artifact, CpuSession(artifact, BackendOptions("cpu", 1))
    )


def passes_both_levels(report):
    return not report.failures and {FREE, PINNED, SHORTFALL} <= {check.name for check in report.checks}


@pytest.mark.parametrize("variant", "ntsb")
def test_every_variant_agrees_with_eager(variant):
    model, card = lively(variant)
    report = check(model, card, to_graph(model, card), images=4)
    assert passes_both_levels(report), str(report)


@pytest.mark.parametrize(
    ("variant", "size", "arguments"),
    [
        ("n", 224, {}),
        ("t", 224, {}),
        ("n", 448, {}),
        ("t", 32, {"clusters": 16}),
        ("t", 32, {"clusters": 2, "window_size": 4}),
        ("n", 32, {"cluster_heads": 4}),
        ("n", 24, {"cluster_heads": 1}),
    ],
)
def test_other_sizes_and_the_papers_ablations_agree_with_eager(variant, size, arguments):
    model, card = lively(variant, size, **TINY | arguments)
    report = check(model, card, to_graph(model, card), images=8)
    assert passes_both_levels(report), str(report)


def test_a_model_without_cluster_heads_agrees_with_eager():
    model, card = lively("n", cluster_heads=0, **TINY)
    assert not check(model, card, to_graph(model, card)).failures


def test_a_fixed_batch_leaves_no_symbolic_dimension_and_serves_any_count(bundled):
    artifact = to_graph(*bundled, batch=3)
    assert onnx.load_from_string(artifact.content).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 3
    assert passes_both_levels(check(*bundled, artifact))


def test_the_bundled_graph_is_the_bundled_checkpoint(bundled):
    report = check(*bundled, read_artifact(pretrained.GRAPH), images=256)
    assert passes_both_levels(report), str(report)
    assert sum(weight.numel() for weight in bundled[0].parameters()) < 1e6


def broken(bundled, change):
    """The graph of a changed copy, under the true card."""
    model = copy.deepcopy(bundled[0])
    with torch.no_grad():
        change(model)
    return check(*bundled, to_graph(model, bundled[1])).failures


def test_a_wrong_mean_is_caught(bundled):
    model, card = bundled
    graph = to_graph(model, replace(card, mean=[card.mean[0] + 0.01, *card.mean[1:]]))
    failures = check(model, card, replace(graph, card=replace(graph.card, mean=card.mean))).failures
    assert {"the card's self-test", FREE} <= set(failures)


def test_one_perturbed_weight_is_caught(bundled):
    failures = broken(bundled, lambda model: model.blocks[3].ffn.reduce.weight[5, 7].add_(0.02))
    assert PINNED in failures


def test_wrong_centroids_are_caught_by_the_picks_though_the_pinned_logits_agree(bundled):
    failures = broken(bundled, lambda model: model.blocks[2].attention.sbla.router.centroids.neg_())
    assert SHORTFALL in failures
    assert PINNED not in failures


def test_a_removed_tie_break_is_caught(bundled, monkeypatch):
    monkeypatch.setattr(static_clusters, "tie_break", torch.zeros)
    assert SHORTFALL in broken(bundled, lambda model: None)


def test_nan_logits_are_caught(bundled):
    assert FREE in broken(bundled, lambda model: model.head.bias.fill_(np.nan))


def test_a_data_dependent_shape_is_caught():
    artifact = read_artifact(pretrained.GRAPH)
    graph = onnx.load_from_string(artifact.content)
    graph.graph.node.append(onnx.helper.make_node("NonZero", ["logits"], ["found"]))
    checks = check_structure(graph.SerializeToString(), artifact.card)
    assert [check.found for check in checks] == ["none", "NonZero", "found"]


@pytest.mark.skipif(not kernels.library(), reason="the CPU kernels are not built")
def test_kernels_that_pick_wrongly_are_caught_though_the_file_is_sound(bundled, monkeypatch):
    replace_node = fused.Rewrite.replace

    def without_tie_break(graph, tensor, kind, *operands, **options):
        if kind == "Attend":
            operands = (*operands[:6], np.zeros(64, np.float32), *operands[7:])
        replace_node(graph, tensor, kind, *operands, **options)

    monkeypatch.setattr(fused.Rewrite, "replace", without_tie_break)
    failures = broken(bundled, lambda model: None)
    assert SHORTFALL in failures
    assert not any(name.startswith("the file as it stands") for name in failures)


def test_wrong_embeddings_are_caught_though_the_logits_agree(bundled):
    def doubled(model):
        model.norm.weight *= 2
        model.norm.bias *= 2
        model.head.weight /= 2

    failures = broken(bundled, doubled)
    assert len(failures) >= 4 and all("embeddings" in name for name in failures)


@pytest.fixture(scope="module")
def tiny():
    return lively("n", 16, **TINY)


def recarded(artifact, **changes):
    return with_card(onnx.load_from_string(artifact.content), replace(artifact.card, **changes))


@pytest.mark.parametrize("field", ["temperature", "familiarity", "export.embedding", "export.probes"])
def test_a_card_that_has_lost_something_that_shapes_a_reply_is_caught(bundled, field):
    artifact = read_artifact(pretrained.GRAPH)
    export = artifact.card.export
    changes = {
        "export.embedding": {"export": replace(export, embedding=None)},
        "export.probes": {"export": replace(export, probes=[])},
    }
    report = check(*bundled, recarded(artifact, **changes.get(field, {field: None})), images=4)
    assert [check.found for check in report.checks if not check.passed] == [field]


def test_a_self_test_whose_bound_has_been_widened_is_caught(tiny):
    artifact = gate_for(*tiny).graph("fp32")
    export = artifact.card.export
    test = replace(export.self_test, tolerance=Tolerance([1e-3, 1e-3], export.self_test.tolerance.worst))
    widened = recarded(artifact, export=replace(export, self_test=test))
    assert check(*tiny, widened).failures == ["the self-test's tolerance, over that measured here"]


@pytest.fixture(scope="module")
def loud(tiny):
    """A model with large logits, whose rounding alone is far above 1e-5."""
    model = copy.deepcopy(tiny[0])
    model.head.weight.data *= 2000
    return model, seal(model, tiny[1])


def test_the_fp32_bound_follows_the_models_own_rounding_and_travels_in_the_card(loud):
    artifact = gate_for(*loud, images=16).graph("fp32")
    report = check(*loud, artifact)
    assert passes_both_levels(report), str(report)
    assert next(check.value for check in report.checks if check.name == FREE) > 1e-5
    LoadedModel(artifact, backend="onnxruntime", device="cpu").close()
    with pytest.raises(SelfTestError, match=r"at most 1e-05"):  # as in a released file, which records none
        LoadedModel(to_graph(*loud), backend="onnxruntime", device="cpu")


def test_a_perturbed_weight_is_caught_under_a_derived_bound_too(loud):
    failures = broken(loud, lambda model: model.blocks[1].ffn.reduce.weight[5, 7].add_(0.002))
    assert {FREE, PINNED} <= set(failures)


@pytest.mark.parametrize(("error", "loads"), [(3e-5, True), (1e-2, False)])
def test_a_checkpoint_from_another_machine_may_differ_by_its_own_rounding(loud, error, loads):
    model, card = loud
    elsewhere = replace(card.self_test, logits=(np.array(card.self_test.logits) + error).tolist())
    with nullcontext() if loads else pytest.raises(SelfTestError):
        LoadedModel(as_artifact(model, replace(card, self_test=elsewhere)), device="cpu", threads=1).close()


def test_a_class_that_changes_only_with_the_picks_is_explained_by_the_pinned_level(tiny):
    """Other centroids stand in for near-ties."""
    model, card = copy.deepcopy(tiny[0]), tiny[1]
    images = bundled_crops(32, 16)
    with torch.no_grad():
        model.blocks[0].attention.project.weight *= 50
        model.head.bias -= torch.from_numpy(PixelModel(model, card).logits(images).mean(0))  # no class dominates
        other = copy.deepcopy(model)
        other.blocks[0].attention.sbla.router.centroids.neg_()
    reference, session = EagerReference(model, card), CpuSession(to_graph(other, card), BackendOptions("cpu", 1))
    expected, report = Expectation(reference, images, reference.run(images), "fp32"), Report()
    explained, classes = check_levels(report, "fp32", session, expected, 32), expected.answers.logits.argmax(1)
    assert (session.run(images).logits.argmax(1) != classes).any()
    assert (explained.argmax(1) == classes).all()
    assert SHORTFALL in report.failures and PINNED not in report.failures
