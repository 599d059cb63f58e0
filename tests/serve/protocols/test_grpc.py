"""gRPC, through Triton's own client. Only the server's process imports our messages, which would clash with it."""

import json
import queue
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from bplat import pretrained
from bplat.images.bundled import drawn_images
from tests.images import drawn_png
from tests.serve.process import STEERED, free_port, serving, starting, steering, until

NAME, INFER = "bplat-n-cifar10", "/inference.GRPCInferenceService/ModelInfer"
PIXELS, FILES = drawn_images([1, 3], 32), [drawn_png(1, 50), drawn_png(3, 50)]
KEY = {"authorization": "Bearer secret"}
OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]  # each has its own connection
MIB = 2**20


def address(server):
    return f"127.0.0.1:{server.logged('ready on')['grpc_port']}"


def tensor(values, datatype):
    return [triton.InferInput("image", list(values.shape), datatype).set_data_from_numpy(values)]


def message(datatype="BYTES", shape=(1,), name=NAME, raw=(), **contents):
    image = {"name": "image", "datatype": datatype, "shape": shape, "contents": contents}
    return ModelInferRequest(model_name=name, inputs=[image], raw_input_contents=raw).SerializeToString()


ONE = message(bytes_contents=FILES[:1])


def infer(target, body=ONE, headers=KEY, **options):
    """On a connection of its own."""
    with grpc.insecure_channel(target, OPTIONS) as channel:
        reply = channel.unary_unary(INFER)(body, metadata=list(headers.items()), wait_for_ready=True, **options)
    return triton.InferResult(ModelInferResponse.FromString(reply))


def refusal(*arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        infer(*arguments, **options)
    return raised.value.code().name, raised.value.details()


def peak_memory(server):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("grpc")


@pytest.fixture(scope="module")
def server(folder, tiny_graph):
    flags = "--grpc-port 0 --api-key secret --max-body-mib 4 --max-pending-mib 8 --max-pending-images 4"
    models = ["--model", pretrained.GRAPH, "--model", f"tiny={tiny_graph}"]
    with serving(*flags.split(), *models, command=STEERED, cwd=folder) as running:
        running.client.headers.update(KEY)
        yield running


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(address(server), channel_args=OPTIONS) as connection:
        yield connection


def test_health_needs_no_key_and_metadata_is_what_http_gives(server, client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready(NAME, "1", KEY)
    assert not client.is_model_ready("another", headers=KEY) and not client.is_model_ready(NAME, "2", KEY)
    assert client.get_server_metadata(KEY).name == "bplat"
    described, expected = client.get_model_metadata("tiny", headers=KEY), server.get("/v2/models/tiny").json()
    for side in ("inputs", "outputs"):
        tensors = [{"name": t.name, "datatype": t.datatype, "shape": list(t.shape)} for t in getattr(described, side)]
        assert tensors == expected[side]
    with pytest.raises(triton.InferenceServerException, match="UNAUTHENTICATED"):
        client.get_model_metadata(NAME)
    with grpc.insecure_channel(address(server), OPTIONS) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"  # SERVING


def test_pixels_raw_or_typed_get_every_output(server, client, eager):
    raw = client.infer(NAME, tensor(PIXELS, "UINT8"), request_id="mine", headers=KEY)
    typed = infer(address(server), message("UINT8", PIXELS.shape, uint_contents=PIXELS.ravel().tolist()))
    assert raw.get_response().id == "mine"
    for result in (raw, typed):
        assert [output.name for output in result.get_response().outputs] == ["logits", "label", "score", "embedding"]
        np.testing.assert_allclose(result.as_numpy("logits"), eager.logits(PIXELS), atol=1e-4)


def test_files_raw_or_typed_get_the_answers_that_http_gives(server, client):
    outputs = [triton.InferRequestedOutput(name) for name in ("label", "score", "embedding")]
    outputs.append(triton.InferRequestedOutput("logits", class_count=2))
    raw = client.infer(NAME, tensor(np.array(FILES, object), "BYTES"), outputs=outputs, headers=KEY)
    typed = infer(address(server), message(shape=(2, 1), bytes_contents=FILES))
    for row, file in enumerate(FILES):
        first, second, *_ = server.post("/classify", content=file).json()["predictions"]
        assert raw.as_numpy("logits")[row, 1].decode().endswith(f":{second['index']}:{second['label']}")
        for result in (raw, typed):
            assert result.as_numpy("label")[row].decode() == first["label"]
            assert result.as_numpy("score")[row] == pytest.approx(first["score"], abs=1e-5)
            embedding = server.post("/embed", content=file).json()["embedding"]
            np.testing.assert_allclose(result.as_numpy("embedding")[row], embedding, atol=1e-4)


def test_a_call_is_counted_and_logged_as_a_request_is(server):
    before = server.metric("bplat_requests_total", model="tiny", route=INFER, status="200")
    trace = f"00-{'ab' * 16}-{'cd' * 8}-01"
    headers = KEY | {"x-request-id": "counted", "traceparent": trace}
    result = infer(address(server), message(name="tiny", bytes_contents=FILES[:1]), headers)
    line = server.logged('"counted"')
    assert (line["model"], line["status"], line["traceparent"]) == ("tiny", 200, trace)
    assert line["label"] == result.as_numpy("label")[0].decode()
    assert server.metric("bplat_requests_total", model="tiny", route=INFER, status="200") == before + 1


MISTAKES = {
    "no such model": (message(name="another", bytes_contents=FILES[:1]), "NOT_FOUND"),
    "image 1: not an image": (message(shape=[2], bytes_contents=[FILES[0], b"x"]), "INVALID_ARGUMENT"),
    "needs 2 files": (message(shape=[2], bytes_contents=FILES[:1]), "INVALID_ARGUMENT"),
    "after its length": (message(raw=FILES[:1]), "INVALID_ARGUMENT"),
    "give the image once": (message(raw=[b""], bytes_contents=FILES[:1]), "INVALID_ARGUMENT"),
    "from 0 to 255": (message("UINT8", [1, 32, 32, 3], uint_contents=[256] * 3072), "INVALID_ARGUMENT"),
    "must be UINT8": (message("FP32", [1, 32, 32, 3]), "INVALID_ARGUMENT"),
    "the batch is empty": (message(shape=[-1]), "INVALID_ARGUMENT"),
    "not a ModelInferRequest": (b"\xff" * 200_000, "INVALID_ARGUMENT"),
    "limit of 4 images": (message(shape=[5], bytes_contents=FILES[:1] * 5), "RESOURCE_EXHAUSTED"),
    "limit of 50000 fields": (message(bytes_contents=[b""] * 10**5), "RESOURCE_EXHAUSTED"),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_gets_its_status_code_and_its_cause(server, cause):
    body, expected = MISTAKES[cause]
    code, details = refusal(address(server), body)
    assert code == expected and cause in details


def test_a_wrong_key_and_the_services_own_failures_get_their_codes(server, folder):
    assert refusal(address(server), headers={"x-api-key": "wrong"})[0] == "UNAUTHENTICATED"
    with steering(folder / "no-memory"):
        assert refusal(address(server))[0] == "UNAVAILABLE"
    with steering(folder / "bug"):
        code, details = refusal(address(server))
    assert code == "INTERNAL" and "/a/server/path" not in details


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_an_oversized_message_is_refused_before_it_is_held(server, compression):
    before = peak_memory(server)
    assert refusal(address(server), bytes(120 * MIB), compression=compression)[0] == "RESOURCE_EXHAUSTED"
    assert peak_memory(server) < before + 40 * MIB
    assert infer(address(server), message(bytes_contents=[FILES[0].ljust(3 * MIB)])).as_numpy("label").size == 1


@pytest.mark.parametrize("file", [b"text", FILES[0]], ids=["refused", "answered"])
def test_a_call_leaves_no_message_for_the_garbage_collector(server, file):
    body, before = message(bytes_contents=[file.ljust(3 * MIB)]), peak_memory(server)
    for _ in range(40):
        with suppress(grpc.RpcError):
            infer(address(server), body)
    assert peak_memory(server) < before + 80 * MIB


@contextmanager
def stalling(target, after_bytes):
    """The address of a relay that passes on only so many bytes of each connection."""

    def relay(source, sink, left):
        with suppress(OSError):
            while left and (chunk := source.recv(min(left, MIB))):
                sink.sendall(chunk)
                left -= len(chunk)

    def shut_down(connection):
        with suppress(OSError):  # the other end may have reset it
            connection.shutdown(socket.SHUT_RDWR)

    host, port = target.split(":")
    with ThreadPoolExecutor(3) as pool, socket.create_server((host, 0)) as listener, ExitStack() as stack:
        outer = socket.create_connection((host, int(port)))

        def connect():
            inner = listener.accept()[0]
            for each in (inner, outer):
                stack.enter_context(each)
                stack.callback(shut_down, each)
            pool.submit(relay, outer, inner, 2**40)
            relay(inner, outer, after_bytes)

        pool.submit(connect)
        yield f"{host}:{listener.getsockname()[1]}"


def test_messages_that_are_still_arriving_are_held_to_the_limit_of_pending_bytes(server):
    with ExitStack() as stack:
        calls = []
        for _ in range(16):
            relay = stack.enter_context(stalling(address(server), 3 * MIB))
            channel = stack.enter_context(grpc.insecure_channel(relay, OPTIONS))
            calls.append(channel.unary_unary(INFER).future(bytes(4 * MIB), metadata=list(KEY.items())))
        assert until(lambda: server.metric("bplat_requests_total", route=INFER, status="429"), 25)
        assert until(lambda: [call for call in calls if call.done()])[0].code().name == "RESOURCE_EXHAUSTED"
        assert infer(address(server)).as_numpy("label").size == 1


def test_the_callers_deadline_takes_its_image_from_the_queue_and_the_limits_are_shared_with_http(server, folder):
    def computed():
        return server.metric("bplat_batch_size_sum", model=NAME)

    before, refused = computed(), server.metric("bplat_requests_total", status="429")
    with ThreadPoolExecutor() as pool, steering(folder / "hold"):
        taken = server.metric("bplat_stage_seconds_count", stage="queue")
        first = pool.submit(server.post, "/classify", content=FILES[0])
        until(lambda: server.metric("bplat_stage_seconds_count", stage="queue") > taken)
        assert refusal(address(server), headers=KEY | {"x-request-id": "late"}, timeout=2)[0] == "DEADLINE_EXCEEDED"
        assert server.logged('"late"')["status"] == 504
        assert server.metric("bplat_pending_images") == 1
        assert refusal(address(server), message(shape=[4], bytes_contents=FILES * 2))[0] == "RESOURCE_EXHAUSTED"
        assert server.metric("bplat_requests_total", status="429") == refused + 1
    assert first.result().status_code == 200 and computed() == before + 1


@pytest.mark.parametrize("workers", [1, 2])
def test_from_loading_to_draining(workers):
    def answers():
        with triton.InferenceServerClient(target, channel_args=OPTIONS) as client, suppress(Exception):
            return client.is_server_live(), client.is_server_ready()

    def worker_that_answers():
        name = f"call-{time.monotonic_ns()}"
        infer(target, headers={"x-request-id": name})
        return server.logged(name).get("worker")

    target = f"127.0.0.1:{(port := free_port())}"
    Path("hold-loads").touch()
    with starting("--grpc-port", port, "--workers", workers, "--drain-seconds", 2, command=STEERED) as server:
        assert until(answers) == (True, False)
        assert refusal(target) == ("UNAVAILABLE", "the model is still loading: try again shortly")
        Path("hold-loads").unlink()
        server.logged("ready on")
        seen = set()
        until(lambda: seen.add(worker_that_answers()) or len(seen) == workers)

        with grpc.insecure_channel(target, OPTIONS) as channel:
            late = queue.SimpleQueue()
            accepted = channel.stream_unary(INFER).future(iter(late.get, None))
            channel.unary_unary(INFER)(ONE)  # on the same connection, so the other call has arrived
            server.process.terminate()
            until(lambda: answers() == (True, False))
            until(lambda: answers() is None)
            late.put(ONE)
            late.put(None)
            assert ModelInferResponse.FromString(accepted.result()).model_name == NAME
        assert server.process.wait(30) == 0
    assert all(json.loads(line)["level"] == "info" for line in server.lines)


def test_a_port_that_another_service_has_for_grpc_is_not_shared(server):
    with starting("--grpc-port", address(server).partition(":")[2]) as second:
        assert second.process.wait(60) == 1
    assert "already in use" in second.lines[-1]
