"""Servers on loopback, and h2load to load them over HTTP/1.1 or gRPC."""

import io
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import grpc
import httpx
import numpy as np
from PIL import Image

INFER = "/inference.GRPCInferenceService/ModelInfer"
HEADERS = {"Inference-Header-Content-Length": "0"}  # with it, Triton takes a file as the whole body


def photograph(width: int, height: int) -> bytes:
    """A bundled photograph, enlarged, with grain, so that it compresses as a camera's file does."""
    with Image.open(Path(__file__).parents[1] / "export/photos/coffee.jpg") as small:
        pixels = np.asarray(small.resize((width, height)))
    grain = np.random.default_rng(0).integers(0, 12, (height, width, 1), np.uint8)
    Image.fromarray(pixels.clip(0, 244) + grain).save(file := io.BytesIO(), "JPEG", quality=88)
    return file.getvalue()


@dataclass(frozen=True)
class Round:
    per_second: float
    failed: int
    p99_ms: float


@dataclass(frozen=True)
class Running:
    url: str  # which takes an image file as the body
    grpc_address: str

    def post(self, body: bytes) -> httpx.Response:
        return httpx.post(self.url, content=body, headers=HEADERS, timeout=120, trust_env=False, verify=False)

    def load(self, body: bytes, connections: int, seconds: int) -> Round:
        statuses, p99_ms, _ = _h2load(self.url, body, HEADERS, connections, seconds, "--h1")
        self.post(body)  # waits out what h2load left queued
        answered = int((statuses == 200).sum())
        return Round(answered / seconds, len(statuses) - answered, p99_ms)

    def load_grpc(self, message: bytes, connections: int, seconds: int) -> Round:
        """h2load does not read gRPC's status, so the answers are counted by their bytes."""
        framed, headers = len(message).to_bytes(5) + message, {"content-type": "application/grpc", "te": "trailers"}
        calls, p99_ms, received = _h2load(f"http://{self.grpc_address}{INFER}", framed, headers, connections, seconds)
        with grpc.insecure_channel(self.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
            reply_bytes = 5 + len(channel.unary_unary(INFER)(message, timeout=120))
        answered = min(len(calls), round(1.02 * received / reply_bytes))  # Triton's replies vary a little in length
        return Round(answered / seconds, len(calls) - answered, p99_ms)


def _h2load(
    url: str, body: bytes, headers: dict[str, str], connections: int, seconds: int, *flags: str
) -> tuple[np.ndarray, float, int]:
    """Each reply's status, their 99th percentile in milliseconds, and the bytes of their bodies."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "body").write_bytes(body)
        command = ["h2load", *flags, f"-c{connections}", f"-D{seconds}", "--data=body", "--log-file=log", url]
        command += [f"--header={name}: {value}" for name, value in headers.items()]
        (received,) = re.findall(r"\((\d+)\) data", subprocess.check_output(command, cwd=folder, text=True))
        _, statuses, microseconds = np.loadtxt(Path(folder, "log"), ndmin=2).T
    return statuses, float(np.percentile(microseconds, 99)) / 1e3, int(received)


@contextmanager
def started(command: Sequence[str | Path], path: str = "/classify", **variables: str) -> Iterator[Running]:
    """Ready means that a photograph got an answer."""
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        port, grpc_port = first.getsockname()[1], second.getsockname()[1]
    server, body = Running(f"http://127.0.0.1:{port}{path}", f"127.0.0.1:{grpc_port}"), photograph(320, 240)
    env = os.environ | variables | {"BPLAT_PORT": str(port), "BPLAT_GRPC_PORT": str(grpc_port)}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=env, process_group=0) as process,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if server.post(body).is_success:
                        break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise RuntimeError(f"{command} did not start:\n{log.read()}")
            yield server
        finally:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                process.terminate()  # first, so that it can remove its temporary files
                process.wait(20)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
