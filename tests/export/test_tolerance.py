"""One rule tells rounding from a fault: the quick corner of benchmarks/gate.py, on the bundled S in fp16."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.gate import OPTIONS, faulty_runs, reseeded, tightest_check, who_catches
from bplat import pretrained
from bplat.export.api import gate_for
from bplat.export.gate.gpu_rounding import rounding_session
from bplat.images.bundled import bundled_crops, lossless_crops
from bplat.model import load_checkpoint
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.selftest import SelfTestError, run_self_test

GROSS = {"a lost window mask", "a lost cluster bias", "five swapped rows"}


def test_the_crops_that_stored_self_tests_use_never_change():
    pixels = lossless_crops(range(12), 32).tobytes() + lossless_crops(range(12), 224).tobytes()
    assert hashlib.sha256(pixels).hexdigest()[:16] == "91ee63f0f93cbd5f"


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_sound_files_of_n_pass_with_room(bundled, precision):
    gate, crops = gate_for(*bundled, images=32), bundled_crops(96, 32)
    gate = reseeded(replace(gate, images=replace(gate.images, calibration=crops[:32])), 1, crops[32:])
    check = tightest_check(gate, gate.graph(precision))
    assert check.passed and check.share_of_bound < 0.8, check


def test_every_fault_of_n_in_fp32_fails_both_the_gate_and_the_self_test(bundled):
    gate = gate_for(*bundled, images=16)
    caught = {name: who_catches(gate, *run) for name, *run in faulty_runs(gate, gate.graph("fp32"))}
    assert len(caught) == 10 and all(all(verdicts) for verdicts in caught.values()), caught


def test_s_in_fp16_passes_its_self_test_with_a_gpus_rounding_and_fails_it_with_a_fault():
    gate = gate_for(*load_checkpoint(pretrained.CHECKPOINTS["s"]), images=16)
    sound = gate.graph("fp16")
    assert run_self_test(CpuSession(sound, OPTIONS), sound.card) < 0.8
    assert run_self_test(rounding_session(sound, 1), sound.card) < 0.8
    for name, graph, backend in faulty_runs(gate, sound):
        if name in GROSS:
            with pytest.raises(SelfTestError, match="worst" if "swapped" in name else "median"):
                run_self_test(backend, graph.card)


def test_a_nan_in_one_image_fails_the_self_test(bundled):
    graph = gate_for(*bundled).graph("fp32")

    class OneNan(CpuSession):
        def run(self, images):
            outputs = super().run(images)
            outputs.logits[3:4] = np.nan
            return outputs

    with pytest.raises(SelfTestError, match="at batch 4"):
        run_self_test(OneNan(graph, OPTIONS), graph.card)
