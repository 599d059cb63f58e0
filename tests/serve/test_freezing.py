"""What is frozen is replaced, and what is only slow is not. Here a worker counts as frozen after 4 s."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from PIL import Image

from tests.pictures import drawn_png, encode
from tests.serve.process import STEERED, serving, steering, until

PICTURE = drawn_png(1)
LARGE = encode(Image.new("RGB", (1500, 1500)))  # two do not fit in 16 MiB
TOO_LONG = 5


@contextmanager
def impatient(*flags, **options):
    with steering("impatient"), serving(*flags, command=STEERED, **options) as server, ThreadPoolExecutor() as pool:
        server.send = lambda content: pool.submit(server.afresh, "POST", "/classify", content=content)
        yield server


def pid_of_next(server):
    return server.afresh("GET", "/inside").json()["pid"]


def test_a_worker_that_is_stopped_as_it_decodes_is_passed_over_then_replaced_and_its_memory_freed():
    with impatient("--workers", 2, "--decode-mib", 16) as server:
        victim, other = pid_of_next(server), pid_of_next(server)
        with steering("hold-large-decodes"):
            lost = server.send(LARGE)
            until(Path("decoding").exists)
            os.kill(victim, signal.SIGSTOP)
        waiting = server.send(LARGE)
        time.sleep(3)
        assert not waiting.done()
        assert server.logged("is frozen")["pid"] == victim
        assert waiting.result().status_code == 200
        assert isinstance(lost.exception(), httpx.TransportError)
        assert server.metric("bplat_pending_images") == 0
        replacement = server.logged("a worker is ready")["pid"]
        assert {pid_of_next(server), pid_of_next(server)} == {other, replacement}


def test_a_worker_that_is_stopped_as_it_reloads_gets_no_connections_and_is_replaced():
    with impatient("--workers", 2) as server:
        victim, other = pid_of_next(server), pid_of_next(server)
        with steering("hold-loads"):
            server.process.send_signal(signal.SIGHUP)
            until(Path(f"loading-{victim}").exists)
            os.kill(victim, signal.SIGSTOP)
            time.sleep(3)
            assert [pid_of_next(server), pid_of_next(server)] == [other, other]
        assert server.logged("is frozen")["pid"] == victim
        server.logged("a worker is ready")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_backend_call_that_never_returns_ends_its_process(workers):
    with impatient("--workers", workers) as server:
        with steering("hold"):
            assert isinstance(server.send(PICTURE).exception(), httpx.TransportError)
        assert "_run_batch" in server.logged("has not returned")["traceback"]
        if workers == 1:
            assert server.process.wait(30) == 4
        else:
            assert server.logged("a worker ended")["status"] == 4
            server.logged("a worker is ready")
            assert [server.send(PICTURE).result().status_code for _ in range(2)] == [200, 200]


def test_sigterm_does_not_wait_for_a_call_whose_caller_has_had_its_answer():
    with serving("--deadline-seconds", 0.5, command=STEERED) as server, steering("hold"):
        assert server.post("/classify", content=PICTURE).status_code == 504
        server.process.terminate()
        assert server.process.wait(15) == 0


def test_a_long_load_and_a_pause_of_the_whole_service_are_no_freeze():
    Path("selfish-build").touch()
    with impatient("--workers", 2, process_group=0) as server:
        with steering("hold"):
            held = server.send(PICTURE)
            until(lambda: server.metric("bplat_stage_seconds_count", stage="queue") == 1)
            os.killpg(server.process.pid, signal.SIGSTOP)
            time.sleep(TOO_LONG)
            os.killpg(server.process.pid, signal.SIGCONT)
            time.sleep(0.6)
        assert held.result().status_code == 200
        Path("selfish-build").touch()
        server.process.send_signal(signal.SIGHUP)
        until(lambda: len(server.all_logged('"reloaded"')) == 2)
        assert server.logged("ready on")["workers"] == 2
        assert not server.all_logged("frozen") + server.all_logged("a worker ended")


@pytest.mark.parametrize(("reason", "deadline"), [("slow", 30), ("nothing", 60)], ids=["slow model", "long deadline"])
def test_a_long_batch_is_no_freeze(reason, deadline):
    with steering(reason), impatient("--deadline-seconds", deadline) as server:
        with steering("hold"):
            held = server.send(PICTURE)
            time.sleep(TOO_LONG + 1)
        assert held.result().status_code == 200
