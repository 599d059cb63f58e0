import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from PIL import Image

from tests.images import CAT, drawn_png, encode
from tests.serve.process import STEERED, serving, steering, until

PICTURE = drawn_png(1)


@pytest.fixture(scope="module")
def tight():
    flags = "--max-body-mib 1 --max-pending-mib 1 --max-pending-images 3 --max-megapixels 4 --decode-mib 8"
    with serving(*flags.split(), "--upload-seconds", 3, command=STEERED) as server:
        yield server


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        (bytes(2**20 + 1), "1 MiB"),
        ([bytes(2**16)] * 17, "1 MiB"),
        (encode(Image.new("1", (3000, 2000))), "4 megapixels"),
        (encode(Image.new("RGBA", (1500, 1500))), "budget of 8 MiB"),
    ],
    ids=["declared", "chunked", "pixels", "memory"],
)
def test_past_a_limit_comes_a_413_that_names_it(tight, content, limit):
    reply = tight.post("/classify", content=content)
    assert reply.status_code == 413
    assert limit in reply.json()["error"]


def test_a_refusal_comes_before_the_body_and_reaches_a_client_that_sends_it_anyway(tight):
    with tight.begin(10**9) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as refused:
        opener.open(f"{tight.url}/classify", bytes(2 * 2**20))
    with refused.value as reply:
        assert "1 MiB" in json.load(reply)["error"]


def test_the_bytes_of_an_upload_fill_the_service_until_it_times_out(tight):
    with tight.begin(2**20, bytes(2**20 - 10)) as stalled:
        until(lambda: tight.metric("bplat_pending_bytes") == 2**20 - 10)
        refused = tight.post("/classify", content=PICTURE)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert tight.get("/v2/health/ready").status_code == 200
        assert stalled.recv(100).startswith(b"HTTP/1.1 408")
    assert tight.post("/classify", content=PICTURE).status_code == 200


def test_stalled_uploads_take_no_place_from_an_image_that_has_arrived(tight):
    with ExitStack() as stack:
        for sent in [b""] * 10 + [b"x"] * 10:
            stack.enter_context(tight.begin(100, sent))
        until(lambda: tight.metric("bplat_pending_bytes") == 10)
        assert tight.post("/classify/batch", files=[("file", PICTURE)] * 3).status_code == 200
    until(lambda: tight.metric("bplat_pending") == 0)


def test_expired_and_abandoned_requests_are_not_computed_and_health_still_answers():
    with serving("--deadline-seconds", 3, command=STEERED) as server, ThreadPoolExecutor() as pool:
        Path("hold").touch()
        replies = [pool.submit(server.post, "/classify", content=PICTURE)]
        until(lambda: server.metric("bplat_stage_seconds_count", stage="queue") == 1)  # or the three may share a batch
        replies += [pool.submit(server.post, "/classify", content=PICTURE) for _ in range(2)]
        until(lambda: server.metric("bplat_queue_depth") == 2)
        with server.begin(len(PICTURE), PICTURE):
            until(lambda: server.metric("bplat_queue_depth") == 3)
        assert server.logged('"status": 499')
        assert server.get("/v2/health/live").json() == {"live": True}
        assert [reply.result().status_code for reply in replies] == [504] * 3
        Path("hold").unlink()
        assert server.post("/classify", content=PICTURE).status_code == 200
        assert server.metric("bplat_batch_size_sum") == 2  # the one that had begun, and this one


def test_waiting_requests_are_gathered_into_batches_where_a_bad_image_fails_alone(eager):
    bodies = [PICTURE, PICTURE[:-40], CAT.read_bytes(), b"text", drawn_png(2), PICTURE]
    with serving(command=STEERED) as server, ThreadPoolExecutor(len(bodies) + 1) as pool:
        with steering("hold"):
            pool.submit(server.post, "/classify", content=PICTURE)
            until(lambda: server.metric("bplat_stage_seconds_count", stage="queue") == 1)
            replies = [pool.submit(server.post, "/classify", content=body) for body in bodies]
            until(lambda: server.metric("bplat_queue_depth") == 4)  # the bad images never reach it
        assert [reply.result().status_code for reply in replies] == [200, 400, 200, 415, 200, 200]
        assert server.metric("bplat_batch_size_sum") == 1 + 4
        assert server.metric("bplat_batch_size_count") == 1 + 1
        for place in (0, 2, 4, 5):
            best = replies[place].result().json()["predictions"][0]
            assert best["score"] == pytest.approx(eager.classify(bodies[place])[0].score, abs=1e-5)


def test_the_first_request_is_not_dropped_on_a_guess_that_its_images_are_slow():
    with serving("--threads", 1, "--deadline-seconds", 0.12) as server:
        reply = server.post("/classify/batch", files=[("file", PICTURE)] * 2)
        # On a busy machine the deadline may really pass.
        assert reply.status_code == 200 or server.logged(reply.headers["x-request-id"])["ms"] > 60


def test_a_bug_shows_no_detail_a_lack_of_memory_fails_one_request_and_a_device_fault_ends_the_process():
    with serving(command=STEERED) as server:
        with steering("bug"):
            reply = server.post("/classify", content=PICTURE)
        assert reply.status_code == 500
        assert "/a/server/path" not in reply.text
        assert "/a/server/path" in server.logged(reply.headers["x-request-id"])["traceback"]
        with steering("no-memory"):
            assert server.post("/classify", content=PICTURE).status_code == 503
        assert server.post("/classify", content=PICTURE).status_code == 200
        with steering("fault"):
            assert server.post("/classify", content=PICTURE).status_code == 503
        assert server.process.wait(30) == 3
