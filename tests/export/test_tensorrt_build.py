"""Real parsing and building with tensorrt-rtx, which needs no GPU. No engine runs here."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest

from bplat import BplatError, pretrained
from bplat.export.exporter import to_graph
from bplat.export.pictures import bundled_crops
from bplat.export.structure import check_structure
from bplat.export.traced import traced_graph
from bplat.export.weights import untrained
from bplat.runtime import engine_builder as builder
from bplat.runtime.artifact import read_artifact
from tests.models import TINY
from tests.pictures import ROOT

trt = pytest.importorskip("tensorrt_rtx")
weights = functools.cache(lambda variant: untrained(variant, 32))


@pytest.mark.parametrize(
    ("variant", "precision", "batch"),
    [("n", "fp32", None), ("n", "fp16", 4), ("n", "int8", None), ("s", "fp32", None), ("s", "fp16", None)],
)
def test_the_graph_builds(variant, precision, batch):
    graph = to_graph(*weights(variant), precision, batch, bundled_crops(4, 32))
    builder.save_engine(builder.build_engine(graph, Path("m.engine"), 8, None))
    engine = read_artifact(Path("m.engine"))
    assert len(engine.content) > len(graph.content) / 4
    assert (engine.card, engine.origin.max_batch) == (graph.card, batch or 8)
    assert builder.cache_path(None, "timing.cache").exists()


def test_the_graph_that_torch_traces_is_refused_in_full():
    model, card = untrained("n", 32, **TINY | {"depth": 1})
    graph = traced_graph(model, card, None).SerializeToString()
    assert "ScatterElements" in check_structure(graph, card)[1].found
    with pytest.raises(BplatError, match=r"(?s)parser refused.*Scatter"):
        builder.build_plan(graph, 8, Path("timing.cache"))


def test_a_damaged_timing_cache_is_replaced():
    Path("timing.cache").write_bytes(b"damaged" * 50)
    assert builder.build_plan(to_graph(*untrained("n", 32, **TINY)).content, 2, Path("timing.cache"))
    assert not Path("timing.cache").read_bytes().startswith(b"damaged")


def test_the_script_says_that_parity_was_not_checked(no_gpu, cli):
    command = [sys.executable, ROOT / "export/to_tensorrt.py", "--onnx", pretrained.GRAPH, "--out", "m.engine"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "parity was not checked" in done.stderr
    assert "nvidia-smi" in cli("parity", "--checkpoint", pretrained.CHECKPOINT, "--model", "m.engine").err

    Path("m.engine").write_bytes(b"another engine")
    with pytest.raises(BplatError, match="rebuild"):
        read_artifact(Path("m.engine"))
