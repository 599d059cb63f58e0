"""OpenVINO on a CPU."""

import sys
import threading
from importlib.util import find_spec

from bplat.errors import UnavailableError, first_line
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import Demand, Logits, Pixels, in_buckets


def open_backend(artifact: Artifact, demand: Demand) -> "OpenVino":
    if demand.device not in ("auto", "cpu"):
        raise UnavailableError("OpenVINO runs on the CPU only: pass --device cpu or another --backend")
    if not find_spec("openvino"):
        raise UnavailableError("OpenVINO is not installed: in bplat's checkout, run pip install '.[openvino]'")
    return OpenVino(artifact, demand)


class OpenVino:
    name, device = "openvino", "cpu"

    def __init__(self, artifact: Artifact, demand: Demand) -> None:
        # Importing OpenVINO sends a usage event, unless its telemetry package cannot be imported.
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
        import openvino

        export = artifact.card.export
        assert export
        self.precision, self._batch = export.precision, export.batch_size or 1
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",  # it would choose bf16 where the CPU has it
            "INFERENCE_NUM_THREADS": demand.threads * demand.callers,
            "NUM_STREAMS": str(demand.callers),
            "ENABLE_CPU_PINNING": False,
        }
        try:
            core = openvino.Core()
            model = core.read_model(artifact.content)
            # Only with every shape fixed does it fold the transposes away, which gains more than batching would.
            model.reshape([self._batch, artifact.card.size, artifact.card.size, 3])
            self._compiled = core.compile_model(model, "CPU", settings)
        except RuntimeError as error:
            raise UnavailableError(f"OpenVINO cannot load the graph: {first_line(error)}") from error
        self._local = threading.local()

    def logits(self, images: Pixels) -> Logits:
        return in_buckets(self._run, images, [self._batch])

    def _run(self, images: Pixels) -> Logits:
        if not hasattr(self._local, "request"):  # a request serves one call at a time
            self._local.request = self._compiled.create_infer_request()
        return self._local.request.infer([images])[0]
