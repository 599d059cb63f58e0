"""The bundled models, trained on CIFAR-10: `n`, which is served by default, and S, which descends from DINOv2."""

from pathlib import Path

VARIANT = "n"
CHECKPOINT = Path(__file__).with_name("bplat-n-cifar10.safetensors")
GRAPH = CHECKPOINT.with_suffix(".onnx")
CHECKPOINTS = {VARIANT: CHECKPOINT, "s": CHECKPOINT.with_name("bplat-s-cifar10.safetensors")}
