"""OpenVINO on a CPU."""

import sys
import threading
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

from bplat.errors import UnavailableError, failing_as
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import BackendOptions, Outputs, Pixels, in_buckets
from bplat.runtime.onnx_file import output_widths, served_graph


@cache
def _core() -> Any:
    """One for the life of the process. Each gives its thread a stack for signal handlers, and frees it at its end.

    Two that end out of order leave the thread a freed stack, and the next signal then crashes the process.
    """
    if not find_spec("openvino"):
        raise UnavailableError("OpenVINO is not installed: in bplat's checkout, run pip install '.[openvino]'")
    # Importing OpenVINO sends a usage event, unless its telemetry package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino.Core()


class OpenVino:
    name, device = "openvino", "cpu"
    optimisation: str | None = None

    def __init__(self, artifact: Artifact, options: BackendOptions) -> None:
        self.precision, self._batch = artifact.export.precision, artifact.export.batch_size or 1
        self.batch_sizes: Sequence[int] = [self._batch]
        self._outputs = list(output_widths(artifact.card))
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",  # it would choose bf16 where the CPU has it
            "INFERENCE_NUM_THREADS": options.threads * options.callers,
            "NUM_STREAMS": str(options.callers),
            "ENABLE_CPU_PINNING": False,
        }
        with failing_as("OpenVINO cannot load the graph", RuntimeError, kind=UnavailableError):
            core = _core()
            model = core.read_model(served_graph(artifact).SerializeToString())
            # Only with every shape fixed does it fold the transposes away, which gains more than batching would.
            model.reshape([self._batch, artifact.card.size, artifact.card.size, 3])
            self._compiled = core.compile_model(model, "CPU", settings)
        self._local = threading.local()

    def run(self, images: Pixels) -> Outputs:
        return in_buckets(self._run, images, self.batch_sizes)

    def _run(self, images: Pixels) -> Outputs:
        if not hasattr(self._local, "request"):  # a request serves one call at a time
            self._local.request = self._compiled.create_infer_request()
        results = self._local.request.infer([images])
        return Outputs(*(results[name] for name in self._outputs))
