"""A null GPU: a stand-in for NVIDIA's libraries on which the real CUDA builds of torch and ONNX Runtime run.

Copies are real. Kernels are counted and not executed, so every computed value is rubbish. It shows where tensors and
nodes lie, what is launched, and what waits. It shows nothing of answers or speed, and nothing of TensorRT.
"""
