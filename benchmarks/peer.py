"""The same ONNX file behind FastAPI, LitServe or mosec, as a careful user would write it.

MODEL, PEER, WORKERS, THREADS and BATCH come from the environment. Each peer decodes JPEGs at reduced scale, as we do.
"""

import io
import json
import os
import sys
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort
from PIL import Image

PEER, PORT = os.environ["PEER"], int(sys.argv[-1])
WORKERS, THREADS, BATCH = (int(os.environ[name]) for name in ("WORKERS", "THREADS", "BATCH"))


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


def run_fastapi() -> None:
    import uvicorn
    from fastapi import FastAPI, Request
    from fastapi.concurrency import run_in_threadpool
    from fastapi.responses import JSONResponse

    app, model = FastAPI(), Model()

    @app.post("/classify")
    async def classify(request: Request) -> JSONResponse:
        data = await request.body()
        return JSONResponse(await run_in_threadpool(lambda: model.answers([decode(data)])[0]))

    uvicorn.run(app, host="127.0.0.1", port=PORT, access_log=False)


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


if PEER == "litserve":
    import litserve
    from starlette.requests import Request

    class Api(litserve.LitAPI):
        def setup(self, device: str) -> None:
            self.model = Model()

        def decode_request(self, request: Request) -> np.ndarray:
            return decode(request)  # type: ignore[arg-type]

        def batch(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
            return inputs

        def predict(self, x: Any) -> Any:
            return self.model.answers(x) if BATCH > 1 else self.model.answers([x])[0]


def run_litserve() -> None:
    async def raw_body(_: object, request: Request, __: object) -> bytes:
        return await request.body()

    litserve.server.BaseRequestHandler._prepare_request = raw_body  # it takes only JSON or forms, which cost more
    api = Api(max_batch_size=BATCH, batch_timeout=0.001 * (BATCH > 1), api_path="/classify")
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=WORKERS, timeout=60)
    server.run(host="127.0.0.1", port=PORT, num_api_servers=1, log_level="warning", generate_client_file=False)


def run_mosec() -> None:
    sys.argv += ["--address", "127.0.0.1", "--timeout", "60000"]
    server = mosec.Server()
    server.append_worker(Worker, num=WORKERS, max_batch_size=BATCH, max_wait_time=1, route="/classify")
    server.run()


if __name__ == "__main__":
    {"fastapi": run_fastapi, "litserve": run_litserve, "mosec": run_mosec}[PEER]()
