"""The Open Inference Protocol, through Triton's own client."""

import base64

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st

from bplat.images.drawn import drawn_images
from tests.pictures import drawn_png

NAME = "bplat-n-cifar10"
IMAGES = drawn_images([1, 3, 5], 32)


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as connection:
        yield connection


def tensor(values, datatype, binary=True):
    return [triton.InferInput("image", list(values.shape), datatype).set_data_from_numpy(values, binary)]


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready(NAME, "1")
    assert not client.is_model_ready("another")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata(NAME)
    assert metadata["inputs"] == [{"name": "image", "datatype": "UINT8", "shape": [-1, 32, 32, 3]}]
    assert [metadata["parameters"][key] for key in ("backend", "device", "precision")] == ["onnxruntime", "cpu", "fp32"]


@pytest.mark.parametrize("binary", [True, False])
def test_pixels_in_logits_out(client, eager, binary):
    outputs = None if binary else [triton.InferRequestedOutput("logits", binary_data=False)]
    result = client.infer(NAME, tensor(IMAGES, "UINT8", binary), outputs=outputs, request_id="mine")
    assert result.get_response()["id"] == "mine"
    np.testing.assert_allclose(result.as_numpy("logits"), eager.logits(IMAGES), atol=1e-4)


@pytest.mark.parametrize("binary", [True, False])
def test_files_in_labels_out(client, eager, binary):
    files = [drawn_png(seed, 50) for seed in (1, 3)]
    values = np.array(files if binary else [base64.b64encode(file) for file in files], object)
    outputs = [triton.InferRequestedOutput(name) for name in ("label", "score")]
    outputs.append(triton.InferRequestedOutput("logits", class_count=2))
    result, best = client.infer(NAME, tensor(values, "BYTES", binary), outputs=outputs), map(eager.classify, files)
    for row, (first, second, *_) in enumerate(best):
        assert result.as_numpy("label")[row].decode() == first.label
        assert result.as_numpy("score")[row] == pytest.approx(first.score, abs=1e-5)
        assert result.as_numpy("logits")[row, 1].decode().endswith(f":{second.index}:{second.label}")


@pytest.mark.parametrize(
    ("name", "inputs", "cause"),
    [
        ("another", tensor(IMAGES, "UINT8"), "no such model"),
        (NAME, tensor(IMAGES.astype(np.float32), "FP32"), "must be UINT8"),
        (NAME, tensor(np.array([drawn_png(1), b"x"], object), "BYTES"), "image 1: not an image"),
    ],
)
def test_a_mistake_reaches_the_client_in_words(client, name, inputs, cause):
    with pytest.raises(triton.InferenceServerException, match=cause):
        client.infer(name, inputs)


ANYTHING = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(), st.lists
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from([("UINT8", [1, 32, 32, 3]), ("BYTES", [1]), ("BYTES", [0]), ("BYTES", [10**30])]), ANYTHING)
def test_malformed_data_is_the_callers_error(server, kind, data):
    body = {"inputs": [{"name": "image", "datatype": kind[0], "shape": kind[1], "data": data}]}
    assert server.post(f"/v2/models/{NAME}/infer", json=body).status_code in (400, 413)
