import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from bplat import BplatError, Classifier, pretrained
from bplat.images.bundled import bundled_crops
from bplat.machine import usable_cores
from bplat.model import load_checkpoint
from bplat.model.pixels import PixelModel
from bplat.runtime.backend import Outputs, buckets_up_to, in_buckets
from bplat.runtime.tolerance import spread
from bplat.runtime.torch_backend import Halved
from tests.images import CAT


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "torch"])
def test_each_backend_gives_eagers_logits_and_embeddings(bundled, backend):
    classifier, images = Classifier(backend=backend, device="cpu", threads=1), bundled_crops(9, 32)
    assert (classifier.backend, classifier.device, classifier.precision) == (backend, "cpu", "fp32")
    logits, embeddings = PixelModel(*bundled).outputs(images)
    assert np.median(abs(classifier.logits(images) - logits).max(1)) <= 1e-5
    assert np.median(abs(classifier.embed(images) - embeddings).max(1)) <= 1e-5


def test_classify_takes_a_path_bytes_or_an_image():
    classifier = Classifier(backend="onnxruntime", device="cpu")
    everything = classifier.classify(str(CAT), top_k=99)
    assert len(everything) == 10
    assert sum(p.score for p in everything) == pytest.approx(1, abs=1e-4)
    assert classifier.classify(CAT.read_bytes()) == everything[:5]
    with Image.open(CAT) as picture:
        assert classifier.classify(picture, 1)[0].label == everything[0].label
    with pytest.raises(BplatError, match=r"expected uint8 \[batch, 32, 32, 3\]"):
        classifier.logits(np.zeros((1, 3, 32, 32), np.uint8))


def test_a_graph_with_damaged_weights_fails_its_self_test():
    content = bytearray(pretrained.GRAPH.read_bytes())
    start = content.index(b"blocks.3/constant", len(content) // 3) + 2000
    content[start : start + 4000] = bytes(4000)
    Path("m.onnx").write_bytes(content)
    with pytest.raises(BplatError, match="failed its self-test"):
        Classifier("m.onnx", backend="onnxruntime")


@pytest.mark.parametrize("source", [pretrained.GRAPH, pretrained.CHECKPOINT])
@pytest.mark.parametrize("length", [0, 100, 10**6])
def test_a_truncated_model_file_is_named(source, length):
    Path(source.name).write_bytes(source.read_bytes()[:length])
    with pytest.raises(BplatError, match=source.name):
        Classifier(source.name)


@pytest.mark.parametrize("backend", ["auto", "onnxruntime", "tensorrt", "torch", "openvino"])
def test_cuda_that_was_asked_for_never_becomes_the_cpu(no_gpu, backend):
    with pytest.raises(BplatError, match="--device cpu"):
        Classifier(backend=backend, device="cuda")


def test_a_backend_that_cannot_run_the_file_says_which_can():
    with pytest.raises(BplatError, match="is a checkpoint, which runs in torch"):
        Classifier(pretrained.CHECKPOINT, backend="tensorrt")


def test_the_half_precision_model_traces_whole_and_stays_close_to_eager(bundled):
    """On the CPU, and without Inductor: this shows the casts and the tracing, not the CUDA graphs."""
    images = bundled_crops(2, 32)
    halved = torch.compile(Halved(PixelModel(*load_checkpoint(pretrained.CHECKPOINT))), backend="eager", fullgraph=True)
    found, expected = halved(torch.from_numpy(images))[0].numpy(), PixelModel(*bundled).logits(images)
    assert 0 < np.median(abs(found - expected).max(1)) <= 0.02 * spread(expected)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 100), st.integers(1, 40))
def test_buckets_return_each_images_own_row(count, largest):
    buckets = buckets_up_to(largest)

    def run(images):
        assert len(images) in buckets
        return Outputs(images[:, 0], images[:, 0] + 1)

    images = np.arange(count, dtype=np.uint8).reshape(-1, 1, 1)
    outputs = in_buckets(run, images, buckets)
    np.testing.assert_array_equal([outputs.logits, outputs.embeddings - 1], [images[:, 0]] * 2)


@pytest.mark.parametrize(
    "files", [{"cpu.max": "150000 100000\n"}, {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}]
)
def test_threads_respect_a_containers_quota(files, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert usable_cores(Path()) == 64
    Path("cpu").mkdir()
    for name, text in files.items():
        Path(name).write_text(text)
    assert usable_cores(Path()) == 1


@pytest.mark.parametrize(
    ("absent", "code"),
    [
        ("numpy torch PIL fastapi", "import bplat.cli"),
        ("torch matplotlib", "from bplat import evaluate; import bplat.explain.figure"),
        ("torch timm", "import bplat.serve.launch, bplat.runtime.tensorrt.backend; bplat.Classifier()"),
        (
            "pydantic fastapi pillow_heif onnx",
            "import bplat.training.api; bplat.Classifier(backend='torch', device='cpu')",
        ),
    ],
)
def test_each_part_works_without_the_others_packages(absent, code):
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules |= dict.fromkeys({absent.split()}); {code}"], check=True
    )


def test_a_signal_is_still_handled_after_two_openvino_models_were_closed():
    code = (
        "import bplat, gc, signal; first, second = (bplat.Classifier(backend='openvino', threads=1) for _ in 'ab');"
        "del first; gc.collect(); del second; gc.collect();"
        "signal.signal(signal.SIGTERM, lambda *_: print('handled')); signal.raise_signal(signal.SIGTERM)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "handled\n"


def test_no_runtime_can_send_telemetry(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    code = (
        "import bplat, os, sys; bplat.Classifier(backend='openvino');"
        "assert sys.modules['openvino.tools.ovc.telemetry_utils'].tm.__name__.endswith('stub');"
        "assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
