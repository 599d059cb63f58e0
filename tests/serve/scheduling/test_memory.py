"""Small requests that could cost much, sent to a server whose memory is capped. Linux only."""

import re
import resource
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from PIL import Image

from tests.images import drawn_png, encode
from tests.serve.process import STEERED, serving, steering, until

MIB = 2**20
INFER = "/v2/models/bplat-n-cifar10/infer"
TENSOR = b'{"inputs": [{"name": "image", "datatype": "%b", "shape": %b, "data": [%b]}]}'


def blank_png(width, height):
    def chunk(kind, data):
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = width.to_bytes(4) + height.to_bytes(4) + bytes([1, 0, 0, 0, 0])  # one bit a pixel
    rows = zlib.compress(bytes((1 + (width + 7) // 8) * height), 1)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def memory(server, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) * 1024


@contextmanager
def growing_at_most(server, mib):
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # forgets the peak
    before = memory(server, "VmRSS")
    yield
    assert memory(server, "VmHWM") - before < mib * MIB


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("steering")


@pytest.fixture(scope="module")
def capped(folder):
    with serving("--decode-mib", 256, "--deadline-seconds", 300, command=STEERED, cwd=folder) as server:
        server.post("/classify/batch", files=[("file", drawn_png(1))] * 16)  # starts every thread
        cap = memory(server, "VmData") + 400 * MIB
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))
        yield server


@pytest.mark.parametrize("size", [(1, 29_000_000), (29_000_000, 1)], ids=str)
def test_a_thin_image_is_refused_from_its_header(capped, size):
    with growing_at_most(capped, 20):
        assert capped.post("/classify", content=blank_png(*size)).status_code == 413


@pytest.mark.parametrize(
    ("size", "path"),
    [((1, 65_000), "/classify"), ((65_000, 1), "/classify"), ((400, 65_000), "/classify"), ((1, 65_000), "/preview")],
    ids=str,
)
def test_a_thin_image_that_is_accepted_stays_within_the_budget(capped, size, path):
    with growing_at_most(capped, 256):
        assert capped.post(path, content=blank_png(*size)).status_code == 200


@pytest.mark.parametrize(
    ("path", "start", "repeated", "end", "status"),
    [
        ("/classify", b'{"image": [', b"[],", b"[]]}", 413),
        ("/classify", b'{"image": "x"', b',"k":{}', b"}", 413),
        (INFER, *(TENSOR % (b"BYTES", b"[1]", b"|[],|[]")).split(b"|"), 413),
        (INFER, *(TENSOR % (b"UINT8", b"[1,32,32,3]", b"|[1],|1")).split(b"|"), 400),
        (INFER, *(TENSOR % (b"UINT8", b"[4900,32,32,3]", b"|1,|1")).split(b"|"), 413),
    ],
    ids=["lists", "keys", "empty lists", "too many numbers", "too many images"],
)
def test_json_of_millions_of_values_is_refused_without_being_built(capped, path, start, repeated, end, status):
    with growing_at_most(capped, 150):
        assert capped.post(path, content=start + repeated * (29 * MIB // len(repeated)) + end).status_code == status


def test_the_largest_json_tensor_is_answered_without_a_python_object_for_each_number(capped):
    body = TENSOR % (b"UINT8", b"[256,32,32,3]", b",".join([b"[1.0,2.0,3.0]"] * 256 * 32 * 32))
    with growing_at_most(capped, 40):
        assert capped.post(INFER, content=body, timeout=300).json()["outputs"][0]["shape"] == [256, 10]


@pytest.mark.parametrize(
    "data", [blank_png(4000, 4000), encode(Image.new("L", (3000, 3000)), "JPEG")], ids=["png", "jpeg"]
)
def test_a_small_file_that_is_costly_to_decode_holds_up_no_other(capped, folder, data):
    assert len(data) < 2**17
    with ThreadPoolExecutor() as pool:
        with steering(folder / "hold-large-decodes"):
            costly = pool.submit(capped.post, "/classify", content=data)
            until((folder / "decoding").exists)
            assert capped.post("/classify", content=drawn_png(1), timeout=20).status_code == 200
            assert not costly.done()
        assert costly.result().status_code == 200
    (folder / "decoding").unlink()


@pytest.mark.parametrize(("waiting_for", "size"), [("hold", 250_000), ("hold-large-decodes", 500_000)])
def test_callers_who_leave_take_their_bodies_with_them(capped, folder, waiting_for, size):
    body = (drawn_png(1) if waiting_for == "hold" else blank_png(2000, 2000)).ljust(size)
    with steering(folder / waiting_for), growing_at_most(capped, 40):
        for _ in range(12):
            with ExitStack() as stack:
                for _ in range(25):
                    stack.enter_context(capped.begin(size, body))
                until(lambda: capped.metric("bplat_pending_bytes") == 25 * size)
            until(lambda: capped.metric("bplat_pending") == capped.metric("bplat_queue_depth") == 0)
    assert capped.post("/classify", content=drawn_png(1)).status_code == 200


@pytest.mark.parametrize(
    ("path", "form", "status"),
    [
        ("/classify", {"content": bytes(4 * MIB)}, 415),
        ("/classify", {"content": b'{"image": "'.ljust(4 * MIB, b"x")}, 400),
        ("/classify", {"files": [("file", bytes(2 * MIB))] * 2}, 400),
        ("/explain?head=9", {"content": drawn_png(1).ljust(4 * MIB)}, 400),
    ],
    ids=["decoder", "json", "form", "explainer"],
)
def test_a_refusal_from_another_thread_leaves_no_body_for_the_garbage_collector(capped, path, form, status):
    capped.post(path, **form)
    with growing_at_most(capped, 60):
        assert {capped.post(path, **form).status_code for _ in range(30)} == {status}
