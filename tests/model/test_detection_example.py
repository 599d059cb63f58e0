import ast
import runpy
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.pictures import ROOT


# Raised inside pycocotools, whose masks predate NumPy 2's copy keyword.
@pytest.mark.filterwarnings("ignore:__array__ implementation doesn't accept a copy keyword:DeprecationWarning")
def test_mask_rcnn_trains_the_backbone_from_coco_files(capsys):
    runpy.run_path(ROOT / "examples/draw_shapes.py")["main"](Path("shapes"), train=12, val=2)
    train = runpy.run_path(ROOT / "examples/mask_rcnn.py")["main"]
    train(Path("shapes/train.json"), Path("shapes/val.json"), epochs=1, out=Path("detector.safetensors"))
    before, after = (ast.literal_eval(line.partition(": ")[2]) for line in capsys.readouterr().out.splitlines())
    assert set(before) == set(after) == {"bbox", "segm"}
    weights = load_file("detector.safetensors")
    assert weights["backbone.body.blocks.0.attention.qkv.bias"].any()  # it starts at zero
    assert weights["backbone.body.blocks.0.attention.sbla.router.updates"] == 4
