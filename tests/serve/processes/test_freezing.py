"""What is frozen is replaced, and what is only slow is not. Here 4 s counts as frozen, in place of 20."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from PIL import Image

from tests.images import drawn_png, encode
from tests.serve.process import STEERED, serving, steering, until

IMAGE = drawn_png(1)
LARGE = encode(Image.new("RGB", (1500, 1500)))  # two do not fit in 16 MiB
FROZEN_SECONDS = 4


@contextmanager
def impatient(*flags, seconds=FROZEN_SECONDS, **options):
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        with steering("impatient", str(seconds)):
            server = stack.enter_context(serving(*flags, command=STEERED, **options))
        server.send = lambda content: pool.submit(server.afresh, "POST", "/classify", content=content)
        yield server


def pid_of_next(server, **options):
    """The worker that gets the next connection, as the log names it."""
    return server.logged(server.afresh("GET", "/model", **options).headers["x-request-id"])["pid"]


def held_in_a_batch(server):
    reply = server.send(IMAGE)
    until(lambda: server.metric("bplat_stage_seconds_count", stage="queue") == 1)
    return reply


def test_a_worker_that_is_stopped_as_it_decodes_is_replaced_and_its_memory_freed():
    with impatient("--workers", 2, "--decode-mib", 16) as server:
        victim, other = pid_of_next(server), pid_of_next(server)
        with steering("hold-large-decodes"):
            lost = server.send(LARGE)
            until(Path("decoding").exists)
            os.kill(victim, signal.SIGSTOP)
        assert server.send(LARGE).result().status_code == 200
        with pytest.raises(ProcessLookupError):  # so that request waited for the victim's memory
            os.kill(victim, 0)
        assert server.logged("is frozen")["pid"] == victim
        assert isinstance(lost.exception(), httpx.TransportError)
        until(lambda: server.metric("bplat_pending_images") == 0)
        replacement = server.logged("a worker is ready")["pid"]
        until(lambda: {pid_of_next(server), pid_of_next(server)} == {other, replacement})


def test_a_worker_that_is_stopped_as_it_reloads_gets_no_connections_and_is_replaced():
    def is_passed_over():
        with suppress(httpx.TransportError):
            return [pid_of_next(server, timeout=0.5) for _ in range(2)] == [other, other]

    with impatient("--workers", 2, seconds=2 * FROZEN_SECONDS) as server:
        victim, other = pid_of_next(server), pid_of_next(server)
        with steering("hold-loads"):
            server.process.send_signal(signal.SIGHUP)
            until(Path(f"loading-{victim}").exists)
            os.kill(victim, signal.SIGSTOP)
            until(is_passed_over)
            assert not server.all_logged("is frozen")
        assert server.logged("is frozen")["pid"] == victim
        server.logged("a worker is ready")


def test_a_backend_call_that_never_returns_has_its_worker_replaced():
    with impatient("--workers", 2) as server:
        with steering("hold"):
            assert isinstance(server.send(IMAGE).exception(), httpx.TransportError)
        assert "steered.py" in server.logged("has not returned")["traceback"]
        assert server.logged("a worker ended")["status"] == 4
        server.logged("a worker is ready")
        assert [server.send(IMAGE).result().status_code for _ in range(2)] == [200, 200]


def test_a_call_that_ends_a_lone_process_is_waited_for_if_the_model_is_slow_or_the_deadline_long():
    with ExitStack() as stack:
        with steering("slow"):
            slow = stack.enter_context(impatient())
        patient, ordinary = stack.enter_context(impatient("--deadline-seconds", 100)), stack.enter_context(impatient())
        with steering("hold"):
            replies = [held_in_a_batch(server) for server in (slow, patient, ordinary)]
            assert ordinary.process.wait(60) == 4  # whose call began last
        assert isinstance(replies.pop().exception(), httpx.TransportError)
        assert [reply.result().status_code for reply in replies] == [200, 200]


def test_sigterm_does_not_wait_for_a_call_whose_caller_has_had_its_answer():
    with serving("--deadline-seconds", 0.5, command=STEERED) as server, steering("hold"):
        assert server.post("/classify", content=IMAGE).status_code == 504
        server.process.terminate()
        assert server.process.wait(15) == 0


def test_a_long_load_and_a_pause_of_the_whole_service_are_no_freeze():
    Path("selfish-build").touch()
    with impatient("--workers", 2, process_group=0) as server:
        with steering("hold"):
            held = held_in_a_batch(server)
            os.killpg(server.process.pid, signal.SIGSTOP)
            time.sleep(FROZEN_SECONDS + 1)  # the pause itself
            os.killpg(server.process.pid, signal.SIGCONT)
            until(lambda: pid_of_next(server) != pid_of_next(server))  # each has run its overdue checks
        assert held.result().status_code == 200
        Path("selfish-build").touch()
        server.process.send_signal(signal.SIGHUP)
        until(lambda: len(server.all_logged('"reloaded"')) == 2)
        assert server.logged("ready on")["workers"] == 2
        assert not server.all_logged("frozen") + server.all_logged("a worker ended")
