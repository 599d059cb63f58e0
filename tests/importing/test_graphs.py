"""Sources that become a graph: someone else's ONNX file, a transformers model, and any module."""

import io
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from timm.models.byobnet import RepVggBlock
from torch import nn
from torch.nn import functional
from torchvision import transforms

from bplat import BplatError, Classifier, import_model
from bplat.card import Geometry
from bplat.images.fit import to_input
from bplat.runtime.artifact import read_artifact
from bplat.runtime.onnx_file import served_graph
from bplat.runtime.tensorrt.builder import build_plan
from tests.importing.networks import CLASSES, FLAGS, RESIZE, TRANSFORM, assert_answers, inputs


def write_graph(channels=3, last=False, uint8=False, batch="n", opset=13, end=None, sides=(32, 32), rigid=False):
    """A small CNN, as foreign.onnx. Returns what it computes from NCHW, before its `end`."""
    torch.manual_seed(0)
    stem, conv = torch.randn(16, channels, 4, 4) / (1000 if uint8 else 8), torch.randn(16, 16, 3, 3) / 16
    head = torch.randn(16, 4)
    flat = [batch if isinstance(batch, int) else -1, 16]
    constants = {"stem": stem.numpy(), "conv": conv.numpy(), "head": head.numpy(), "flat": np.array(flat)}
    constants["bias"] = np.zeros(4, np.float32)
    steps = [("Transpose", [], {"perm": [0, 3, 1, 2]})] * last + [("Cast", [], {"to": TensorProto.FLOAT})] * uint8
    steps += [("Conv", ["stem"], {"strides": [4, 4]}), ("Relu", [], {}), ("Conv", ["conv"], {}), ("Relu", [], {})]
    steps += [("GlobalAveragePool", [], {})]
    if rigid:  # as a ViT's class token is, when it is exported at one batch size
        constants |= {"token": np.zeros((batch, 1, 1, 1), np.float32), "head": np.pad(head.numpy(), [(0, 1), (0, 0)])}
        constants["flat"] = np.array([batch, 17])
        steps += [("Concat", ["token"], {"axis": 1})]
    steps += [("Reshape", ["flat"], {}), ("Gemm", ["head", "bias"], {})]
    steps += [(end, [], {}), ("Identity", [], {})] if end else []
    names = ["image", *map(str, range(len(steps) - 1)), "logits"]
    nodes = [helper.make_node(op, [names[i], *more], [names[i + 1]], **kw) for i, (op, more, kw) in enumerate(steps)]
    shape = [batch, *sides, channels] if last else [batch, channels, *sides]
    given = [helper.make_tensor_value_info("image", TensorProto.UINT8 if uint8 else TensorProto.FLOAT, shape)]
    weights = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    if opset < 9:  # files of that age list their weights as inputs
        given += [helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights]
    graph = helper.make_graph(nodes, "g", given, [helper.make_tensor_value_info("logits", 1, [batch, 4])], weights)
    model = helper.make_model(graph, ir_version=3 if opset < 9 else 8, opset_imports=[helper.make_opsetid("", opset)])
    onnx.save(model, "foreign.onnx")
    return lambda x: functional.conv2d(functional.conv2d(x, stem, stride=4).relu(), conv).relu().mean((2, 3)) @ head


GREY = transforms.Compose([RESIZE, transforms.Grayscale(), transforms.Normalize(0.4, 0.2)])
UNNORMALISED = {"mean": None, "std": None, "img_size": None}


@pytest.mark.parametrize(
    ("form", "flags", "transform", "batch"),
    [
        ({"opset": 7, "batch": 1, "end": "Softmax"}, {}, TRANSFORM, None),
        ({"last": True, "uint8": True}, {"bgr": True} | UNNORMALISED, lambda x: 255 * RESIZE(x).flip(0), None),
        ({"channels": 1, "last": True, "end": "LogSoftmax"}, {"mean": 0.4, "std": 0.2}, GREY, None),
        ({"sides": ("h", "w"), "opset": 21}, {"bgr": True}, lambda x: TRANSFORM(x).flip(0), None),
        ({"batch": 2, "rigid": True}, {}, TRANSFORM, 2),
    ],
)
def test_a_foreign_graph_answers_as_it_did(form, flags, transform, batch):
    network = write_graph(**form)
    card = assert_answers(import_model("foreign.onnx", "m.onnx", **FLAGS | flags), network(inputs(transform)), 1e-3)
    assert card.export.batch_size == batch and card.export.embedding.width in (16, 17)


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops:DeprecationWarning")
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_foreign_graph_runs_in_reduced_precision_in_every_backend(precision, colours):
    network = write_graph(last=True, uint8=True, batch=1, end="Softmax")
    file = import_model("foreign.onnx", "m.onnx", precision=precision, data=colours, **FLAGS | UNNORMALISED)
    for backend in ("onnxruntime", "openvino"):
        card = assert_answers(file, network(255 * inputs(RESIZE)), 0.05, backend=backend)
    assert card.export.precision == precision
    assert Classifier(file).explain(Image.new("RGB", (50, 40), "red"), view="evidence").label in CLASSES
    pytest.importorskip("tensorrt_rtx")
    assert build_plan(served_graph(read_artifact(file)).SerializeToString(), 2, Path("timing.cache"))


def test_external_data_is_read_only_from_the_graphs_folder():
    network = write_graph()
    onnx.save(onnx.load("foreign.onnx"), "a.onnx", save_as_external_data=True, location="weights.bin")
    assert_answers(import_model("a.onnx", "m.onnx", **FLAGS), network(inputs()), 1e-3)

    Path("inner").mkdir()
    Path("inner/link.bin").symlink_to("../weights.bin")
    for location in ("../weights.bin", str(Path("weights.bin").resolve()), "link.bin", "missing.bin"):
        model = onnx.load("a.onnx", load_external_data=False)
        for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
            entry.value = location if entry.key == "location" else entry.value
        Path("inner/a.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(BplatError, match="must lie whole in its folder"):
            import_model("inner/a.onnx", "n.onnx", **FLAGS)


@pytest.mark.parametrize(
    ("form", "flags", "cause"),
    [
        ({"end": "Sigmoid"}, {}, "multi-label"),
        ({"sides": (32, 48)}, {}, "only square"),
        ({"channels": 4}, {}, "not a batch of RGB or grey"),
        ({"channels": 1}, {}, "one value each"),
        ({"uint8": True}, {}, "takes uint8.*--mean"),
        ({}, {"img_size": 64}, "takes 32 px"),
        ({}, {"classes": ["a", "b", "c"]}, "each of 3 class names, not 4"),
        ({}, {"out": "m.safetensors"}, "only a network that timm builds"),
        ({}, {"out": "foreign.onnx"}, "cannot write"),
    ],
)
def test_a_graph_that_cannot_be_served_rightly_gets_its_cause(form, flags, cause):
    write_graph(**form)
    with pytest.raises(BplatError, match=cause):
        import_model("foreign.onnx", **{"out": "m.onnx"} | FLAGS | flags)


def test_any_module_is_traced_with_its_branches_folded_but_a_segmenter_is_refused():
    torch.manual_seed(0)
    layers = [RepVggBlock(3, 8, stride=2), nn.Conv2d(8, 4, 16), nn.Flatten()]
    import_model(nn.Sequential(*layers, nn.Softmax(1)), "m.onnx", transform=TRANSFORM, **FLAGS)
    assert_answers("m.onnx", nn.Sequential(*layers).eval()(inputs()), 1e-3)
    assert sum(node.op_type == "Conv" for node in onnx.load("m.onnx").graph.node) == 2
    with pytest.raises(BplatError, match="a detector or a segmenter"):
        import_model(layers[0], "n.onnx", **FLAGS)


def test_a_transformers_model_is_preprocessed_as_its_image_processor_does(cli):
    torch.manual_seed(0)
    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}
    config = transformers.ResNetConfig(id2label=dict(enumerate(CLASSES)), **sizes)
    model = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.9)
    model.save_pretrained("folder")
    processor.save_pretrained("folder")
    result = cli("import", "folder", "--out", "m.onnx", "--threads", 1)
    assert not result.code and "from its image processor" in result.out, result
    pixels = inputs(lambda image: processor(image, return_tensors="pt")["pixel_values"][0])
    card = assert_answers("m.onnx", model(pixels).logits, 1e-3)
    assert (card.crop_pct, card.rounding) == (32 / 35, "down")

    saved = json.loads(Path("folder/config.json").read_text())
    Path("folder/code.py").write_text("open('ran', 'w')")
    for change, cause in [
        ({"problem_type": "multi_label_classification"}, "one class"),
        ({"architectures": ["DetrForObjectDetection"]}, "not an image classifier"),
        ({"depths": [2]}, "lacks .* of its weights"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}, "code of its own"),
    ]:
        Path("folder/config.json").write_text(json.dumps(saved | change))
        with pytest.raises(BplatError, match=cause):
            import_model("folder", "n.onnx")
    assert not Path("ran").exists()


@pytest.mark.parametrize("shape", [(33, 33), (61, 47), (47, 62), (190, 131), (20, 91), (301, 203)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_whole_pixel_crop_has_torchvisions_pixels(shape, interpolation):
    noise = np.random.default_rng(0).integers(64, 192, (*shape, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")
    resize = transforms.Resize(58, transforms.InterpolationMode(interpolation))
    expected = np.asarray(transforms.CenterCrop(56)(resize(Image.open(file))), int)
    found = to_input(file.getvalue(), Geometry(56, "crop", 56 / 58, interpolation, "nearest", margin=6))
    assert abs(found - expected).max() <= (max(shape) > 4 * min(shape))  # a very long one is not resized whole
