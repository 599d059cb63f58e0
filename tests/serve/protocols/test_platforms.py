"""Starting as a hosting platform starts a container: its folder, its variables, its probes and its routes."""

import base64
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from bplat.errors import BplatError
from bplat.serve.platforms import choose_ports, platform_model
from bplat.serve.settings import ModelSource
from tests.images import ROOT, drawn_png
from tests.serve.process import BPLAT, STEERED, free_port, starting, until

NAME, IMAGE = "bplat-n-cifar10", drawn_png(1)
TEXT = base64.b64encode(IMAGE).decode()


def lay_out(*entries):
    """A file, a `folder/`, or a `link -> target`."""
    for entry in entries:
        name, _, target = entry.partition(" -> ")
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if target:
            Path(name).symlink_to(target)
        else:
            Path(name).mkdir() if name.endswith("/") else Path(name).touch()


@pytest.mark.parametrize(
    ("entries", "found"),
    [
        (["m/a.onnx", "m/README.md", "m/._a.onnx", "m/lost+found/b.onnx"], "a.onnx"),
        (["m/cats/1/model.plan", "m/cats/1/model.plan.json", "m/cats/up -> .."], "cats/1/model.plan"),
        (["m/..2026/a.onnx", "m/..data -> ..2026", "m/a.onnx -> ..data/a.onnx"], "a.onnx"),
        (["blobs/0a1b", "m/a.safetensors -> ../blobs/0a1b"], "a.safetensors"),
        (["real/v2/a.onnx", "real/current -> v2", "m -> real"], "current/a.onnx"),
    ],
    ids=["clutter", "triton", "kubernetes", "hub", "links"],
)
def test_a_folder_stands_for_its_one_model(entries, found):
    lay_out(*entries)
    assert ModelSource(Path("m")).file() == Path("m", found)


@pytest.fixture
def container(monkeypatch):
    def start(*folders, **variables):
        lay_out(*(f"{folder}/" for folder in folders))
        for name, value in ({"BPLAT_CONTAINER_ROOT": "."} | variables).items():
            monkeypatch.setenv(name, value)

    return start


@pytest.mark.parametrize(
    ("folders", "variables", "ports", "model"),
    [
        ([], {}, (8000, None), None),
        (["opt/ml/model"], {}, (8080, None), "opt/ml/model"),
        (["opt/ml/model"], {"SAGEMAKER_BIND_TO_PORT": "9001"}, (9001, None), "opt/ml/model"),
        ([], {"AIP_HTTP_PORT": "7080", "AIP_STORAGE_URI": ""}, (7080, None), None),
        ([], {"AIP_HTTP_PORT": "8080", "AIP_STORAGE_URI": "local"}, (8080, None), "local"),
        (["mnt/models"], {"STORAGE_URI": "s3://bucket/model"}, (8080, 8081), "mnt/models"),
        (["mnt/models"], {"PORT": "8081"}, (8080, 8081), "mnt/models"),
        (["mnt/models"], {"PORT": "9000"}, (9000, 8081), "mnt/models"),
        (["repository"], {}, (8000, None), "repository"),
        (["mnt/models"], {"BPLAT_CONTAINER_ROOT": "", "PORT": "1", "STORAGE_URI": "s3://x"}, (8000, None), None),
    ],
)
def test_the_platform_decides_the_ports_and_the_model(container, folders, variables, ports, model):
    container(*folders, **variables)
    assert choose_ports(None, None, False) == choose_ports("tcp://127.0.0.1:80", None, False) == ports
    assert choose_ports("5", "6", False) == (5, 6)
    assert platform_model() == (model and Path(model))


def test_a_named_model_under_kserves_folder_keeps_the_usual_port(container):
    container("mnt/models")
    assert choose_ports(None, None, True) == (8000, None)


@pytest.mark.parametrize(
    ("folders", "variables", "cause"),
    [
        (["opt/ml/model"], {"AIP_STORAGE_URI": "gs://bucket/model"}, "AIP_STORAGE_URI is gs://bucket/model"),
        ([], {"STORAGE_URI": "s3://bucket/model"}, "no remote storage"),
        ([], {"SAGEMAKER_MULTI_MODEL": "true"}, "multi-model"),
        (["mnt/models", "repository"], {}, "both"),
    ],
)
def test_a_model_that_cannot_be_reached_or_told_is_refused(container, folders, variables, cause):
    container(*folders, **variables)
    with pytest.raises(BplatError, match=cause):
        platform_model()


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (["opt/ml/model/model.tar.gz"], "holds no model"),
        (["repository/a.onnx", "repository/old/b.onnx"], "several models (a.onnx, old/b.onnx)"),
        (["mnt/models -> gone"], "no such model file"),
    ],
)
def test_the_bundled_model_never_stands_in_for_a_mounted_one(container, entries, cause):
    container()
    lay_out(*entries)
    done = subprocess.run([*BPLAT, "serve", "--port", "0", "--grpc-port", "0"], capture_output=True, text=True)
    assert done.returncode == 1 and cause in done.stderr and len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("workers", [1, 2])
def test_on_vertex_it_is_live_at_once_and_ready_when_the_mounted_model_is(container, tiny_graph, workers):
    def status(path):
        with suppress(httpx.TransportError):
            return client.get(path).status_code

    route, port = "/v1/models/123", free_port()
    container("repository", AIP_HTTP_PORT=str(port), AIP_HEALTH_ROUTE=route, AIP_PREDICT_ROUTE=f"{route}:predict")
    shutil.copy(tiny_graph, "repository")
    Path("hold-loads").touch()
    with (
        starting("--workers", workers, "--api-key", "secret", command=STEERED, port=()) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        assert until(lambda: status("/v2/health/live")) == 200
        assert [status(path) for path in (route, "/ping", "/v2/health/ready")] == [503] * 3
        assert client.post(f"{route}:predict").status_code == 401
        client.headers["x-api-key"] = "secret"
        assert "still loading" in client.post("/classify", content=IMAGE).json()["error"]
        assert [status(path) for path in ("/model", "/models", "/v1/models")] == [503] * 3
        Path("hold-loads").unlink()
        until(lambda: status(route) == 200)
        assert server.logged("ready on")["trained"] is False
        (answer,) = client.post(f"{route}:predict", json={"instances": [TEXT]}).json()["predictions"]
        assert answer["predictions"] == client.post("/classify", content=IMAGE).json()["predictions"]
        assert subprocess.run([sys.executable, "-m", "bplat.serve.probe"]).returncode == 0


def test_sagemakers_routes_are_ready_and_classify(server):
    assert server.get("/ping").status_code == 200
    for form in ({"content": IMAGE}, {"json": {"image": TEXT, "top_k": 1}}, {"content": b"text"}):
        invoked, classified = server.post("/invocations", **form), server.post("/classify", **form)
        assert (invoked.status_code, invoked.json()) == (classified.status_code, classified.json())


def test_each_instance_gets_what_a_file_of_a_batch_gets_and_a_bad_one_fails_alone(server):
    sound = [TEXT, {"b64": TEXT}, {"image": TEXT}, {"image": {"b64": TEXT}, "key": 7}]
    bad = {"not valid base64": "%", "not an image": "dGV4dA==", "an instance is": [1], "no URLs": "http://localhost/"}
    body = {"instances": [*bad.values(), *sound], "parameters": {"top_k": 2}}
    reply = server.post(f"/v1/models/{NAME}:predict", json=body).json()
    assert list(reply) == ["predictions"] and len(reply["predictions"]) == 8
    assert all(cause in entry["error"] for cause, entry in zip(bad, reply["predictions"], strict=False))
    (expected,) = server.post("/classify/batch?top_k=2", files={"file": IMAGE}).json()["results"]
    for entry in reply["predictions"][4:]:
        assert list(entry) == list(expected)
        assert entry["predictions"] == [pytest.approx(each, abs=1e-5) for each in expected["predictions"]]


@pytest.mark.parametrize(
    ("name", "body", "status"),
    [
        (NAME, {"instances": [TEXT], "parameters": None}, 200),
        (NAME, {"instances": []}, 400),
        (NAME, [TEXT], 400),
        (NAME, {"instances": [TEXT], "parameters": {"top_k": 0}}, 400),
        (NAME, {"instances": [""] * 257}, 413),
        ("another", {"instances": [TEXT]}, 404),
    ],
)
def test_kserves_v1_requests(server, name, body, status):
    assert server.post(f"/v1/models/{name}:predict", json=body).status_code == status
    assert server.get(f"/v1/models/{name}").status_code == (200 if name == NAME else 404)


BOTH_FAMILIES = """
import socket, sys, urllib.request
from tests.serve.process import serving
with serving("--host", "::", "--grpc-port", 0, "--threads", 1) as server:
    for host in sys.argv[1:]:
        url = f"http://[{host}]" if ":" in host else f"http://{host}"
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}:{server.address[1]}/ping")
        socket.create_connection((host, server.logged("ready on")["grpc_port"]))
"""


@pytest.mark.parametrize(
    ("setting", "hosts"), [("bindv6only", ["127.0.0.1", "::1"]), ("conf/all/disable_ipv6", ["127.0.0.1"])]
)
def test_every_address_means_both_families_where_there_are_both(setting, hosts):
    prepare = f"ip link set lo up && echo 1 > /proc/sys/net/ipv6/{setting}"
    isolated = ("unshare", "--map-root-user", "--net", "sh", "-c")
    if not shutil.which("unshare") or subprocess.run([*isolated, prepare], capture_output=True).returncode:
        pytest.skip("needs a network namespace with IPv6")
    command = [*isolated, f'{prepare} && exec "$@"', "sh", sys.executable, "-c", BOTH_FAMILIES, *hosts]
    subprocess.run(command, check=True, cwd=ROOT)
