"""Servers on loopback, and wrk or h2load to load them."""

import io
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import httpx
import numpy as np
from PIL import Image
from tritonclient.grpc.service_pb2 import ModelInferRequest

ON_CPU = ["--backend", "onnxruntime", "--device", "cpu"]
BPLAT = [sys.executable, "-m", "bplat", "serve"]
# In /proc/PID/smaps: a mapping's offset and file, its resident kB, and how many of those are the process's own copies.
MAPPING = re.compile(r"(?ms)^\w+-\w+ \S+ ([^\n]+)$.*?^Rss:\s+(\d+).*?^Anonymous:\s+(\d+)")
INFER = "/inference.GRPCInferenceService/ModelInfer"
SCRIPT = """
wrk.method = "POST"
wrk.body = io.open(os.getenv("BODY"), "rb"):read("*a")
done = function(summary, latency)
  local failed = summary.errors.status + summary.errors.timeout
  print("RESULT", summary.requests - summary.errors.status, failed, summary.duration, latency:percentile(99))
end
"""


def photograph(width: int, height: int, progressive: bool = False) -> bytes:
    """A bundled photograph, enlarged, with grain, so that it compresses as a camera's file does."""
    with Image.open(Path(__file__).parents[1] / "export/photos/coffee.jpg") as small:
        pixels = np.asarray(small.resize((width, height)))
    grain = np.random.default_rng(0).integers(0, 12, (height, width, 1), np.uint8)
    Image.fromarray(pixels.clip(0, 244) + grain).save(file := io.BytesIO(), "JPEG", quality=88, progressive=progressive)
    return file.getvalue()


@dataclass(frozen=True)
class Round:
    answered: int
    failed: int
    per_second: float
    p99_ms: float
    cpu_ms: float  # the server's, for each answer


@dataclass(frozen=True)
class Route:
    """Where a server takes an image file as a request's whole body."""

    path: str = "/classify"
    headers: dict[str, str] = field(default_factory=dict)
    may_pause: bool = True  # Triton dies if it is stopped in the middle of a batch


CLASSIFY = Route()


def infer_request(model: str, name: str, datatype: str, shape: list[int], raw: bytes) -> bytes:
    tensor = {"name": name, "datatype": datatype, "shape": shape}
    return ModelInferRequest(model_name=model, inputs=[tensor], raw_input_contents=[raw]).SerializeToString()


@dataclass(frozen=True)
class Running:
    port: int
    grpc_port: int
    pid: int
    ready_seconds: float
    route: Route

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}{self.route.path}"

    def memory_mb(self) -> float:
        """Resident memory of the server and its children. What they share counts once, and other servers not at all."""
        own, files = 0, Counter[str]()
        for process in self._processes():
            own += sum(map(int, re.findall(r"Pss_Anon:\s+(\d+)", (process / "smaps_rollup").read_text())))
            mappings = MAPPING.findall((process / "smaps").read_text())
            files |= Counter({place: int(resident) - int(written) for place, resident, written in mappings})
        return (own + files.total()) / 1024

    def load(self, body: bytes, connections: int, seconds: int) -> Round:
        before = self._cpu_seconds()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "body").write_bytes(body)
            Path(folder, "post.lua").write_text(SCRIPT)
            command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", "-s", "post.lua", self.url]
            command += [f"--header={name}: {value}" for name, value in self.route.headers.items()]
            output = subprocess.check_output(command, cwd=folder, env=os.environ | {"BODY": "body"}, text=True)
        cpu_seconds = self._cpu_seconds() - before
        # One more request waits out what wrk left queued.
        httpx.post(self.url, content=body, headers=self.route.headers, timeout=120, trust_env=False, verify=False)
        answered, failed, microseconds, p99 = map(float, output.partition("RESULT")[2].split())
        cpu_ms = 1e3 * cpu_seconds / max(1, answered)
        return Round(int(answered), int(failed), answered / microseconds * 1e6, p99 / 1e3, cpu_ms)

    def load_grpc(self, message: bytes, connections: int, seconds: int) -> Round:
        """h2load does not read gRPC's status, so the answers are counted by their bytes."""
        before, address = self._cpu_seconds(), f"127.0.0.1:{self.grpc_port}"
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "body").write_bytes(len(message).to_bytes(5, "big") + message)  # gRPC's framing
            command = ["h2load", f"-c{connections}", f"-D{seconds}", "--data=body", "--log-file=log"]
            command += ["-Hcontent-type: application/grpc", "-Hte: trailers", f"http://{address}{INFER}"]
            output = subprocess.check_output(command, cwd=folder, text=True)
            microseconds = np.loadtxt(Path(folder, "log"), usecols=2, ndmin=1)
        cpu_seconds = self._cpu_seconds() - before
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            reply_bytes = 5 + len(channel.unary_unary(INFER)(message, timeout=120))
        (data_bytes,) = re.findall(r"\((\d+)\) data", output)
        answered = min(len(microseconds), round(1.02 * int(data_bytes) / reply_bytes))  # Triton's vary in length
        p99_ms, cpu_ms = float(np.percentile(microseconds, 99)) / 1e3, 1e3 * cpu_seconds / max(1, answered)
        return Round(answered, len(microseconds) - answered, answered / seconds, p99_ms, cpu_ms)

    def load_alone(self, body: bytes, connections: int, seconds: int, over_grpc: bool = False) -> Round:
        """Afterwards the server is paused, so that its polling and its leftover work take nothing from the next."""
        os.killpg(self.pid, signal.SIGCONT)
        try:
            return (self.load_grpc if over_grpc else self.load)(body, connections, seconds)
        finally:
            self.pause()

    def pause(self) -> None:
        if self.route.may_pause:
            return os.killpg(self.pid, signal.SIGSTOP)
        used = None
        while used != (used := self._cpu_seconds()):  # until it is idle
            time.sleep(0.05)

    def _processes(self) -> list[Path]:
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.getpgid(int(process.name)) == self.pid:
                    found.append(process)
        return found

    def _cpu_seconds(self) -> float:
        stats = [(process / "stat").read_text().rpartition(") ")[2].split() for process in self._processes()]
        return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")  # user, system


@contextmanager
def started(
    command: Sequence[str | Path],
    env: dict[str, str] | None = None,
    route: Route = CLASSIFY,
    folder: Path | None = None,
    with_grpc: bool = False,
) -> Iterator[Running]:
    """Ready means that a photograph got an answer."""
    with socket.create_server(("127.0.0.1", 0)) as free, socket.create_server(("127.0.0.1", 0)) as other:
        port, grpc_port = free.getsockname()[1], other.getsockname()[1]
    body, start = photograph(320, 240), time.monotonic()
    with tempfile.TemporaryFile() as log, httpx.Client(headers=route.headers, timeout=60, trust_env=False) as client:
        arguments = [*command, *["--grpc-port", str(grpc_port)] * with_grpc, "--port", str(port)]
        process = subprocess.Popen(
            arguments, stdout=log, stderr=log, cwd=folder, env=os.environ | (env or {}), process_group=0
        )
        try:
            while True:
                with suppress(httpx.TransportError):
                    if client.post(f"http://127.0.0.1:{port}{route.path}", content=body).is_success:
                        break
                if process.poll() is not None or time.monotonic() - start > 180:
                    raise RuntimeError(f"{command} did not start")
                time.sleep(0.1)
            client.close()  # Triton does not stop while a connection is open
            yield Running(port, grpc_port, process.pid, time.monotonic() - start, route)
        except Exception as error:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
            error.add_note(f"{command} on port {port}, status {process.poll()}:\n{log.read().decode(errors='replace')}")
            raise
        finally:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGCONT)
                process.terminate()  # first, so that it can remove its temporary files
                process.wait(20)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
