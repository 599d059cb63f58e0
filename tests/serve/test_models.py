"""Several models in one service."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path

import pytest

from bplat import pretrained
from bplat.errors import BplatError
from bplat.runtime.artifact import read_artifact
from bplat.serve.service import Service
from bplat.serve.settings import ModelSource, Settings, parse_models, split_models
from tests.images import drawn_png
from tests.serve.page.page_models import variant
from tests.serve.process import ON_CPU, STEERED, serving, steering

PICTURE = drawn_png(1)
BUNDLED = "bplat-n-cifar10"


@pytest.fixture
def two(tiny_graph):
    shutil.copy(pretrained.GRAPH, "first.onnx")
    shutil.copy(tiny_graph, "second.onnx")
    flags = "--model first.onnx --model tiny=second.onnx --name main --max-pending-images 8"
    with serving(*flags.split(), command=STEERED) as server:
        yield server


def test_each_model_is_chosen_by_name_and_a_slow_one_does_not_starve_a_quick_one(two):
    listed = two.get("/models").json()
    assert listed == [two.get("/model").json(), two.get("/model?model=tiny").json()]
    assert [(model["name"], model["parameters"]["clusters"]) for model in listed] == [("main", True), ("tiny", False)]
    assert two.post("/classify", content=PICTURE).json()["model"] == "main"
    for path in ("/classify", "/classify/batch", "/embed"):
        assert two.post(f"{path}?model=tiny", files={"file": PICTURE}).json()["artifact"] == listed[1]["artifact"]
        assert two.post(f"{path}?model=third", files={"file": PICTURE}).status_code == 404
    tensor = {"name": "image", "datatype": "UINT8", "shape": [1, 16, 16, 3], "data": [0] * 768}
    assert two.post("/v2/models/tiny/infer", json={"inputs": [tensor]}).json()["model_name"] == "tiny"
    assert [two.metric("bplat_batch_size_sum", model=name) for name in ("main", "tiny")] == [1, 4]

    with ThreadPoolExecutor(8) as pool:
        with steering("hold", BUNDLED):
            held = [pool.submit(two.post, "/classify", content=PICTURE) for _ in range(8)]
            refused = as_completed(held, 30)
            assert [next(refused).result().status_code for _ in range(2)] == [429, 429]
            assert two.post("/classify?model=tiny", content=PICTURE).status_code == 200
        assert sorted(reply.result().status_code for reply in held) == [200] * 6 + [429] * 2


def test_one_models_failed_reload_leaves_the_other_to_reload_under_its_own_name(two):
    before = two.get("/model").json()
    Path("first.onnx").write_bytes(b"damaged")
    shutil.copy(pretrained.GRAPH, "second.onnx")
    two.process.send_signal(signal.SIGHUP)
    assert (two.logged("reload failed")["model"], two.logged("reloaded")["model"]) == ("main", "tiny")
    assert two.get("/models").json() == [before, before | {"name": "tiny"}]
    assert two.metric("bplat_reloads_total", model="main", result="failed") == 1


def test_a_file_without_embeddings_from_a_path_with_a_space_classifies_and_says_what_it_lacks():
    export = replace(read_artifact(pretrained.GRAPH).card.export, embedding=None)
    variant(Path("my model.onnx"), export=export, familiarity=None)
    with serving(env=ON_CPU | {"BPLAT_MODEL": "my model.onnx"}) as server:
        assert server.logged("ready on")["models"] == ["my model"]
        assert list(server.post("/classify", content=PICTURE).json()) == ["model", "version", "artifact", "predictions"]
        assert server.get("/model").json()["parameters"]["embeddings"] is False
        assert server.post("/embed", content=PICTURE).status_code == 501


def test_two_models_of_one_name_stop_the_start_up(tiny_graph):
    with pytest.raises(BplatError, match=r"two models are called .* --model NAME=PATH"):
        Service(Settings(parse_models([str(tiny_graph)] * 2), backend="onnxruntime", device="cpu", threads=1))


def test_a_path_that_exists_wins_over_a_name():
    Path("lr=0.1.onnx").touch()
    texts = ["lr=0.1.onnx", "a=lr=0.1.onnx", "runs/lr=1/absent.onnx", "b=absent.onnx"]
    expected = [("lr=0.1.onnx", "mine"), ("lr=0.1.onnx", "a"), ("runs/lr=1/absent.onnx", None), ("absent.onnx", "b")]
    assert list(parse_models(texts, "mine")) == [ModelSource(Path(path), name) for path, name in expected]
    with pytest.raises(BplatError, match="named twice"):
        parse_models(["a=x.onnx"], "b")


@pytest.mark.parametrize(
    ("value", "models"),
    [
        ("x=b c.onnx", ["x=b c.onnx"]),
        ("a.onnx 'x=b c.onnx'", ["a.onnx", "x=b c.onnx"]),
        ("no such.onnx", ["no such.onnx"]),
        ("it's absent.onnx", ["it's absent.onnx"]),
    ],
)
def test_the_environment_variable_may_list_several_models(value, models):
    Path("a.onnx").touch()
    Path("b c.onnx").touch()
    assert split_models(value) == models
