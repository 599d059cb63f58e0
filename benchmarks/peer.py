"""The same ONNX file behind FastAPI, mosec or Triton, as a careful user would write it.

MODEL, PEER, WORKERS, THREADS, BATCH and the ports come from the environment. Each peer decodes JPEGs at reduced scale,
as we do, and listens only on 127.0.0.1.
"""

import io
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort
from PIL import Image

PEER = os.environ["PEER"]
WORKERS, THREADS, BATCH = (int(os.environ[name]) for name in ("WORKERS", "THREADS", "BATCH"))
# A file comes in as its bytes, so the inputs of one batch differ in length. A batch never waits to fill.
TRITON_CONFIG = f"""
backend: "python"
max_batch_size: {BATCH}
input {{ name: "file" data_type: TYPE_UINT8 dims: -1 allow_ragged_batch: true }}
output {{ name: "answer" data_type: TYPE_UINT8 dims: -1 }}
instance_group {{ kind: KIND_CPU count: {WORKERS} }}
{"dynamic_batching {}" if BATCH > 1 else ""}
"""


class Model:
    def __init__(self) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = THREADS
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = ort.InferenceSession(os.environ["MODEL"], options, ["CPUExecutionProvider"])

    def answers(self, images: list[np.ndarray]) -> list[dict[str, Any]]:
        scores = np.exp(self.session.run(None, {"image": np.stack(images)})[0])
        scores /= scores.sum(1, keepdims=True)
        return [{"predictions": [[int(i), float(row[i])] for i in np.argsort(-row)[:5]]} for row in scores]


def decode(data: bytes) -> np.ndarray:
    image = Image.open(io.BytesIO(data))
    image.draft("RGB", (64, 64))
    return np.asarray(image.convert("RGB").resize((32, 32)))


def run_fastapi(port: int) -> None:
    import uvicorn
    from fastapi import FastAPI, Request
    from fastapi.concurrency import run_in_threadpool
    from fastapi.responses import JSONResponse

    app, model = FastAPI(), Model()

    @app.post("/classify")
    async def classify(request: Request) -> JSONResponse:
        data = await request.body()
        return JSONResponse(await run_in_threadpool(lambda: model.answers([decode(data)])[0]))

    uvicorn.run(app, host="127.0.0.1", port=port, access_log=False)


if PEER == "mosec":
    import mosec

    class Worker(mosec.Worker):
        def __init__(self) -> None:
            super().__init__()
            self.model = Model()

        def deserialize(self, data: bytes) -> np.ndarray:
            return decode(data)

        def forward(self, data: Any) -> Any:
            return self.model.answers(data) if BATCH > 1 else self.model.answers([data])[0]

        def serialize(self, data: Any) -> bytes:
            return json.dumps(data).encode()


def run_mosec(port: int) -> None:
    sys.argv[1:] = ["--port", str(port), "--address", "127.0.0.1", "--timeout", "60000"]
    server = mosec.Server()
    server.append_worker(Worker, num=WORKERS, max_batch_size=BATCH, max_wait_time=1, route="/classify")
    server.run()


class TritonPythonModel:
    """Triton's Python backend imports this file, and looks for a class of this name."""

    def initialize(self, _: object) -> None:
        import triton_python_backend_utils

        self.model, self.triton = Model(), triton_python_backend_utils

    def execute(self, requests: list[Any]) -> list[Any]:
        images = [decode(request.inputs()[0].as_numpy().tobytes()) for request in requests]
        replies = [np.frombuffer(json.dumps(answer).encode(), np.uint8) for answer in self.model.answers(images)]
        return [self.triton.InferenceResponse([self.triton.Tensor("answer", reply[None])]) for reply in replies]


def run_triton(port: int) -> None:
    """The real server, from NVIDIA's nvidia-pytriton wheel. The only backend in that wheel is Python's."""
    triton = Path(str(distribution("nvidia-pytriton").locate_file("pytriton/tritonserver")))
    stub = triton / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    if not (installed := triton / "backends/python" / stub.name).exists():
        installed.symlink_to(stub)
    this_python = {"PYTHONHOME": sys.base_prefix, "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}
    finds_packages = f"import sys; sys.path.insert(0, {sysconfig.get_path('purelib')!r})\n"
    with tempfile.TemporaryDirectory() as repository:
        model = Path(repository, "classify")
        (model / "1").mkdir(parents=True)
        (model / "1/model.py").write_text(finds_packages + Path(__file__).read_text())
        (model / "config.pbtxt").write_text(TRITON_CONFIG)
        options = [f"--model-repository={repository}", f"--backend-directory={triton / 'backends'}"]
        options += ["--http-address=127.0.0.1", f"--http-port={port}", f"--http-thread-count={WORKERS}"]
        options += ["--grpc-address=127.0.0.1", f"--grpc-port={os.environ['BPLAT_GRPC_PORT']}"]
        options += [f"--allow-{other}=false" for other in ("metrics", "sagemaker", "vertex-ai")]
        options += ["--disable-auto-complete-config"]
        with subprocess.Popen([triton / "bin/tritonserver", *options], env=os.environ | this_python) as server:
            signal.signal(signal.SIGTERM, lambda *_: server.terminate())
            server.wait()


if __name__ == "__main__":
    run = {"fastapi": run_fastapi, "mosec": run_mosec, "triton": run_triton}[PEER]
    run(int(os.environ["BPLAT_PORT"]))
