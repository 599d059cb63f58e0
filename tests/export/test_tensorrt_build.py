"""Real parsing and building with tensorrt-rtx, which needs no GPU. No engine runs here."""

import functools
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from rich.progress import Progress

from bplat import BplatError, pretrained
from bplat.export.exporter import to_graph
from bplat.export.gate.structure import check_structure
from bplat.export.traced import traced_graph
from bplat.export.weights import untrained
from bplat.images.bundled import bundled_crops
from bplat.runtime.artifact import read_artifact
from bplat.runtime.onnx_file import served_graph
from bplat.runtime.tensorrt import builder
from tests.images import ROOT
from tests.models import TINY

trt = pytest.importorskip("tensorrt_rtx")
# tensorrt-rtx has no use for the timing cache that tensorrt needs.
pytestmark = pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops:DeprecationWarning")
weights = functools.cache(lambda variant: untrained(variant, 32))


@pytest.mark.parametrize(
    ("variant", "precision", "batch"),
    [("n", "fp32", None), ("n", "fp16", 4), ("n", "int8", None), ("s", "fp32", None)],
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
    assert "ScatterElements" in check_structure(graph, to_graph(model, card).card)[1].found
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
    assert "parity was not checked" in done.stderr and len(done.stderr.splitlines()) == 1
    assert "nvidia-smi" in cli("parity", "--checkpoint", pretrained.CHECKPOINT, "--model", "m.engine").err

    Path("m.engine").write_bytes(b"another engine")
    with pytest.raises(BplatError, match="rebuild"):
        read_artifact(Path("m.engine"))


LOGGED_BUILD = """
import sys
from pathlib import Path
from bplat.runtime.tensorrt import builder, library

trt, configure = library.tensorrt(), builder.configure
verbose = trt.Logger(trt.Logger.VERBOSE)
library.logger = lambda: verbose

def detailed(*arguments):
    config = configure(*arguments)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    print("profiles:", config.num_optimization_profiles)
    return config

builder.configure = detailed
builder.build_plan(Path("s.onnx").read_bytes(), 32, Path("timing.cache"))
"""


def test_both_attentions_of_every_fp16_block_stay_fused_in_both_profiles():
    """In a process of its own, since TensorRT keeps the first logger that it is given."""
    Path("s.onnx").write_bytes(served_graph(to_graph(*weights("s"), "fp16")).SerializeToString())
    log = subprocess.check_output([sys.executable, "-c", LOGGED_BUILD], stderr=subprocess.STDOUT, text=True)
    assert "profiles: 2" in log
    profiles = re.findall(
        r"(?m)^Name: _gemm_mha_v2_myl(\d+)_", log
    )  # of each fused attention among the engine's layers
    assert Counter(profiles) == {"0": 2 * 12, "1": 2 * 12}


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_during_a_build_ends_it_and_reaches_the_caller(monkeypatch, number, ending):
    graph = to_graph(*untrained("n", 32, **TINY)).content
    monkeypatch.setattr(Progress, "update", lambda *_, **__: signal.raise_signal(number))  # inside TensorRT's callback
    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: lambda *_: sys.exit(0)}
    before = signal.signal(number, handlers[number])  # a background job starts with SIGINT ignored
    try:
        with pytest.raises(ending):
            builder.build_plan(graph, 2, Path("timing.cache"))
    finally:
        signal.signal(number, before)
    assert not Path("timing.cache").exists()
