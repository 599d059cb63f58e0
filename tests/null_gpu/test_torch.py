"""The PyTorch backend on the null GPU."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from bplat.runtime import choice
from bplat.runtime.loaded import LoadedModel
from bplat.runtime.selftest import SelfTestError
from tests.null_gpu.device import take_counts


def it_captures_one_whole_graph():
    import torch
    from torch._dynamo.utils import counters

    with pytest.raises(SelfTestError, match="torch on cuda:0"):
        LoadedModel("m.safetensors", device="cuda", precision="fp32")

    # Inductor would take minutes to write kernels that are never executed. Tracing and capture are the real ones.
    with torch.compiler.set_stance(force_backend="aot_eager"), patch.object(choice, "run_self_test"):
        model = LoadedModel("m.safetensors", device="cuda", max_batch=4)
    assert (model.device, model.precision) == ("cuda:0", "fp16")
    assert not counters["graph_break"] and counters["stats"]["unique_graphs"] == 2, counters  # batch 1, and the rest
    for images in (1, 3):
        take_counts()
        assert model.run(np.zeros((images, 32, 32, 3), np.uint8)).embeddings.shape == (images, 32)
        counts = take_counts()
        assert (counts["cudaGraphLaunch"], counts["cudaDeviceSynchronize"]) == (1, 0), counts

    def wrong_in_fp16(backend, card):
        if backend.precision == "fp16":
            raise SelfTestError("wrong")

    with torch.compiler.set_stance("force_eager"), patch.object(choice, "run_self_test", wrong_in_fp16):
        model = LoadedModel("m.safetensors", max_batch=1)
        assert (model.device, model.precision) == ("cuda:0", "fp32")
        assert model.notes[0] == "running without compiled fp16: wrong"
        with pytest.raises(SelfTestError):
            LoadedModel("m.safetensors", device="cuda", precision="fp16", max_batch=1)


def test_the_model_is_captured_with_no_graph_break_and_a_gpu_that_computes_nothing_is_refused(null_gpu):
    from bplat.model.checkpoint import serialise
    from tests.models import TINY, lively

    Path("m.safetensors").write_bytes(serialise(*lively("n", **TINY)))
    null_gpu.call(it_captures_one_whole_graph)
