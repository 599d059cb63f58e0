import ast
import runpy
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.images import ROOT


@pytest.fixture
def trained(capsys, monkeypatch):
    def run(example):
        monkeypatch.syspath_prepend(ROOT / "examples")
        runpy.run_path(ROOT / "examples/draw_shapes.py")["main"](Path("shapes"), train=12, val=2)
        train = runpy.run_path(ROOT / "examples" / example)["main"]
        train(Path("shapes/train.json"), Path("shapes/val.json"), epochs=1, batch_size=4, out=Path("out.safetensors"))
        before, after = (ast.literal_eval(line.partition(": ")[2]) for line in capsys.readouterr().out.splitlines())
        assert set(before) == set(after)
        return set(after), load_file("out.safetensors")

    return run


# Raised inside pycocotools, whose masks predate NumPy 2's copy keyword.
@pytest.mark.filterwarnings("ignore:__array__ implementation doesn't accept a copy keyword:DeprecationWarning")
@pytest.mark.parametrize(
    ("example", "body", "scored"),
    [("mask_rcnn.py", "backbone.body", {"bbox", "segm"}), ("rt_detr.py", "model.backbone.body", {"bbox"})],
)
def test_a_detector_trains_the_backbone_from_coco_files(trained, example, body, scored):
    kinds, weights = trained(example)
    assert kinds == scored
    assert weights[f"{body}.blocks.0.attention.qkv.bias"].any()  # it starts at zero
    assert weights[f"{body}.blocks.0.attention.sbla.router.updates"] == 4
