import base64
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.pictures import CAT, drawn_png

PHOTO = CAT.read_bytes()
TEXT = base64.b64encode(PHOTO).decode()


def scores(predictions):
    return np.array([p["score"] for p in sorted(predictions, key=lambda p: p["index"])])


def eager_scores(eager, data):
    return scores([vars(p) for p in eager.classify(data, 10)])


@pytest.mark.parametrize(
    "form",
    [
        {"files": {"file": ("cat.txt", PHOTO, "text/plain")}, "data": {"note": "x"}},
        {"files": {"file": (None, PHOTO)}},
        {"content": PHOTO},
        {"content": PHOTO, "headers": {"content-type": "application/json"}},
        {"content": [PHOTO[:100], PHOTO[100:]]},
        {"json": {"image": TEXT}},
        {"json": {"image": "data:image/png;base64," + base64.encodebytes(PHOTO).decode()}},
        {"content": "\ufeff" + json.dumps({"image": base64.urlsafe_b64encode(PHOTO).decode().rstrip("=")})},
    ],
    ids=range(8),
)
def test_every_request_form_gets_eagers_answer(server, eager, form):
    reply = server.post("/classify?top_k=99", **form).json()
    assert set(reply) == {"model", "version", "predictions"}
    assert (reply["model"], reply["version"]) == (eager.card.name, eager.card.version)
    assert [p["label"] for p in reply["predictions"]] == [p.label for p in eager.classify(PHOTO, 10)]
    np.testing.assert_allclose(scores(reply["predictions"]), eager_scores(eager, PHOTO), atol=1e-5)


@pytest.mark.parametrize(
    ("path", "form", "status", "cause"),
    [
        ("/classify", {}, 400, "empty"),
        ("/classify", {"content": b"hello"}, 415, "accepted format"),
        ("/classify", {"content": PHOTO[:3000]}, 400, "truncated"),
        ("/classify?top_k=0", {"content": PHOTO}, 400, "top_k"),
        ("/classify?top_k=many", {"content": PHOTO}, 400, "top_k"),
        ("/classify", {"content": b'{"image": '}, 400, "not valid JSON"),
        ("/classify", {"content": b'{"a":' * 10**5}, 400, "not valid JSON"),
        ("/classify", {"json": {"image": 3}}, 400, "expected JSON"),
        ("/classify", {"json": {"image": "é!"}}, 400, "base64"),
        ("/classify", {"json": {"image": "http://localhost/cat.jpg"}}, 400, "fetches no URLs"),
        ("/classify", {"files": {"image": PHOTO}}, 400, "it has: image"),
        ("/classify", {"files": [("file", PHOTO)] * 2}, 400, "/classify/batch"),
        ("/classify", {"content": b"--b\r\nContent-Disposition: form-data; name=file\r\n\r\nxx"}, 400, "cut short"),
        ("/classify/batch", {"content": PHOTO}, 400, "multipart"),
        ("/classify/batch", {"files": [("file", b"x")] * 257}, 413, "256 files"),
        ("/explain?head=2", {"content": PHOTO}, 400, "from 0 to 1"),
        ("/explain?query=nan,0", {"content": PHOTO}, 400, "two fractions"),
        ("/absent", {}, 404, "/docs"),
    ],
    ids=range(18),
)
def test_a_bad_request_gets_a_clear_error_and_the_service_goes_on(server, path, form, status, cause):
    reply = server.post(path, **form)
    assert reply.status_code == status
    assert list(reply.json()) == ["error"] and cause in reply.json()["error"]
    assert server.post("/classify", content=PHOTO).status_code == 200
    assert server.metric("bplat_pending") == 0


def test_under_concurrency_each_caller_gets_the_answer_to_their_own_image(server, eager):
    files = [drawn_png(seed)[: 60 if seed % 10 == 0 else None] for seed in range(120)]
    with ThreadPoolExecutor(32) as pool:
        replies = list(pool.map(lambda data: server.post("/classify?top_k=10", content=data), files))
    assert [reply.status_code for reply in replies] == [400 if seed % 10 == 0 else 200 for seed in range(120)]
    good = [(data, reply.json()) for data, reply in zip(files, replies, strict=True) if reply.is_success]
    expected = np.stack([eager_scores(eager, data) for data, _ in good])
    distances = np.stack([abs(expected - scores(reply["predictions"])).max(1) for _, reply in good])
    assert distances.argmin(1).tolist() == list(range(len(good)))
    assert np.median(distances.diagonal()) <= 1e-5


def test_a_batch_answers_for_each_file_in_order(server, eager):
    files = {"a é.png": drawn_png(1), "bad.png": b"nonsense", "empty": b"", "c.png": drawn_png(3)}
    results = server.post("/classify/batch?top_k=10", files=[("file", pair) for pair in files.items()]).json()[
        "results"
    ]
    assert [result["filename"] for result in results] == list(files)
    assert "accepted format" in results[1]["error"] and "empty" in results[2]["error"]
    for result in (results[0], results[3]):
        expected = eager_scores(eager, files[result["filename"]])
        np.testing.assert_allclose(scores(result["predictions"]), expected, atol=1e-5)


def test_explain_gives_the_same_predictions_with_the_maps(server):
    reply = server.post("/explain?query=1,0&head=1", content=PHOTO).json()
    plain = server.post("/classify", content=PHOTO).json()
    np.testing.assert_allclose(scores(reply["predictions"]), scores(plain["predictions"]), atol=1e-5)
    assert [reply["maps"][key] for key in ("layer", "head", "token")] == [4, 1, 7]


def test_requests_are_counted_and_logged_under_their_id(server):
    counter = 'bplat_requests_total{route="/classify",status="200"}'
    before = server.metric(counter)
    reply = server.post("/classify", content=PHOTO, headers={"x-request-id": "mine-1", "origin": "http://localhost"})
    assert reply.headers["x-request-id"] == "mine-1"
    assert "access-control-allow-origin" not in reply.headers
    assert server.logged("mine-1")["status"] == 200
    assert server.metric(counter) == before + 1
    assert server.get("/%0Aforged", headers={"x-request-id": 'a"b'}).headers["x-request-id"].isalnum()
    assert server.logged("forged")["message"] == "request"
    assert "forged" not in server.get("/metrics").text


def test_schemathesis_finds_no_server_error(server):
    tool = Path(sys.executable).with_name("schemathesis")
    flags = ["--checks", "not_a_server_error", "--max-examples", "20", "--seed", "0", "--phases", "coverage,fuzzing"]
    done = subprocess.run([tool, "run", f"{server.url}/openapi.json", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
