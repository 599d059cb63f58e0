"""A real server process."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from prometheus_client.parser import text_string_to_metric_families

BPLAT = [sys.executable, "-m", "bplat"]
STEERED = (sys.executable, Path(__file__).with_name("steered.py"), "serve", "--threads", "1")
ON_CPU = {"BPLAT_BACKEND": "onnxruntime", "BPLAT_DEVICE": "cpu"}


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "timed out"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Server:
    def __init__(self, process):
        self.process, self.lines = process, []
        self.reader = threading.Thread(target=self._read_log, daemon=True)
        self.reader.start()

    def _read_log(self):
        with self.process.stderr as log:
            for line in log:
                self.lines.append(line)

    def connect(self):
        self.url = self.logged("ready on")["url"]
        self.client = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self.get, self.post = self.client.get, self.client.post
        self.address = ("127.0.0.1", urlsplit(self.url).port)

    def logged(self, text):
        def find():
            running = self.reader.is_alive()
            line = next((line for line in self.lines if text in line), None)
            assert line or running, "".join(self.lines)
            return line

        return json.loads(until(find))

    def all_logged(self, text):
        return [json.loads(line) for line in self.lines if text in line]

    def metric(self, prefix, **labels):
        """The sum of the samples whose names begin so, and that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name.startswith(prefix)]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def begin(self, length, sent=b"", path="/classify"):
        """A connection on which a POST has begun."""
        connection = socket.create_connection(self.address, timeout=30)
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n".encode() + sent)
        return connection

    def refuses_connections(self):
        with socket.socket() as probe:
            return probe.connect_ex(self.address) != 0

    def afresh(self, method, path, **options):
        """A request on a connection of its own, which the next worker in turn gets."""
        with httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False) as client:
            return client.request(method, path, **options)


@contextmanager
def starting(*flags, command=(*BPLAT, "serve"), env=ON_CPU, port=("--port", "0"), **options):
    arguments = [*command, *port, *map(str, flags)]
    process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=os.environ | env, **options)
    server = Server(process)
    try:
        yield server
    finally:
        process.kill()
        process.wait()
        server.reader.join(30)


@contextmanager
def serving(*flags, **options):
    with starting(*flags, **options) as server:
        server.connect()
        with closing(server.client):
            yield server


@contextmanager
def steering(file, content=""):
    """While it lasts, a STEERED server does what the file's name says."""
    Path(f"{file}.new").write_text(content)
    Path(f"{file}.new").rename(file)
    try:
        yield
    finally:
        Path(file).unlink()
