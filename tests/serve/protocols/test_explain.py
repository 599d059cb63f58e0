"""/explain: the evidence, its share of the service, and an image that is sent back at the model's size."""

from contextlib import ExitStack
from dataclasses import asdict, replace

import onnx
import pytest

from bplat import Classifier
from bplat.card import CARD_KEY, Geometry
from bplat.images.fit import to_input
from bplat.runtime.artifact import read_artifact
from tests.images import CAT, ROOT, encode
from tests.serve.process import STEERED, serving, steering, until

TINY, WITHOUT_CHECK = ROOT / "tests/released/0.2.0/tiny.onnx", ROOT / "tests/released/tiny.onnx"
PHOTO, EVIDENCE = CAT.read_bytes(), "/explain?view=evidence"
RESIZES = ["squash", "pad", "crop"]


@pytest.fixture(scope="module")
def several(tmp_path_factory, tiny_graph):
    folder, graph, card = tmp_path_factory.mktemp("resizes"), onnx.load(TINY), read_artifact(TINY).card
    for resize in RESIZES:
        onnx.helper.set_model_props(graph, {CARD_KEY: replace(card, resize=resize).to_json()})
        onnx.save(graph, folder / f"{resize}.onnx")
    models = [f"{resize}={folder / resize}.onnx" for resize in RESIZES] + [
        f"plain={tiny_graph}",
        f"old={WITHOUT_CHECK}",
    ]
    with serving("--threads", 1, *(f"--model={model}" for model in models)) as server:
        yield server


@pytest.mark.parametrize("label", [None, "blue", "green"])
def test_the_evidence_takes_the_place_of_the_maps_and_is_what_python_gives(several, label):
    reply = several.post(f"{EVIDENCE}&label={label or ''}", content=PHOTO).json()
    evidence, wanted = reply.pop("evidence"), Classifier(TINY, device="cpu").explain(CAT, view="evidence", label=label)
    assert reply == several.post("/classify", content=PHOTO).json()
    assert evidence["label"] == (label or reply["predictions"][0]["label"])
    rounded = {"score": pytest.approx(wanted.score, abs=1e-4), "values": pytest.approx(wanted.values, abs=2e-4)}
    assert evidence == asdict(wanted) | {"view": [0, 0, 1, 1]} | rounded


def test_a_model_without_clusters_gives_evidence_and_says_what_it_lacks(several):
    assert several.post("/explain?model=plain", content=PHOTO).status_code == 501
    assert any(several.post(f"{EVIDENCE}&model=plain", content=PHOTO).json()["evidence"]["values"])
    lacks = {model["name"]: set(model["lacks"]) for model in several.get("/models").json()}
    assert (lacks["squash"], lacks["old"], lacks["plain"]) == (set(), {"unfamiliar"}, {"clusters", "unfamiliar"})


@pytest.mark.parametrize("view", ["maps", "evidence"])
@pytest.mark.parametrize("resize", RESIZES)
def test_the_models_input_sent_back_gets_the_originals_reply(several, resize, view):
    parameters = {"model": resize, "view": view, "query": "0.3,0.2"}
    original = several.post("/explain", params=parameters, content=PHOTO).json()
    parameters["fitted"] = ",".join(map(str, original[view]["view"]))
    assert (
        several.post("/explain", params=parameters, content=encode(to_input(PHOTO, Geometry(16, resize)))).json()
        == original
    )


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("view=heat", "'maps' or 'evidence'"),
        ("view=evidence&label=cat", "blue, green, red"),
        ("fitted=0,0,1,1", "16 x 16"),
        *((f"fitted={box}", "LEFT,TOP,RIGHT,BOTTOM") for box in ("true", "0,0,1", "0,0,0,1", "0,0,inf,1", "nan,0,1,1")),
    ],
)
def test_a_bad_parameter_is_named(several, query, cause):
    reply = several.post(f"/explain?{query}", content=PHOTO)
    assert reply.status_code == 400 and cause in reply.json()["error"]


def test_the_other_views_parameters_are_listed_as_ignored(several):
    assert several.post(f"{EVIDENCE}&layer=0&label=red", content=PHOTO).json()["ignored"] == ["layer"]
    assert several.post("/explain?layer=0&label=red", content=PHOTO).json()["ignored"] == ["label"]


def begin(server, path):
    return server.begin(len(PHOTO), PHOTO, path)


def test_maps_count_against_the_limit_leave_room_for_classify_and_stop_with_their_callers():
    with serving("--model", TINY, "--max-pending-images", 16, command=STEERED) as server, ExitStack() as stack:
        with steering("hold"):
            maps = []
            for pending in (4, 8):
                maps.append(stack.enter_context(begin(server, EVIDENCE)))
                until(lambda pending=pending: server.metric("bplat_pending_images") == pending)
            assert server.post(EVIDENCE, content=PHOTO).status_code == 429

            classify = stack.enter_context(begin(server, "/classify"))
            until(lambda: server.metric("bplat_queue_depth") == 2)  # one pass runs, and one is ahead of /classify
            for connection in maps:
                connection.close()
            until(lambda: server.metric("bplat_pending_images") == 1)
        assert classify.recv(100).startswith(b"HTTP/1.1 200")
        assert server.metric("bplat_batch_size_sum") == 2  # the pass that had begun, and /classify's

        assert server.post(EVIDENCE, content=PHOTO).status_code == 200
        until(lambda: server.metric("bplat_pending") == 0)


def test_a_map_ends_at_the_deadline():
    with serving("--model", TINY, "--deadline-seconds", 0.5, command=STEERED) as server, steering("hold"):
        assert server.post(EVIDENCE, content=PHOTO).status_code == 504
        until(lambda: server.metric("bplat_pending") == 0)
