import base64
import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from bplat.card import Geometry
from bplat.images.fit import to_input
from bplat.runtime.loaded import LoadedModel
from bplat.serve.http.page import draw_preview
from tests.images import CAT, drawn_png, encode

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
    assert set(reply) - {"ignored"} == {"model", "version", "artifact", "predictions", "unfamiliar"}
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
        ("/classify", {"content": b'{"a":' * 10**4}, 400, "not valid JSON"),
        ("/classify?min_score=nan", {"content": PHOTO}, 400, "min_score"),
        ("/classify?min_score=90", {"content": PHOTO}, 400, "min_score"),
        ("/classify", {"json": {"image": TEXT, "top_k": True}}, 400, "top_k"),
        ("/classify?model=absent", {"content": PHOTO}, 404, "this service has bplat-n-cifar10"),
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
    ids=range(22),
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


@pytest.mark.parametrize(
    ("query", "form"),
    [
        ("top_k=2&threshold=0.99", {"content": PHOTO}),
        ("", {"files": {"file": PHOTO}, "data": {"top_k": "2", "threshold": "0.99"}}),
        ("", {"json": {"image": TEXT, "top_k": 2, "min_score": None, "threshold": 0.99}}),
        ("top_k=2", {"json": {"image": TEXT, "top_k": 7, "threshold": [1]}}),
    ],
    ids=["query", "form", "json", "the query wins"],
)
def test_parameters_may_be_fields_and_unknown_ones_are_listed(server, query, form):
    reply = server.post(f"/classify?{query}", **form).json()
    assert (len(reply["predictions"]), reply["ignored"]) == (2, ["threshold"])
    assert "ignored" not in server.post("/classify?top_k=2", content=PHOTO).json()


@pytest.mark.parametrize("path", ["/classify", "/classify/batch", "/explain"])
def test_min_score_leaves_out_the_predictions_below_it(server, path):
    def predictions(min_score):
        reply = server.post(path, params={"min_score": min_score}, files={"file": drawn_png(1)}).json()
        return reply.get("results", [reply])[0]["predictions"]

    five = predictions(0)
    assert five[1]["score"] > five[2]["score"]
    assert predictions(five[1]["score"]) == five[:2]
    assert predictions(1) == []


def test_each_image_is_marked_unfamiliar_or_not_as_in_python(server, eager):
    files = [PHOTO, *map(drawn_png, range(6))]
    expected = [eager.classify(data).unfamiliar for data in files]
    assert set(expected) == {True, False}
    results = server.post("/classify/batch", files=[("file", data) for data in files]).json()["results"]
    assert [result["unfamiliar"] for result in results] == expected
    for path in ("/classify", "/explain"):
        assert [server.post(path, content=data).json()["unfamiliar"] for data in files] == expected


@pytest.mark.parametrize("path", ["/classify", "/embed", "/explain"])
def test_two_files_are_sent_to_the_batch_route_only_if_it_gives_what_was_asked(server, path):
    reply = server.post(path, files=[("file", PHOTO)] * 2)
    assert reply.status_code == 400
    assert ("/classify/batch" in reply.json()["error"]) == (path == "/classify")


def test_embed_gives_the_features_that_the_classifier_reads(server):
    with LoadedModel(backend="torch", device="cpu", threads=1) as model:
        (expected,) = model.run(to_input(PHOTO, model.card.geometry)[None]).embeddings
    reply = server.post("/embed", files={"file": PHOTO}).json()
    assert list(reply) == ["model", "version", "artifact", "embedding"]
    np.testing.assert_allclose(reply["embedding"], expected, atol=1e-4)


def test_the_preview_is_upright_undistorted_and_small(server):
    pixels = np.zeros((600, 1200, 3), np.uint8)
    pixels[:, :600] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # turns the white left half to the top
    reply = server.post("/preview", content=encode(pixels, "JPEG", exif=exif)).json()
    with Image.open(io.BytesIO(base64.b64decode(reply["image"].removeprefix("data:image/jpeg;base64,")))) as image:
        assert (image.size, reply["view"]) == ((256, 512), [0, 0, 1, 1])
        assert image.getpixel((128, 100)) == (255, 255, 255) and image.getpixel((128, 400)) == (0, 0, 0)
    assert "/preview" not in server.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize(("resize", "view"), [("crop", (0.28125, 0.0625, 0.71875, 0.9375)), ("pad", (0, 0, 1, 1))])
def test_the_preview_leaves_out_what_is_cropped_and_what_is_padded(resize, view):
    assert draw_preview(Image.new("RGB", (200, 100)), Geometry(32, resize))[1] == view


def test_requests_are_counted_and_logged_under_their_id(server):
    labels = {"model": "bplat-n-cifar10", "route": "/classify", "status": "200"}
    before = server.metric("bplat_requests_total", **labels)
    reply = server.post("/classify", content=PHOTO, headers={"x-request-id": "mine-1", "origin": "http://localhost"})
    assert reply.headers["x-request-id"] == "mine-1"
    assert "access-control-allow-origin" not in reply.headers
    assert server.logged("mine-1")["status"] == 200
    assert server.logged("mine-1")["artifact"] == reply.json()["artifact"] == server.get("/model").json()["artifact"]
    assert server.metric("bplat_requests_total", **labels) == before + 1
    assert server.get("/%0Aforged", headers={"x-request-id": 'a"b'}).headers["x-request-id"].isalnum()
    assert server.logged("forged")["message"] == "request"
    assert "forged" not in server.get("/metrics").text


def test_schemathesis_finds_no_server_error(server):
    tool = Path(sys.executable).with_name("schemathesis")
    flags = ["--checks", "not_a_server_error", "--max-examples", "20", "--seed", "0", "--phases", "coverage,fuzzing"]
    done = subprocess.run([tool, "run", f"{server.url}/openapi.json", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
