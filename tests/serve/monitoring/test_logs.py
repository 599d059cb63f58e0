"""A log that is read late, or never."""

import json
import os
import socket
import subprocess
import sys
from contextlib import closing, contextmanager

import httpx
import pytest

from bplat.serve.monitoring.logs import MAX_WAITING_LINES
from tests.images import drawn_png
from tests.serve.process import BPLAT, ON_CPU, until


@contextmanager
def logging_to_a_pipe(command, **options):
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=os.environ | ON_CPU, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def dropped(client):
    return float(client.get("/metrics").text.partition("\nbplat_log_dropped_lines_total ")[2].split()[0])


@pytest.mark.parametrize("workers", [1, 2])
def test_a_log_that_nobody_reads_holds_up_neither_requests_nor_sigterm(workers):
    with logging_to_a_pipe([*BPLAT, "serve", "--port", "0", "--threads", "1", "--workers", str(workers)]) as process:
        url = httpx.URL(json.loads(next(line for line in process.stderr if b"ready on" in line))["url"])
        with closing(httpx.Client(base_url=url, timeout=60, trust_env=False)) as client:
            assert dropped(client) == 0
            with socket.create_connection((url.host, url.port), timeout=60) as connection:
                for _ in range(MAX_WAITING_LINES + 1000):  # refused before they reach a route, and so quick
                    connection.sendall(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Encoding: zip\r\n\r\n")
                    while not connection.recv(1000).endswith(b"}"):
                        pass
                connection.sendall(b"GET /\0 HTTP/1.1\r\n\r\n")  # uvicorn warns of it through the logging module
                assert connection.recv(100).startswith(b"HTTP/1.1 400")
            # A batch that is stuck in the pipe still counts as waiting, so the whole surplus may be dropped.
            assert 0 < until(lambda: dropped(client)) <= 1000 + 10  # with the start-up, warning and metrics lines
            assert client.post("/classify", content=drawn_png(1)).status_code == 200
            assert client.get("/v2/health/live").status_code == 200
        process.terminate()
        assert process.wait(60) == 0


WRITERS = """
import os, sys
from bplat.serve.monitoring.logs import count_dropped_lines_with, log
os.set_blocking(2, sys.argv[1] == "blocking")
dropped = []
count_dropped_lines_with(dropped.append)
log("before the fork")
child = os.fork()
for number in range(6000):
    log("line", number=number, child=not child, text="é\\n\\x1b\\ud800" * (number % 20))
os.write(1, b"%d\\n" % sum(dropped))
sys.stdin.read()
"""


@pytest.mark.parametrize("pipe", ["blocking", "non-blocking"])
def test_each_line_of_two_processes_arrives_whole_and_in_order_or_is_counted(pipe):
    command = [sys.executable, "-W", "ignore", "-c", WRITERS, pipe]
    with logging_to_a_pipe(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        lost = int(process.stdout.readline()) + int(process.stdout.readline())
        lines = [json.loads(process.stderr.readline()) for _ in range(12001 - lost)]
        process.stdin.close()
        assert process.stderr.read() == b""
    assert lost > 0
    assert [line["message"] for line in lines].count("before the fork") == 1
    for child in (True, False):
        numbers = [line["number"] for line in lines if line.get("child") is child]
        assert numbers == sorted(set(numbers))


def test_an_exit_with_a_message_does_not_wait_on_a_full_log():
    script = "from bplat.serve.monitoring.logs import *\n"
    script += "[log('x' * 100) for _ in range(2000)]; flush_log(); sys.exit('x' * 5000)"
    with logging_to_a_pipe([sys.executable, "-c", script]) as process:
        assert process.wait(60) == 1
