import json
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from PIL import Image

from bplat.serve.decoder import Budget
from tests.pictures import CAT, drawn_png, encode
from tests.serve.process import serving, until

PICTURE = drawn_png(1)
STEERED = (sys.executable, Path(__file__).with_name("steered.py"), "serve", "--threads", "1")


@pytest.fixture(scope="module")
def tight():
    flags = "--max-body-mib 1 --max-pending-mib 1 --max-pending-images 3 --max-megapixels 4 --decode-mib 8"
    with serving(*flags.split(), "--upload-seconds", 3) as server:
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
    assert "1 MiB" in json.load(refused.value)["error"]


@pytest.mark.parametrize(("uploads", "sent"), [(3, 0), (1, 2**20 - 10)], ids=["images", "bytes"])
def test_uploads_in_flight_fill_the_service_until_they_time_out(tight, uploads, sent):
    with ExitStack() as stack:
        stalled = [stack.enter_context(tight.begin(2**20, bytes(sent))) for _ in range(uploads)]
        until(lambda: tight.metric("bplat_pending") == uploads + sent)
        refused = tight.post("/classify", content=PICTURE)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert tight.get("/v2/health/ready").status_code == 200
        assert all(connection.recv(100).startswith(b"HTTP/1.1 408") for connection in stalled)
    assert tight.post("/classify", content=PICTURE).status_code == 200


def test_expired_and_abandoned_requests_are_not_computed_and_health_still_answers():
    with serving("--deadline-seconds", 3, command=STEERED) as server, ThreadPoolExecutor() as pool:
        Path("hold").touch()
        replies = [pool.submit(server.post, "/classify", content=PICTURE) for _ in range(3)]
        until(lambda: server.metric("bplat_queue_depth") == 2)
        with server.begin(len(PICTURE), PICTURE):
            until(lambda: server.metric("bplat_queue_depth") == 3)
        assert server.logged('"status": 499')
        assert server.get("/v2/health/live").json() == {"live": True}
        assert [reply.result().status_code for reply in replies] == [504] * 3
        Path("hold").unlink()
        assert server.post("/classify", content=PICTURE).status_code == 200
        assert server.metric("bplat_batch_size_sum") == 2  # the one that had begun, and this one


def test_waiting_requests_are_gathered_into_batches():
    with serving(command=STEERED) as server:
        files = [("file", PICTURE)] * 100
        assert len(server.post("/classify/batch", files=files).json()["results"]) == 100
        assert server.metric("bplat_batch_size_count") < server.metric("bplat_batch_size_sum") == 100


def test_a_bad_image_fails_alone_among_its_batch_mates(eager):
    bodies = [PICTURE, PICTURE[:-40], CAT.read_bytes(), b"text", b"{}", PICTURE]
    with serving(command=STEERED) as server, ThreadPoolExecutor(len(bodies) + 1) as pool:
        for _ in range(10):  # batches grow once the model is known to be quick
            server.post("/classify", content=PICTURE)
        Path("hold").touch()
        pool.submit(server.post, "/classify", content=PICTURE)
        until(lambda: server.metric('bplat_stage_seconds_count{stage="decode"}') == 11)
        replies = [pool.submit(server.post, "/classify", content=body) for body in bodies]
        until(lambda: server.metric("bplat_queue_depth") == len(bodies))
        Path("hold").unlink()
        assert [reply.result().status_code for reply in replies] == [200, 400, 200, 415, 400, 200]
        for place in (0, 2, 5):
            best = replies[place].result().json()["predictions"][0]
            assert best["score"] == pytest.approx(eager.classify(bodies[place])[0].score, abs=1e-5)


def test_a_bug_shows_no_detail_and_a_device_fault_ends_the_process():
    with serving(command=STEERED) as server:
        Path("bug").touch()
        reply = server.post("/classify", content=PICTURE)
        assert reply.status_code == 500
        assert "/a/server/path" not in reply.text
        assert "/a/server/path" in server.logged(reply.headers["x-request-id"])["traceback"]
        Path("fault").touch()
        assert server.post("/classify", content=PICTURE).status_code == 503
        assert server.process.wait(30) == 3


def test_decodes_wait_their_turn_for_memory():
    budget, order = Budget(10), []

    def take(amount):
        with budget.holding(amount):
            order.append(amount)

    large, small = (threading.Thread(target=take, args=[amount]) for amount in (10, 1))
    with budget.holding(5):
        large.start()
        until(budget._turn.locked)
        small.start()
        small.join(0.2)
        assert order == []
    large.join(), small.join()
    assert order == [10, 1]
