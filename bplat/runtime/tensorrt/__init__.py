"""TensorRT, through its own Python API. Nothing here imports torch."""
