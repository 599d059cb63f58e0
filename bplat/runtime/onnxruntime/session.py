"""An ONNX Runtime session that prints nothing and fails in one line."""

from collections.abc import Sequence
from typing import Any

import onnxruntime as ort

from bplat.errors import failing_as

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
FATAL = 4  # a log level: lesser errors reach us as exceptions

ort.set_default_logger_severity(FATAL)


def open_session(
    graph: bytes,
    threads: int,
    providers: list[Any] | None = None,
    operators: str | None = None,
    disabled_optimizers: Sequence[str] = (),
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = FATAL
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs the cores are for decoding
    with failing_as("ONNX Runtime cannot load the graph", Exception):  # ONNX Runtime's exceptions share no base class
        if operators:
            options.register_custom_ops_library(operators)
        session = ort.InferenceSession(
            graph, options, providers or [CPU], enable_fallback=False, disabled_optimizers=set(disabled_optimizers)
        )
    session._model_bytes = None  # a copy of every weight, kept only to change providers
    return session
