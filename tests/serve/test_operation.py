import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bplat import pretrained
from bplat.export.exporter import to_graph
from bplat.serve.settings import parse_port
from tests.models import TINY, lively
from tests.pictures import drawn_png
from tests.serve.process import BPLAT, ON_CPU, serving, until

PICTURE = drawn_png(1)


def test_sigterm_drains_answers_what_was_accepted_and_exits_zero():
    with serving("--drain-seconds", 2) as server, server.begin(len(PICTURE), PICTURE[:10]) as slow:
        until(lambda: server.metric("bplat_pending_images") == 1)
        server.process.terminate()
        server.logged("draining")
        assert server.get("/v2/health/ready").status_code == 503
        assert server.post("/classify", content=PICTURE).status_code == 200

        def closed():
            with socket.socket() as probe:
                return probe.connect_ex(slow.getpeername()) != 0

        until(closed)
        slow.sendall(PICTURE[10:])
        assert slow.recv(100).startswith(b"HTTP/1.1 200")
        assert server.process.wait(30) == 0


def test_sighup_swaps_the_model_under_load_and_a_failed_reload_keeps_the_old_one():
    shutil.copy(pretrained.GRAPH, "m.onnx")
    other, stop = to_graph(*lively("n", 16, cluster_heads=0, **TINY)), threading.Event()

    def load():
        replies = []
        while not stop.is_set():
            replies.append(server.post("/classify", content=PICTURE))
        return replies

    with serving("--model", "m.onnx") as server, ThreadPoolExecutor() as pool:
        first = server.post("/classify", content=PICTURE).json()
        callers = [pool.submit(load) for _ in range(3)]
        try:
            Path("m.onnx").write_bytes(b"damaged")
            server.process.send_signal(signal.SIGHUP)
            server.logged("reload failed")
            assert server.post("/explain", content=PICTURE).json()["version"] == first["version"]
            Path("m.onnx").write_bytes(other.content)
            server.process.send_signal(signal.SIGHUP)
            server.logged("reloaded")
        finally:
            stop.set()
        assert {reply.status_code for caller in callers for reply in caller.result()} == {200}
        last = server.post("/classify", content=PICTURE).json()
        assert (last["version"], last["trained"]) == (other.card.version, False)
        assert server.post("/explain", content=PICTURE).status_code == 501


def test_api_keys_cover_every_route_but_health_the_docs_and_the_page():
    env = ON_CPU | {"BPLAT_API_KEY": "first-key second-key", "BPLAT_CORS_ORIGIN": "http://localhost", "BPLAT_NAME": "x"}
    with serving(env=env) as server:
        for path in ("/", "/page/page.js", "/docs", "/v2/health/live", "/v2/health/ready"):
            assert server.get(path).status_code == 200
        paths = server.get("/openapi.json").json()["paths"]
        assert {"/classify", "/metrics", "/v2/models/{name}/infer"} <= set(paths)
        for path, methods in paths.items():
            if "health" not in path:
                for method in methods:
                    assert server.client.request(method, path.format(name="x")).status_code == 401
        for headers, status in [
            ({"authorization": "Bearer first-key"}, 200),
            ({"x-api-key": "second-key"}, 200),
            ({"authorization": "Bearer first"}, 401),
            ({"x-api-key": "é".encode()}, 401),
        ]:
            reply = server.post("/classify", content=PICTURE, headers=headers | {"origin": "http://localhost"})
            assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, "http://localhost")
        assert "-key" not in "".join(server.lines)


def test_a_checkpoint_is_served_by_pytorch(eager):
    with serving("--model", pretrained.CHECKPOINT, env={"BPLAT_DEVICE": "cpu"}) as server:
        assert server.logged("ready on")["backend"] == "torch"
        assert (
            server.post("/classify", content=PICTURE).json()["predictions"][0]["label"]
            == eager.classify(PICTURE)[0].label
        )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "absent.onnx"], "no such model file"),
        (["--model", __file__], "not a checkpoint"),
        (["--backend", "tensorrt"], "nvidia-smi"),
        (["--device", "gpu"], "unknown device"),
        (["--api-key", ""], "API key"),
    ],
)
def test_a_start_up_that_cannot_work_stops_with_one_line(no_gpu, flags, cause):
    done = subprocess.run([*BPLAT, "serve", "--port", "0", *flags], capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert cause in done.stderr and len(done.stderr.splitlines()) == 1


def test_a_port_in_use_is_named(server):
    done = subprocess.run([*BPLAT, "serve", "--port", server.url.rpartition(":")[2]], capture_output=True, text=True)
    assert "already in use" in done.stderr


def test_the_port_variable_that_kubernetes_sets_is_ignored():
    assert parse_port("tcp://127.0.0.1:80") == 8000
