from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from bplat.card import Geometry
from bplat.data.sources import open_dataset
from bplat.images.bundled import drawn_images
from bplat.images.fit import fit
from bplat.training import augment
from bplat.training.batches import Batches
from bplat.training.modes.supervised import mixed_precision
from bplat.training.optimizers import Muon, build_optimizers, build_schedule
from bplat.training.processes import Processes
from bplat.training.recipe import Recipe, paper, read_overrides
from bplat.training.run.fit import conclude
from bplat.training.setup.plan import Options
from bplat.training.setup.splits import prepare
from bplat.training.setup.start import new_run
from tests.images import write_classes


@pytest.fixture
def order(bundled):
    def indices(counts, recipe):
        dataset = open_dataset(write_classes(Path("data"), counts))
        split = prepare(dataset, replace(bundled[1], classes=dataset.classes), 0, need_val=False).train
        batches = Batches(split, replace(recipe, batch_size=12), 0, Processes(torch.device("cpu")))
        return split.labels, [batches.order(epoch).flatten() for epoch in range(10)]

    return indices


def test_unequal_classes_are_sampled_equally(order):
    labels, epochs = order({"blue": 54, "red": 6}, Recipe())
    assert labels[torch.cat(epochs)].float().mean() == pytest.approx(0.5, abs=0.06)


def test_the_papers_recipe_repeats_each_image_three_times_in_one_process(order):
    _, epochs = order({"blue": 30, "red": 30}, paper("t", None))
    assert set(Counter(epochs[0].tolist()).values()) == {3}
    assert set(epochs[0].tolist()) != set(epochs[1].tolist())


def test_the_papers_schedule():
    recipe = paper("s", None)
    (optimizer,) = build_optimizers(timm.create_model("bplat_n", img_size=32), recipe)
    assert (recipe.batch_size, optimizer.defaults["betas"][1]) == (128, 0.99)
    schedule, rates = build_schedule(optimizer, recipe, 10), []
    for step in (25, 50, 1500):
        schedule.step_update(step)
        rates.append(optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx([1.25e-4, 2.5e-4, 1.3e-4], rel=0.01)


def test_flags_override_a_toml_file():
    Path("r.toml").write_bytes(b"\xef\xbb\xbflr = 0.1\r\nweight-decay = 0\r\n[model]\r\ndepth = 2\r\n")
    values = read_overrides(Path("r.toml"), ["lr=1e-2", "flip=False", "keep=last", "model.clusters=2"])
    assert values == {
        "lr": 0.01,
        "weight_decay": 0,
        "flip": False,
        "keep": "last",
        "model": {"depth": 2, "clusters": 2},
    }


def test_each_augmentation_can_be_switched_off(bundled):
    card = replace(bundled[1], mean=[0, 0, 0], std=[1, 1, 1])
    images, off = torch.from_numpy(drawn_images(range(4), 32)), Recipe(flip=False, color=0, shift=0)
    plain, flipped = images.permute(0, 3, 1, 2) / 255, torch.ones(4, dtype=torch.bool)
    torch.manual_seed(0)
    assert torch.equal(augment.light(images, flipped, off, card), plain)
    assert torch.equal(augment.light(images, flipped, replace(off, flip=True), card), plain.flip(3))
    for change in ({"color": 0.1}, {"shift": 0.2}, {"erase": 1}):
        assert not torch.equal(augment.light(images, flipped, replace(off, **change), card), plain)
    steps = str(augment.deit(replace(paper("t", None), flip=False, color=0), card))
    assert "Rotate" in steps and "Solarize" not in steps and "Flip" not in steps


def test_muon_takes_the_step_that_torchs_does():
    torch.manual_seed(0)
    ours, start = torch.nn.Parameter(torch.randn(48, 16)), torch.zeros(48, 16)
    theirs = torch.nn.Parameter(start.copy_(ours.detach()).clone())
    optimizers = [Muon([ours], 0.1, 0.1), torch.optim.Muon([theirs], 0.1, 0.1, adjust_lr_fn="match_rms_adamw")]
    for _ in range(3):
        ours.grad = torch.randn(48, 16)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()  # torch's iterates in bfloat16


def test_muon_unscales_fp16_gradients_itself_and_takes_an_overflow_as_zero():
    def momentum(scaler, factor):
        weight = torch.nn.Parameter(torch.ones(4, 4))
        optimizer = Muon([weight], 0.1, 0)
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        assert weight.isfinite().all()
        return optimizer.state[weight]["momentum"]

    assert torch.equal(
        momentum(torch.amp.GradScaler("cpu"), 3), momentum(torch.amp.GradScaler("cpu", enabled=False), 3)
    )
    assert not momentum(torch.amp.GradScaler("cpu"), torch.inf).any()


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
def test_a_run_of_one_step_has_the_full_rate_and_no_warning(schedule, caplog):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    build_schedule(optimizer, Recipe(epochs=1, schedule=schedule), 1).step_update(0)
    assert (optimizer.param_groups[0]["lr"], caplog.records) == (0.1, [])


@pytest.mark.parametrize(("scores", "said"), [([0.3, 0.4, 0.5, 0.6], True), ([0.5, 0.6, 0.6, 0.6], False)])
def test_a_run_says_when_validation_was_still_rising(bundled, colours, scores, said, capsys):
    history = [{"epoch": epoch, "val_top1": score} for epoch, score in enumerate(scores, 1)]
    conclude(new_run(str(colours), "run", Options()), bundled[1], history)
    assert ("still rising at the end: --epochs 8" in capsys.readouterr().err) == said


def test_a_setting_keeps_its_case_and_a_switch_takes_true_or_false():
    values = read_overrides(None, ['model.act_layer="GELU"', "model.pool=Max", "amp=False", "compile=true"])
    assert values == {"model": {"act_layer": "GELU", "pool": "Max"}, "amp": "off", "compile": "on"}


@pytest.mark.parametrize("resize", ["squash", "pad", "crop"])
def test_deit_shows_a_wide_image_as_the_served_model_sees_it(bundled, resize):
    card = replace(bundled[1], resize=resize, mean=[0, 0, 0], std=[1, 1, 1])
    picture = Image.linear_gradient("L").rotate(90).resize((128, 32)).convert("RGB")
    first_step = augment.deit(replace(paper("t", None), shift=0), card).transforms[0]
    assert np.array_equal(first_step(picture), fit(picture, Geometry(32, resize)))


@pytest.mark.parametrize(("name", "precision"), [("bplat_n", torch.bfloat16), ("mobilenetv3_small_050", None)])
def test_a_cpu_with_bfloat16_uses_it_only_where_it_gains(monkeypatch, name, precision):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert mixed_precision(Recipe(), torch.device("cpu"), timm.create_model(name)) == precision
