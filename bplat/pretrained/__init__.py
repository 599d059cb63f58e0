"""The bundled model: `n`, trained on CIFAR-10."""

from pathlib import Path

VARIANT = "n"
CHECKPOINT = Path(__file__).with_name("bplat-n-cifar10.safetensors")
GRAPH = CHECKPOINT.with_suffix(".onnx")
