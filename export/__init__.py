"""From a checkpoint to a static-shape ONNX graph that is shown to agree with it."""
