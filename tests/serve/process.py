"""A real server process."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import httpx

BPLAT = [sys.executable, "-m", "bplat"]
ON_CPU = {"BPLAT_BACKEND": "onnxruntime", "BPLAT_DEVICE": "cpu"}


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "timed out"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, process):
        self.process, self.lines = process, []
        threading.Thread(target=lambda: [self.lines.append(line) for line in process.stderr], daemon=True).start()

    def connect(self):
        self.url = self.logged("ready on")["url"].replace("0.0.0.0", "127.0.0.1")
        self.client = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self.get, self.post = self.client.get, self.client.post

    def logged(self, text):
        def find():
            line = next((line for line in self.lines if text in line), None)
            assert line or self.process.poll() is None, "".join(self.lines)
            return line

        return json.loads(until(find))

    def metric(self, name):
        lines = self.get("/metrics").text.splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))

    def begin(self, length, sent=b""):
        """A connection on which a POST /classify has begun."""
        connection = socket.create_connection(("127.0.0.1", urlsplit(self.url).port), timeout=30)
        connection.sendall(f"POST /classify HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n".encode() + sent)
        return connection


@contextmanager
def serving(*flags, command=(*BPLAT, "serve"), env=ON_CPU, **options):
    arguments = [*command, "--port", "0", *map(str, flags)]
    process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=os.environ | env, **options)
    try:
        server = Server(process)
        server.connect()
        with closing(server.client):
            yield server
    finally:
        process.kill()
        process.wait()
