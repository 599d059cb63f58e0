"""Scoring a checkpoint, an ONNX file or an engine on labelled images."""
