"""An fp16 graph, computed in fp32. Only its weights stay rounded."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from bplat.runtime.artifact import Artifact


def widened(fp16: Artifact) -> Artifact:
    model = onnx.load_from_string(fp16.content)
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for tensor in (*model.graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:  # of a Cast
            attribute.i = TensorProto.FLOAT
    del model.graph.value_info[:]
    return replace(fp16, content=model.SerializeToString())
