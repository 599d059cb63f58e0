"""How a model is described to callers, in the Open Inference Protocol's form and in Triton's."""

from typing import Any

from bplat.serve.oip_codec import OUTPUTS
from bplat.serve.served_model import ServedModel

# The protocol has a fixed list of platforms, with one entry for PyTorch. `parameters.backend` is more exact.
PLATFORMS = {
    "tensorrt": "tensorrt_plan",
    "torch": "pytorch_torchscript",
    "onnxruntime": "onnx_onnxv1",
    "openvino": "onnx_onnxv1",
}
TRITON_TYPES = {"UINT8": "TYPE_UINT8", "FP32": "TYPE_FP32", "BYTES": "TYPE_STRING"}


def metadata(model: ServedModel) -> dict[str, Any]:
    card, loaded = model.card, model.loaded
    shapes = {"logits": [-1, len(card.classes)], "label": [-1], "score": [-1]}
    return {
        "name": model.name,
        "versions": [card.version],
        "artifact": loaded.artifact_id,
        "platform": PLATFORMS[loaded.backend],
        "inputs": [{"name": "image", "datatype": "UINT8", "shape": [-1, card.size, card.size, 3]}],
        "outputs": [{"name": name, "datatype": kind, "shape": shapes[name]} for name, kind in OUTPUTS.items()],
        "parameters": {
            "artifact": loaded.artifact_id,  # here too, since the protocol's own clients drop keys that it lacks
            "backend": loaded.backend,
            "device": loaded.device,
            "precision": loaded.precision,
            "architecture": card.architecture,
            "trained": card.trained,
            "resize": card.resize,
            "clusters": loaded.has_clusters,
            "embeddings": loaded.has_embeddings,
        },
        "classes": card.classes,
    }


def triton_config(model: ServedModel, max_images: int) -> dict[str, Any]:
    """Triton's ModelConfig, whose shapes leave out the batch."""
    described = metadata(model)

    def tensor(spec: dict[str, Any]) -> dict[str, Any]:
        dims = spec["shape"][1:]
        shape = {"dims": dims} if dims else {"dims": [1], "reshape": {"shape": []}}  # its way to say "a scalar"
        return {"name": spec["name"], "data_type": TRITON_TYPES[spec["datatype"]], **shape}

    return {
        "name": model.name,
        "platform": described["platform"],
        "backend": model.loaded.backend,
        "max_batch_size": max_images,
        "input": [tensor(spec) | {"format": "FORMAT_NHWC"} for spec in described["inputs"]],
        "output": [tensor(spec) for spec in described["outputs"]],
    }
