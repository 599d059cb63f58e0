"""Running a model: one module a backend, behind the protocol in `backend.py`."""

import os

# ONNX Runtime's wheels report usage over the network unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
