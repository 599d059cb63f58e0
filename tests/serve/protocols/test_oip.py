"""The Open Inference Protocol, through Triton's own client."""

import base64
import json

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st

from bplat.images.bundled import drawn_images
from bplat.serve.errors import Refusal
from bplat.serve.oip.codec import read_request
from tests.images import drawn_png, encode

NAME = "bplat-n-cifar10"
IMAGES = drawn_images([1, 3, 5], 32)
GIF = encode(IMAGES[0], "GIF")
HUGE_GIF = GIF[:6] + (12_000).to_bytes(2, "little") * 2 + GIF[10:]  # by its header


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


def test_the_config_is_what_tritons_image_client_reads(client):
    config = client.get_model_config(NAME)
    assert config == client.get_model_config(NAME, "1")
    assert config["input"] == [
        {"name": "image", "data_type": "TYPE_UINT8", "dims": [32, 32, 3], "format": "FORMAT_NHWC"}
    ]
    assert (config["max_batch_size"], config["output"][0]["dims"]) == (256, [10])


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


def test_with_no_outputs_named_all_come_back_and_null_stands_for_absent(server):
    files = [drawn_png(seed) for seed in (1, 3)]
    data = [base64.b64encode(file).decode() for file in files]
    image = {"name": "image", "datatype": "BYTES", "shape": [2], "data": data, "parameters": None}
    body = {"id": None, "parameters": None, "outputs": None, "inputs": [image]}
    outputs = {each["name"]: each for each in server.post(f"/v2/models/{NAME}/infer", json=body).json()["outputs"]}
    offered = [each["name"] for each in server.get(f"/v2/models/{NAME}").json()["outputs"]]
    assert list(outputs) == offered == ["logits", "label", "score", "embedding"]
    expected = [server.post("/embed", content=file).json()["embedding"] for file in files]
    embeddings = np.reshape(outputs["embedding"]["data"], outputs["embedding"]["shape"])
    np.testing.assert_allclose(embeddings, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "inputs", "status", "cause"),
    [
        ("another", tensor(IMAGES, "UINT8"), 404, "no such model"),
        (NAME, tensor(IMAGES.astype(np.float32), "FP32"), 400, "must be UINT8"),
        (NAME, tensor(np.array([drawn_png(1), b"x"], object), "BYTES"), 415, "image 1: not an image"),
        (NAME, tensor(np.array([drawn_png(1)[:60]], object), "BYTES"), 400, "image 0: the image is truncated"),
        (NAME, tensor(np.array([HUGE_GIF], object), "BYTES"), 413, "image 0: .* megapixels"),
    ],
)
def test_a_mistake_reaches_the_client_in_words_and_under_its_own_status(client, name, inputs, status, cause):
    with pytest.raises(triton.InferenceServerException, match=cause) as raised:
        client.infer(name, inputs)
    assert raised.value.status() == str(status)


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.integers(1, 12), st.booleans(), st.sampled_from([None, 1]), st.sampled_from([int, float]), st.booleans())
def test_a_json_tensor_is_read_the_same_however_it_is_laid_out(count, nested, indent, number, data_first):
    pixels = np.random.default_rng(count).integers(0, 256, (count, 32, 32, 3))
    data = {"data": (pixels if nested else pixels.ravel()).astype(number).tolist()}
    head = {"name": "image", "datatype": "UINT8", "shape": pixels.shape}
    body = {"id": '"data": [1]', "inputs": [data | head if data_first else head | data]}
    asked, images = read_request(json.dumps(body, indent=indent).encode(), None, 32, 256)
    assert asked.id == body["id"]
    np.testing.assert_array_equal(images, pixels)


@pytest.mark.parametrize("last", ["256", "-1", "0.5", "NaN", "null", '"1"', "1 1", "[]", "1,1", "", "1" + "0" * 400])
def test_a_json_tensor_with_one_wrong_value_is_refused(last):
    body = '{"inputs": [{"name": "image", "datatype": "UINT8", "shape": [1, 2, 2, 3], "data": [' + "1," * 11 + "%s]}]}"
    assert read_request((body % "1").encode(), None, 2, 1)[1].sum() == 12
    with pytest.raises(Refusal):
        read_request((body % last).encode(), None, 2, 1)


ANYTHING = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(), st.lists
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from([("UINT8", [1, 32, 32, 3]), ("BYTES", [1]), ("BYTES", [0]), ("BYTES", [10**30])]), ANYTHING)
def test_malformed_data_is_the_callers_error(server, kind, data):
    body = {"inputs": [{"name": "image", "datatype": kind[0], "shape": kind[1], "data": data}]}
    assert server.post(f"/v2/models/{NAME}/infer", json=body).status_code in (400, 413)
