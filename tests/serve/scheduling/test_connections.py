"""Connections that send nothing, or never enough, and more of them than the process may open. Linux only."""

import http.client
import resource
import select
import socket
from contextlib import ExitStack, closing, suppress

import pytest

from tests.images import drawn_png
from tests.serve.process import BPLAT, serving, until

PICTURE = drawn_png(1)
BEGUN = b"GET /model HTTP/1.1\r\nHost: x\r\n"


def until_closed(connection):
    received = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(2**16):
            received += chunk
    return received


@pytest.fixture(scope="module")
def impatient():
    with serving("--threads", 1, "--keep-alive-seconds", 1, "--upload-seconds", 1) as server:
        yield server


def test_a_connection_that_falls_silent_is_closed(impatient):
    with ExitStack() as stack:
        never, begun, answered = (stack.enter_context(socket.create_connection(impatient.address, 30)) for _ in "abc")
        begun.sendall(BEGUN)
        answered.sendall(BEGUN + b"\r\n")
        assert answered.recv(12) == b"HTTP/1.1 200"
        answered.sendall(b"\r\n")  # any byte stops uvicorn's own timer
        assert until_closed(never) == b""
        assert until_closed(begun).startswith(b"HTTP/1.1 408")
        assert until_closed(answered).endswith(b'limit of 1 s"}')


@pytest.mark.parametrize(("more", "status"), [(b"x", b"408"), (b"x" * 2**19, b"431")], ids=["trickle", "flood"])
def test_headers_that_never_end_are_cut_off(impatient, more, status):
    def send_until_answered():
        with suppress(ConnectionError):
            connection.sendall(more)
        return select.select([connection], [], [], 0)[0]

    with socket.create_connection(impatient.address, 30) as connection:
        connection.sendall(BEGUN + b"Cookie: ")
        until(send_until_answered, 30)
        assert until_closed(connection).startswith(b"HTTP/1.1 " + status)


def test_a_caller_that_never_reads_its_replies_is_dropped(impatient):
    def dropped():
        try:
            connection.sendall(b"GET /docs/swagger-ui-bundle.js HTTP/1.1\r\nHost: x\r\n\r\n" * 10)
        except ConnectionError:
            return True

    with socket.create_connection(impatient.address, 30) as connection:
        until(dropped, 30)


@pytest.mark.parametrize("workers", [1, 2])
def test_silent_connections_give_way_to_callers_and_busy_ones_to_nobody(workers):
    command = ("sh", "-c", 'ulimit -n 128; exec "$@"', "sh", *BPLAT, "serve")
    with serving("--workers", workers, "--threads", 1, command=command) as server, ExitStack() as stack:
        upload = stack.enter_context(server.begin(len(PICTURE), PICTURE[:10]))
        until(lambda: server.metric("bplat_pending_bytes") == 10)
        for _ in range(400):
            stack.enter_context(socket.create_connection(server.address))
        assert [server.afresh("POST", "/classify", content=PICTURE).status_code for _ in range(2)] == [200, 200]
        assert server.logged("short of file descriptors")["limit"] == 128
        assert len(server.all_logged("short of file descriptors")) <= 3 * workers

        for _ in range(100 * workers):
            stack.enter_context(server.begin(100))

        def refusal():
            with socket.create_connection(server.address, 30) as late:
                stack.enter_context(server.begin(100))  # in case a place was still free
                return select.select([late], [], [], 0.2)[0] and until_closed(late)

        assert b"retry-after" in (reply := until(refusal, 30)) and reply.startswith(b"HTTP/1.1 503")
        upload.sendall(PICTURE[10:])
        assert upload.recv(12) == b"HTTP/1.1 200"


def test_the_soft_limit_of_open_files_is_raised_to_the_hard_one():
    command = ("sh", "-c", 'ulimit -n 900; ulimit -Sn 200; exec "$@"', "sh", *BPLAT, "serve")
    with serving("--threads", 1, command=command) as server:
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (900, 900)


def test_with_no_descriptor_left_an_image_is_answered_and_what_needs_one_gets_503():
    def ask(*request):
        connection.request(*request)
        reply = connection.getresponse()
        return reply.status, reply.read()

    with serving("--threads", 1) as server, closing(http.client.HTTPConnection(*server.address)) as connection:
        ask("GET", "/v2/health/live")
        soft, hard = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, hard))
        assert ask("POST", "/classify", PICTURE)[0] == 200
        status, body = ask("GET", "/page/sample.jpg")
        assert status == 503 and b"/" not in body
        assert "Too many open files" in server.logged("refused a resource")["cause"]
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (soft, hard))
        assert ask("GET", "/page/sample.jpg")[0] == 200
