"""The bundled model in our service and in other servers, over HTTP and gRPC, in interleaved rounds.

It needs Linux, h2load, and `pip install mosec nvidia-pytriton fastapi uvicorn onnxruntime pillow "numpy<2"` in the
Python given as --peer-python. Each peer runs in several settings; a short trial picks its best one for each load.
"""

import io
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import grpc
import httpx
import numpy as np
import typer
from PIL import Image
from tritonclient.grpc.service_pb2 import ModelInferRequest

from bplat import pretrained
from bplat.benchmark import Spread, describe_machine
from bplat.machine import usable_cores

INFER = "/inference.GRPCInferenceService/ModelInfer"
HEADERS = {"Inference-Header-Content-Length": "0"}  # with it, Triton takes a file as the whole body

PEERS = {"fastapi": "/classify", "mosec": "/classify", "triton": "/v2/models/classify/infer"}
SERVE = ["serve", "--backend", "onnxruntime", "--device", "cpu", "--workers"]
OURS = {
    "bplat": ["-m", "bplat", *SERVE, "auto"],
    "bplat, one worker": ["-m", "bplat", *SERVE, "1"],
    "bplat, free model": ["-m", "benchmarks.free_model", *SERVE, "auto"],
}
IMAGES = {"small": (320, 240), "large": (4000, 3000)}

Loads = Annotated[list[str], typer.Option(help="small or large, then :CONNECTIONS. May be repeated.")]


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


Turn = Callable[[int], Round]  # loads one server for so many seconds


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


def main(
    peer_python: Path = Path(sys.executable),
    load: Loads = ["small:1", "small:64", "large:8"],  # noqa: B006
    seconds: int = 2,
    rounds: int = 5,
) -> None:
    print(f"{describe_machine()}; {usable_cores()} cores, shared with h2load; {rounds} rounds of {seconds} s")
    with ExitStack() as stack:
        ours = {name: stack.enter_context(started([sys.executable, *words])) for name, words in OURS.items()}
        peers = {peer: _start_peer(stack, peer_python, peer) for peer in PEERS}
        for case in load:
            image, count = case.split(":")
            body, connections = photograph(*IMAGES[image]), int(count)
            our_call = _call(pretrained.GRAPH.stem, "image", "BYTES", [1], len(body).to_bytes(4, "little") + body)
            tritons_call = _call("classify", "file", "UINT8", [1, len(body)], body)

            turns: dict[str, Turn] = {"bplat, gRPC": partial(ours["bplat"].load_grpc, our_call, connections)}
            turns |= {name: partial(server.load, body, connections) for name, server in ours.items()}
            for peer, servers in peers.items():
                turns[peer] = _fastest([partial(server.load, body, connections) for server in servers])
            tritons = peers["triton"]
            turns["triton, gRPC"] = _fastest([partial(each.load_grpc, tritons_call, connections) for each in tritons])
            print(f"{case} ({len(body) // 1000} kB)")
            _compare(turns, seconds, rounds)


def _start_peer(stack: ExitStack, python: Path, peer: str) -> list[Running]:
    """In each of its settings: for latency, and for throughput."""
    cores, command, servers = usable_cores(), [python, Path(__file__).with_name("peer.py")], []
    settings = [(1, cores, 1), (cores, 1, 8)] + [(cores, 1, 32)] * (peer == "triton")
    for workers, threads, batch in settings:
        variables = {"WORKERS": str(workers), "THREADS": str(threads), "BATCH": str(batch)}
        server = started(command, PEERS[peer], PEER=peer, MODEL=str(pretrained.GRAPH), **variables)
        servers.append(stack.enter_context(server))
    return servers


def _call(model: str, name: str, datatype: str, shape: list[int], raw: bytes) -> bytes:
    tensor = {"name": name, "datatype": datatype, "shape": shape}
    return ModelInferRequest(model_name=model, inputs=[tensor], raw_input_contents=[raw]).SerializeToString()


def _fastest(turns: list[Turn]) -> Turn:
    return max(turns, key=lambda turn: turn(1).per_second)


def _compare(turns: dict[str, Turn], seconds: int, rounds: int) -> None:
    results = [{name: turn(seconds) for name, turn in turns.items()} for _ in range(rounds)]

    def ratio(above: str, below: str) -> Spread:
        return Spread.of([result[above].per_second / result[below].per_second for result in results])

    for name in turns:
        its = [result[name] for result in results]
        print(
            f"  {name:<18} {statistics.median(each.per_second for each in its):7.1f}/s"
            f"  p99 {statistics.median(each.p99_ms for each in its):7.1f} ms  failed {sum(each.failed for each in its)}"
            f"  bplat over it: {ratio('bplat', name)}  by gRPC: {ratio('bplat, gRPC', name)}"
        )


if __name__ == "__main__":
    typer.run(main)
