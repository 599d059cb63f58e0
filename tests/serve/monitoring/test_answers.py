"""What a real service records of its answers: metrics, log lines and unsure images."""

import base64
import os
import resource
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

from bplat import pretrained
from bplat.data.sources import open_dataset
from bplat.images.bundled import drawn_images
from tests.images import CAT, drawn_png
from tests.serve.monitoring.test_metrics import by_label
from tests.serve.page.page_models import variant
from tests.serve.process import ON_CPU, serving, until

NAME = "bplat-n-cifar10"


def kept(folder="kept"):
    return {file.read_bytes(): file.parent.name for file in Path(folder).glob("*/*")}


def infer(server, datatype, shape, data):
    tensor = {"name": "image", "datatype": datatype, "shape": shape, "data": data}
    reply = server.post(f"/v2/models/{NAME}/infer", json={"inputs": [tensor], "outputs": [{"name": "label"}]})
    return reply.json()["outputs"][0]["data"]


def test_every_route_that_classifies_counts_and_keeps_its_images_and_no_other_does():
    files, pixels = [drawn_png(seed) for seed in range(7)], drawn_images([7], 32)
    env = ON_CPU | {"BPLAT_KEEP_UNSURE": "kept", "BPLAT_UNSURE_BELOW": "1", "PROMETHEUS_MULTIPROC_DIR": "absent"}
    with serving("--threads", 1, env=env) as server:
        assert by_label(server.get("/metrics").text, NAME) == dict.fromkeys(server.get("/model").json()["classes"], 0)
        for path in ("/explain", "/explain?view=evidence", "/embed"):
            assert server.post(path, content=drawn_png(9)).status_code == 200
        batch = [("file", ("../../x.png", content)) for content in (files[0], b"damaged", files[1])]
        first, _, second = server.post("/classify/batch", files=batch).json()["results"]
        replies = [first, second, server.post("/classify", content=files[2]).json()]
        replies.append(server.post("/classify", json={"image": base64.b64encode(files[3]).decode()}).json())
        replies.append(server.post("/preview", content=files[4]).json())
        scores = [reply["predictions"][0]["score"] for reply in replies]
        assert server.metric("bplat_top_score_sum", model=NAME) == pytest.approx(sum(scores))
        assert server.metric("bplat_unfamiliar_total", model=NAME) == sum(reply["unfamiliar"] for reply in replies) > 0

        labels = [reply["predictions"][0]["label"] for reply in replies]
        labels += infer(server, "BYTES", [2], [base64.b64encode(content).decode() for content in files[5:]])
        labels += infer(server, "UINT8", list(pixels.shape), pixels.ravel().tolist())
        assert +Counter(by_label(server.get("/metrics").text, NAME)) == Counter(labels)
        until(lambda: server.metric("bplat_unsure_total", model=NAME, result="saved") == len(labels))
    assert kept().items() > dict(zip(files, labels[:-1], strict=True)).items()
    (tensor,) = (file for file in Path("kept").glob("*/*") if file.read_bytes() not in files)
    assert tensor.parent.name == labels[-1] and np.array_equal(np.asarray(Image.open(tensor)), pixels[0])
    assert Counter(sample.label for sample in open_dataset("kept", quiet=True).splits["train"]) == Counter(labels)


def test_the_log_has_a_single_images_answer_even_if_the_caller_was_given_none(server):
    reply = server.post("/classify", content=CAT.read_bytes()).json()
    hidden = server.post("/classify?min_score=1", content=CAT.read_bytes())
    assert hidden.json()["predictions"] == []
    line, best = server.logged(hidden.headers["x-request-id"]), reply["predictions"][0]
    assert (line["label"], line["score"], line["unfamiliar"]) == ("cat", best["score"], reply["unfamiliar"])
    batch = server.post("/classify/batch", files=[("file", CAT.read_bytes())] * 2)
    assert "label" not in server.logged(batch.headers["x-request-id"])


def test_counts_and_kept_images_hold_across_models_workers_a_death_and_a_reload_with_other_classes():
    def ask_twice(model):
        replies = [server.afresh("POST", f"/classify?model={model}", content=CAT.read_bytes()) for _ in range(2)]
        return {server.logged(reply.headers["x-request-id"])["pid"] for reply in replies}

    def metric(name):
        return float(server.afresh("GET", "/metrics").text.partition(f"\n{name} ")[2].split()[0])

    def counted(model):
        return +Counter(by_label(server.afresh("GET", "/metrics").text, model))

    variant(Path("a.onnx"))
    flags = ["--model", "a.onnx", "--model", f"b={pretrained.GRAPH}", "--workers", 2, "--threads", 2]
    env = ON_CPU | {"PROMETHEUS_MULTIPROC_DIR": "absent"}
    with serving(*flags, "--keep-unsure", "kept", "--unsure-below", 1, env=env) as server:
        with FileLock("kept/.lock"):  # as a disk that does not answer
            victim, _ = ask_twice("a")
            ask_twice("b")
        assert counted("a") == counted("b") == {"cat": 2}
        until(lambda: server.afresh("GET", "/metrics").text.count('result="repeat"} 1.0') == 2)
        assert kept("kept/a") == kept("kept/b") and list(kept("kept/a").values()) == ["cat"]
        own_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        assert metric("process_open_fds") < metric("process_max_fds") in own_limit  # not twice it

        seconds, started = [metric("process_cpu_seconds_total")], metric("process_start_time_seconds")
        os.kill(victim, signal.SIGKILL)
        server.logged("a worker ended")
        seconds.append(metric("process_cpu_seconds_total"))
        server.logged("a worker is ready")
        seconds.append(metric("process_cpu_seconds_total"))
        assert 0 < seconds[0] <= seconds[1] < seconds[2] and metric("process_start_time_seconds") == started

        variant(Path("a.onnx"), classes=[f"new {number}" for number in range(10)])
        server.process.send_signal(signal.SIGHUP)
        until(lambda: sum(line["model"] == "a" for line in server.all_logged('"reloaded"')) == 2)
        ask_twice("a")
        assert counted("a") == {"cat": 2, "new 3": 2}
