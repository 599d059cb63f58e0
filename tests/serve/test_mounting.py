"""The service inside the user's own FastAPI app, and the tracing that FastAPI gives it."""

import threading
from pathlib import Path

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind

from bplat.errors import BplatError
from bplat.serve import create_app
from tests.images import drawn_png

IMAGE, TRACE_ID = drawn_png(1), "0af7651916cd43dd8448eb211c80319c"
TRACEPARENT = f"00-{TRACE_ID}-b7ad6b7169203331-01"
ON_CPU = {"backend": "onnxruntime", "device": "cpu", "threads": 1, "access_log": False}


def test_a_mounted_app_needs_no_lifespan_and_guards_only_its_own_routes(tiny_graph):
    app = FastAPI()
    app.post("/mine")(lambda: "mine")
    app.mount("/vision", create_app(model=tiny_graph.parent, name="tiny", api_key="secret", **ON_CPU))
    with TestClient(app) as client:
        assert client.post("/mine").json() == "mine"
        assert client.get("/vision/v2/health/ready").status_code == client.get("/vision/docs").status_code == 200
        assert client.post("/vision/classify", content=IMAGE).status_code == 401
        client.headers["x-api-key"] = "secret"
        assert client.post("/vision/classify", content=IMAGE).json()["model"] == "tiny"
        assert client.get("/vision/v2/models/tiny").json()["name"] == "tiny"
        assert 'route="/classify",status="200"} 1.0' in client.get("/vision/metrics").text


def test_its_lifespan_writes_what_waits_ends_its_threads_and_can_begin_again():
    def batch_threads():
        return {thread for thread in threading.enumerate() if thread.name.startswith("batch")}

    before, vision = batch_threads(), create_app(keep_unsure="kept", unsure_below=1, **ON_CPU)
    app = FastAPI(lifespan=vision.router.lifespan_context)
    app.mount("/vision", vision)
    for count in (1, 2):
        with TestClient(app) as client:
            assert client.post("/vision/classify", content=drawn_png(count)).status_code == 200
            assert batch_threads() - before
        assert len(list(Path("kept").glob("*/*.png"))) == count
        assert not batch_threads() - before


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"model": "absent.onnx"}, "no such model file"),
        ({"max_bach": 1}, "unknown settings: max_bach"),
        ({"max_batch": "many"}, "max_batch"),
        ({"max_files": 0}, "max-files must be at least 1"),
        ({"upload_seconds": -1}, "upload-seconds must be at least 0"),
        ({"api_key": ""}, "API key"),
        ({"workers": 2, "port": 1}, "decides port, workers"),
    ],
)
def test_a_wrong_setting_is_refused_by_the_call(keywords, cause):
    with pytest.raises(BplatError, match=cause):
        create_app(**keywords)


def test_classify_gets_a_span_under_its_routes_name_in_the_callers_trace():
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    app = FastAPI(telemetry={"tracer_provider": provider})
    app.mount("/vision", create_app(**ON_CPU))
    with TestClient(app) as client:
        assert client.post("/vision/classify", content=IMAGE, headers={"traceparent": TRACEPARENT}).status_code == 200
    (span,) = [span for span in spans.get_finished_spans() if span.kind is SpanKind.SERVER]
    assert (span.name, f"{span.context.trace_id:032x}") == ("POST /vision/classify", TRACE_ID)


@pytest.mark.parametrize("given", [TRACEPARENT, "00-not a trace"])
def test_a_sound_traceparent_reaches_the_log(server, given):
    reply = server.post("/classify", content=IMAGE, headers={"traceparent": given})
    line = server.logged(reply.headers["x-request-id"])
    expected = (TRACEPARENT, TRACE_ID) if given == TRACEPARENT else (None, None)
    assert (line.get("traceparent"), line.get("trace_id")) == expected
