"""BPLAT from a ViT. The parent is a tiny random one in a folder."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf

from bplat.errors import BplatError
from bplat.images.bundled import bundled_crops
from bplat.model.checkpoint import load_checkpoint, save_checkpoint
from bplat.training.augment import normalise
from bplat.training.inherit.convert import convert
from bplat.training.inherit.parent import Parent, Streams
from bplat.training.setup.plan import Options
from bplat.training.setup.start import new_run
from tests.images import write_classes
from tests.training.runs import card, in_two_processes, losses, stopped_at, version

SHAPE = {"width": 32, "depth": 2, "heads": 4}
CPU = ["--threads", 1, "--device", "cpu"]


@pytest.fixture
def flags(colours, parent):
    shape = [word for name, value in SHAPE.items() for word in ("--set", f"model.{name}={value}")]
    return ["train", "--data", colours, "--variant", "s", "--pretrained", "--parent", parent, *shape, *CPU]


def unexplained(found, wanted):
    return float((found - wanted).square().mean() / wanted.var((0, 1, 2)).mean())


@pytest.mark.parametrize(
    ("changes", "attention_error"),
    [
        ({"heads": 2, "cluster_heads": 0, "window_size": 4}, 0.1),  # the parent's own heads, over the whole grid
        ({"heads": 4}, 0.8),  # more, and narrower
        ({"heads": 1, "cluster_heads": 1, "ffn_ratio": 4}, 0.9),  # fewer and wider, and more units than the parent has
    ],
)
@torch.no_grad()
def test_each_converted_layer_imitates_the_parents_on_other_images(colours, parent, changes, attention_error):
    model = SHAPE | {"patch_size": 4, "ffn_ratio": 3} | changes
    options = Options(variant="s", pretrained=True, parent=parent, img_size=16, overrides={"model": model})
    setup = new_run(str(colours), "run", options)
    student, vit = setup.model.eval(), Parent(setup.teacher.model, setup.teacher.card.size)
    fitted, others = normalise(torch.from_numpy(bundled_crops(320, 16)) / 255, setup.card).split(256)
    statistics, streams = Streams(student.config), vit.outputs(fitted)[0]
    statistics.measure(streams)
    convert(student, vit, statistics, fitted, streams)

    embedded, between, after = statistics.without_position(vit.outputs(others)[0])[:3]
    block = student.blocks[0]
    assert unexplained(student.stem(others), embedded) < 0.05
    assert unexplained(block.attention(block.attention_norm(embedded)), between - embedded) < attention_error
    assert unexplained(block.ffn(block.ffn_norm(between)), after - between) < 0.1


def test_an_inherited_run_gives_an_ordinary_checkpoint_that_exports_and_fine_tunes(cli, colours, flags):
    outcome = cli(*flags, "--epochs", 3)
    assert outcome.code == 0, outcome.err
    model, trained = load_checkpoint("runs/s/model.safetensors")
    assert (trained.architecture, trained.size, model.config.grid, trained.mean) == ("bplat_s", 32, 8, [0.5] * 3)
    assert trained.training.accuracy["val_top1"] == 1 and trained.training.teacher.startswith("test_vit")
    assert Path("runs/s/report.html").exists()
    exported = cli("export", "--variant", "s", "--images", 16, "--threads", 1)
    assert exported.code == 0 and "runs/s/model.safetensors" in exported.err, exported.out

    again = ["--init", "runs/s/model.safetensors", "--epochs", 1, "--set", "keep=last", "--out", "second", *CPU]
    assert cli("train", "--data", colours, *again).code == 0
    tuned, second = load_checkpoint("second/model.safetensors")
    assert second.training.recipe["optimizer"] == "relative" and losses("second")[0] < 0.5
    before, after = model.blocks[0].ffn.reduce.weight, tuned.blocks[0].ffn.reduce.weight
    assert 0 < (after - before).norm() < 0.05 * before.norm()


def test_it_learns_from_crops_of_unlabelled_images_and_resumes_to_the_same_weights(cli, flags, parent):
    for file in write_classes(Path("loose"), {"blue": 8, "red": 8}).rglob("*.png"):
        with Image.open(file) as picture:
            picture.resize((90, 70)).save(file)
    flags += ["--unlabelled", "loose", "--img-size", 64, "--epochs", 2]
    assert "48 training images, 12 held out, 16 unlabelled" in cli(*flags, "--out", "unbroken").err
    with stopped_at(1):  # while the stream is still forced
        assert cli(*flags, "--out", "stopped").code == 130
    resumed = cli(*flags[:3], "--out", "stopped", "--resume", *CPU)
    assert resumed.code == 0 and "converting" not in resumed.err
    assert (version("stopped"), losses("stopped")) == (version("unbroken"), losses("unbroken"))


def test_two_processes_end_with_identical_weights(flags):
    _, first, second = in_two_processes(*flags, "--epochs", 1)
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert card("runs/s").training.accuracy["val_top1"] == 1


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--parent", "resnet18"], "one of timm's plain ViTs"),
        (["--parent", "vit_base_patch16_224"], "width and depth, 32 and 2, but vit_base_patch16_224 has 768 and 12"),
        (["--parent", "vit_tiny_r_s16_p8_224"], "one of timm's plain ViTs"),  # a hybrid
        (["--freeze"], "cannot be frozen"),
        (["--recipe", "paper"], "only crops and flips"),
        (["--teacher", "other.safetensors"], "the parent is the teacher"),
    ],
)
def test_a_mistake_is_named_before_any_download(cli, flags, more, cause):
    outcome = cli(*flags, *more)
    assert outcome.code == 1 and cause in outcome.err.splitlines()[-1]
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"pre_norm": True}, "not linear in the pixels"),  # CLIP's
        ({"act_layer": "quick_gelu"}, "another activation"),
        ({"scale_attn_norm": True}, "attention has a further step"),  # BEiT-3's
        ({"scale_mlp_norm": True}, "inner norm"),
        ({"act_layer": "gelu_tanh", "qk_norm": True, "class_token": False, "global_pool": "avg"}, None),
    ],
)
def test_a_parent_must_compute_what_conversion_takes_it_to(colours, form, cause):
    arguments = {"embed_dim": 32, "depth": 2, "num_heads": 2, "patch_size": 4} | form
    save_for_hf(timm.create_model("test_vit.r160_in1k", **arguments), "vit", None, arguments, safe_serialization=True)
    options = Options(variant="s", pretrained=True, parent="local-dir:vit", overrides={"model": SHAPE})
    with pytest.raises(BplatError, match=cause) if cause else nullcontext():
        assert new_run(str(colours), "run", options).teacher.card.architecture == "test_vit"


def test_a_checkpoint_saved_in_16_bits_opens_as_it_is_and_still_shows_damage(first_run, capsys):
    model, whole = load_checkpoint(first_run)
    path = Path("half.safetensors")
    saved = save_checkpoint(path, model.state_dict(), whole, half=True)
    assert load_checkpoint(path)[1] == saved and saved.version != whole.version
    assert not capsys.readouterr().err
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)
    assert load_checkpoint(path)[1].version != saved.version and "warning" in capsys.readouterr().err
