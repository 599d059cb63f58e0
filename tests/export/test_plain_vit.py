"""A plain ViT is written from its weights, as BPLAT is, and gets the same kernels. Any other is left to be traced."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from bplat.card import Card
from bplat.data.sources import open_dataset
from bplat.export.api import gate_for
from bplat.export.exporter import to_graph
from bplat.export.static_network import has_static_graph
from bplat.images.bundled import bundled_crops
from bplat.model.checkpoint import build_model, seal
from bplat.model.pixels import PixelModel
from bplat.runtime.backend import BackendOptions
from bplat.runtime.loaded import LoadedModel
from bplat.runtime.onnx_file import served_graph
from bplat.runtime.onnxruntime.cpu import CpuSession, for_cpu
from bplat.runtime.tensorrt.builder import build_plan
from tests.bplat.runtime.test_kernels import library, operators  # noqa: F401

SMALL = {"embed_dim": 64, "num_heads": 2, "depth": 2, "patch_size": 8}


def vit(architecture="vit_tiny_patch16_224", size=40, **arguments):
    """With no gain left at 1 or bias at 0, where a wrong fold would not show."""
    arguments = SMALL | {"img_size": size} | arguments
    card = Card("vit", architecture, arguments, size, "squash", [0.4, 0.5, 0.6], [0.2, 0.3, 0.25], list("abcde"), False)
    torch.manual_seed(0)
    model = build_model(card).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 0.05)
    return model, seal(model, card)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"architecture": "vit_small_patch14_reg4_dinov2"},  # layer scales, and registers that have no position
        {"global_pool": "avg"},
        {"global_pool": "avg", "class_token": False, "fc_norm": False, "pos_embed": "none"},
        {"global_pool": "avg", "pool_include_prefix": True, "final_norm": False},
        {"pre_norm": True, "qkv_bias": False, "proj_bias": False, "fc_norm": True},
        {"dynamic_img_size": True, "drop_path_rate": 0.5, "patch_drop_rate": 0.5},
        {"size": 44},  # four pixels are left over
        {"num_heads": 8},  # heads narrower than a vector
    ],
    ids=str,
)
def test_its_graph_gives_eager_pytorchs_answers_with_the_kernels_and_without(library, arguments):  # noqa: F811
    model, card = vit(**arguments)
    artifact, images = to_graph(model, card), bundled_crops(3, card.size)
    found = operators(for_cpu(artifact)[0])
    assert (found.count("Norm"), found.count("AttendAll")) == (4, 0 if "num_heads" in arguments else 2)
    logits, embeddings = PixelModel(model, card).outputs(images)
    for optimise in (True, False):
        outputs = CpuSession(artifact, BackendOptions("cpu", 2, optimise=optimise)).run(images)
        assert outputs.logits == pytest.approx(logits, abs=1e-4)
        assert outputs.embeddings == pytest.approx(embeddings, abs=1e-4)


@pytest.mark.parametrize(
    "arguments",
    [
        {"architecture": "deit_tiny_distilled_patch16_224"},
        {"qk_norm": True},
        {"scale_mlp_norm": True},
        {"act_layer": "gelu_tanh"},
        {"act_layer": "quick_gelu"},
        {"norm_layer": "rmsnorm"},
        {"embed_norm_layer": "layernorm"},
        {"global_pool": "map"},
        {"global_pool": "max"},
        {"dynamic_img_pad": True},
        {"mlp_ratio": 1.125},
    ],
    ids=str,
)
def test_one_that_does_anything_more_is_not_taken_for_plain(arguments):
    assert not has_static_graph(vit(**arguments)[0])


@pytest.mark.parametrize(("outlier", "int8_layers"), [("channels", 12), ("values", 11)])
def test_int8_evens_out_wide_channels_and_leaves_vast_values_in_fp32(library, outlier, int8_layers):  # noqa: F811
    model, card = vit()
    with torch.no_grad():
        for block in model.blocks:
            for before, after in ((block.mlp.fc1, block.mlp.fc2), (block.attn.qkv, block.attn.proj)):
                before.weight[-2:] *= 200
                after.weight[:, -2:] /= 200
        if outlier == "values":
            model.blocks[0].mlp.fc1.weight[0] *= 5000
    images = bundled_crops(24, card.size)
    artifact = to_graph(model, card, "int8", calibration=images[8:])
    constants = onnx.load_from_string(artifact.content).graph.initializer
    assert (
        sum(tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) == 2 for tensor in constants) == int8_layers
    )

    session, expected = CpuSession(artifact, BackendOptions("cpu", 1)), PixelModel(model, card).outputs(images[:8])[1]
    found = session.run(images[:8]).embeddings
    assert np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.06
    alone = np.concatenate([session.run(image[None]).embeddings for image in images[:8]])
    assert np.array_equal(alone, found)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_it_passes_the_gate(precision, colours):
    gate = gate_for(*vit(), precision, open_dataset(colours), images=16)
    artifact = gate.graph(precision)
    report = gate.check(artifact, CpuSession(artifact, BackendOptions("cpu", 1)))
    assert not report.failures, str(report)
    assert LoadedModel(artifact, backend="openvino").run(bundled_crops(2, 40)).embeddings.shape == (2, 64)


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops:DeprecationWarning")
def test_it_builds_in_tensorrt():
    pytest.importorskip("tensorrt_rtx")
    assert build_plan(served_graph(to_graph(*vit(), "fp16")).SerializeToString(), 1, Path("timing.cache"))
