import json
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bplat import pretrained
from bplat.runtime.artifact import read_artifact
from tests.images import drawn_png
from tests.serve.process import BPLAT, ON_CPU, STEERED, serving, starting, steering, until

PICTURE = drawn_png(1)


def test_sigterm_drains_answers_what_was_accepted_and_exits_zero():
    with serving("--drain-seconds", 2) as server, server.begin(len(PICTURE), PICTURE[:10]) as slow:
        until(lambda: server.metric("bplat_pending_bytes") == 10)
        server.process.terminate()
        server.logged("draining")
        assert server.get("/v2/health/ready").status_code == 503
        assert server.post("/classify", content=PICTURE).status_code == 200
        until(server.refuses_connections)
        slow.sendall(PICTURE[10:])
        assert slow.recv(100).startswith(b"HTTP/1.1 200")
        assert server.process.wait(30) == 0


def test_sighup_swaps_the_model_under_load_and_a_failed_reload_keeps_the_old_one(tiny_graph):
    shutil.copy(pretrained.GRAPH, "m.onnx")
    other, stop = read_artifact(tiny_graph), threading.Event()

    def load():
        replies = []
        while not stop.is_set():
            replies.append(server.post("/classify", content=PICTURE))
        return replies

    with serving("--model", "m.onnx", command=STEERED) as server, ThreadPoolExecutor() as pool:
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
        assert last["model"] == first["model"] != other.card.name
        assert server.post("/explain", content=PICTURE).status_code == 501


def test_a_replaced_model_answers_its_last_request_and_then_nothing_keeps_it():
    def reload():
        count = len(server.all_logged("reloaded"))
        server.process.send_signal(signal.SIGHUP)
        until(lambda: len(server.all_logged("reloaded")) > count)

    with serving(command=STEERED) as server, ThreadPoolExecutor() as pool:
        with steering("hold"):
            held = [pool.submit(server.post, "/classify", content=PICTURE)]
            until(lambda: server.metric("bplat_stage_seconds_count", stage="queue") == 1)  # or the two share a batch
            held.append(pool.submit(server.post, "/classify", content=PICTURE))
            until(lambda: server.metric("bplat_queue_depth") == 1)
            reload()
            assert server.get("/inside").json()["open_models"] == 2
        assert [reply.result().status_code for reply in held] == [200, 200]
        for path, body in [("/classify", PICTURE), ("/explain", PICTURE), ("/classify", b"text"), ("/embed", PICTURE)]:
            server.post(path, content=body)
            reload()
        until(lambda: server.get("/inside").json()["open_models"] == 1, 10)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_ends_a_start_up_that_is_inside_a_long_build(workers, number, status):
    with steering("build"), starting("--workers", workers, command=STEERED) as server:
        until(Path("building").exists)
        server.process.send_signal(number)
        assert server.process.wait(30) == status


def test_sigterm_does_not_wait_for_a_reload_that_is_inside_a_long_build():
    with serving(command=STEERED) as server, steering("build"):
        server.process.send_signal(signal.SIGHUP)
        until(Path("building").exists)
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_whatever_a_library_prints_reaches_the_log_as_json():
    with steering("chatter"), serving(command=STEERED, stdout=subprocess.PIPE) as server, server.process.stdout:
        for text in ("from C", "from print", "from note", "from warn"):
            assert server.logged(text)["message"].endswith(text)
        server.process.terminate()
        assert server.process.stdout.read() == ""
    assert all(json.loads(line)["level"] for line in server.lines)


def test_api_keys_cover_every_route_but_health_the_docs_and_the_page():
    env = ON_CPU | {"BPLAT_API_KEY": "first-key second-key", "BPLAT_CORS_ORIGIN": "http://localhost", "BPLAT_NAME": "x"}
    with serving(env=env) as server:
        for path in (
            "/",
            "/page/page.js",
            "/page/sample.jpg",
            "/docs",
            "/docs/swagger-ui.css",
            "/v2/health/live",
            "/v2/health/ready",
            "/ping",
        ):
            assert server.get(path).status_code == 200
        paths = server.get("/openapi.json").json()["paths"]
        assert {"/classify", "/metrics", "/v2/models/{name}/infer"} <= set(paths)
        for path, methods in paths.items():
            if "health" not in path and path != "/ping":
                for method in methods:
                    assert server.client.request(method, path.format(name="x")).status_code == 401
        assert server.post("/preview", content=PICTURE).status_code == 401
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
        assert server.get("/model").json()["platform"] == "pytorch_torchscript"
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
        (["--workers", "0"], "--workers must be"),
        (["--workers", "3", "--model", "absent.onnx"], "no such model file"),
        (["--root-path", "/a b"], "--root-path"),
    ],
)
def test_a_start_up_that_cannot_work_stops_with_one_line(no_gpu, flags, cause):
    done = subprocess.run([*BPLAT, "serve", "--port", "0", *flags], capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert cause in done.stderr and len(done.stderr.splitlines()) == 1


def test_a_port_in_use_is_named(server):
    done = subprocess.run([*BPLAT, "serve", "--port", server.url.rpartition(":")[2]], capture_output=True, text=True)
    assert "already in use" in done.stderr
