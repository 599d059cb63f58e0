"""SIGHUP, however early and however often, and where it works in only some of the workers."""

import shutil
import signal
import sys
from pathlib import Path

import pytest

from bplat import pretrained
from bplat.runtime.artifact import read_artifact
from tests.images import drawn_png
from tests.serve.process import STEERED, serving, starting, steering, until
from tests.serve.processes.test_freezing import pid_of_next

IMAGE = drawn_png(1)


def served(server):
    return {server.afresh("POST", "/classify", content=IMAGE).json()["artifact"] for _ in range(4)}


def test_the_workers_all_keep_the_old_model_or_all_come_to_serve_the_new_one(tiny_graph):
    shutil.copy(pretrained.GRAPH, "m.onnx")
    with serving("--workers", 2, "--model", "m.onnx", command=STEERED) as server:
        Path("m.onnx").write_bytes(b"damaged")
        server.process.send_signal(signal.SIGHUP)
        until(lambda: len(server.all_logged("reload failed")) == 2)
        assert served(server) == {read_artifact(pretrained.GRAPH).id}
        assert not server.all_logged("replacing it")

        unlucky = pid_of_next(server)
        shutil.copy(tiny_graph, "m.onnx")
        begun = len(IMAGE), IMAGE[:10]
        with steering(f"fail-loads-{unlucky}"), server.begin(*begun) as one, server.begin(*begun) as two:
            until(lambda: server.metric("bplat_pending_bytes") == 20)
            server.process.send_signal(signal.SIGHUP)
            assert server.logged("replacing it")["pid"] == unlucky
            assert served(server) == {read_artifact(tiny_graph).id}
            for upload in (one, two):  # one is with the worker that is going
                upload.sendall(IMAGE[10:])
                assert upload.recv(12) == b"HTTP/1.1 200"
        server.logged("a worker is ready")
        assert served(server) == {read_artifact(tiny_graph).id}
        assert len(server.all_logged("a worker ended")) == 1


@pytest.mark.parametrize("workers", [1, 2])
def test_forty_signals_during_a_reload_cause_one_more(workers):
    with serving("--workers", workers, command=STEERED) as server:
        with steering("hold-loads"):
            server.process.send_signal(signal.SIGHUP)
            until(lambda: len(list(Path().glob("loading-*"))) == workers)
            for _ in range(40):
                server.process.send_signal(signal.SIGHUP)
                server.afresh("GET", "/model")  # so that the system does not merge them
            for _ in range(2 * workers):  # a process acts on its signals before a later connection
                server.afresh("GET", "/model")
        until(lambda: server.metric("bplat_reloads_total") >= 2 * workers)
        server.process.terminate()
        server.reader.join(60)  # to the end of the log
        assert len(server.all_logged('"reloading"')) == 2 * workers


def test_a_signal_while_python_still_imports_does_no_harm():
    with starting("--threads", 1, command=(sys.executable, "-X", "importtime", "-m", "bplat", "serve")) as server:
        until(lambda: any("typer" in line for line in server.lines))
        server.process.send_signal(signal.SIGHUP)
        server.logged("ready on")
