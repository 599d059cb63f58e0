"""ONNX Runtime, on a CPU with our kernels or on CUDA."""
