"""Architectures other than BPLAT go through the same gate in every precision."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from bplat import train
from bplat.data.sources import open_dataset
from bplat.export.api import gate_for
from bplat.export.exporter import to_graph
from bplat.model import load_checkpoint
from bplat.runtime.backend import BackendOptions
from bplat.runtime.loaded import LoadedModel
from bplat.runtime.onnx_file import add_outputs, served_graph
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.onnxruntime.session import open_session
from bplat.runtime.tensorrt.builder import build_plan

NARROW = {
    "resnet18": {"channels": [16, 16, 32, 32], "layers": [1, 1, 1, 1]},
    "test_efficientnet": {},
    "deit_tiny_distilled_patch16_224": {"embed_dim": 48, "depth": 2, "patch_size": 8},
}
ENGINES = {"resnet18": "int8", "test_efficientnet": "fp16", "deit_tiny_distilled_patch16_224": "fp16"}


@pytest.fixture(scope="module", params=NARROW)
def gate(request, colours, tmp_path_factory):
    settings = {"optimizer": "adamw", "amp": "off", "batch_size": 8, "model": NARROW[request.param]}
    out = tmp_path_factory.mktemp("run")
    checkpoint = train(colours, out, arch=request.param, epochs=6, img_size=64, set=settings, device="cpu", threads=1)
    return gate_for(*load_checkpoint(checkpoint), "int8", open_dataset(colours), images=16)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_it_passes_the_gate_and_serves_any_batch(gate, precision):
    artifact = gate.graph(precision)
    report = gate.check(artifact, CpuSession(artifact, BackendOptions("cpu", 1)))
    assert not report.failures, str(report)

    graph = onnx.load_from_string(artifact.content).graph
    stored_as = {"fp32": onnx.TensorProto.FLOAT, "fp16": onnx.TensorProto.FLOAT16, "int8": onnx.TensorProto.INT8}
    assert any(tensor.data_type == stored_as[precision] and len(tensor.dims) > 1 for tensor in graph.initializer)
    outputs = LoadedModel(artifact, backend="onnxruntime", device="cpu").run(gate.images.photographs[:5])
    assert outputs.embeddings.dtype == np.float32 and len(outputs.embeddings) == 5


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops:DeprecationWarning")
def test_its_converted_graph_builds_in_tensorrt(gate):
    pytest.importorskip("tensorrt_rtx")
    graph = gate.graph(ENGINES[gate.card.architecture])
    assert build_plan(served_graph(graph).SerializeToString(), 1, Path("timing.cache"))


def test_int8_is_calibrated_on_the_users_images_alone(gate):
    """On faint images, scales that also had to fit bold drawings would leave a few steps for the whole signal."""
    faint = 112 + gate.images.calibration // 8
    graph = onnx.load_from_string(to_graph(gate.source, gate.card, "int8", None, faint, 1, gate.fp32_graph).content)
    scales = {tensor.name: tensor for tensor in graph.graph.initializer}
    first = next(node for node in graph.graph.node if node.op_type == "QuantizeLinear")
    add_outputs(graph, [first.input[0]])
    (tensor,) = open_session(graph.SerializeToString(), 1).run([first.input[0]], {"image": faint})
    peaks = abs(tensor).reshape(len(faint), -1).max(1)
    assert 0.8 * peaks.min() <= 127 * numpy_helper.to_array(scales[first.input[1]]) <= 1.01 * peaks.max()
