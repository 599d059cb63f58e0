"""The commands of benchmarks/paper.py, run on a narrow network and a few drawn images."""

from pathlib import Path

import pytest

from benchmarks.paper import commands
from bplat.training.run.fit import Run
from tests.images import write_classes

BRIEF = ["--epochs", "1", "--set", "model.depth=1", "--set", "model.width=48", "--threads", "1", "--device", "cpu"]


@pytest.mark.parametrize(
    ("table", "setting", "values"),
    [
        ("sizes", "heads", [4, 8, 12]),
        ("branches", "cluster_heads", [0, 4, 2]),
        ("heads", "cluster_heads", [1, 2, 3]),
        ("cluster-size", "clusters", [16, 4, 2]),
    ],
)
def test_each_row_has_the_papers_recipe_and_its_own_setting(cli, monkeypatch, table, setting, values):
    def set_up_only(run):
        setups.append(run.setup)
        raise KeyboardInterrupt

    setups = []
    monkeypatch.setattr(Run, "fit", set_up_only)
    write_classes(Path("data"), {"blue": 3, "red": 3})
    for command in commands(table, "data", [*BRIEF, "--img-size", "32"]):
        if command[0] == "train":
            assert cli(*command).code == 130
    assert [getattr(setup.model.config, setting) for setup in setups] == values
    assert {(setup.model.config.grid, setup.recipe.augment) for setup in setups} == {(16, "deit")}


def test_a_domainnet_row_is_trained_once_and_scored_on_its_test_list(cli):
    for split in ("train", "test"):
        files = sorted(write_classes(Path("data", split, "clipart"), {"blue": 3, "red": 3}).rglob("*.png"))
        lines = [f"{file.relative_to('data')} {int(file.parent.name == 'red')}\n" for file in files]
        Path(f"data/clipart_{split}.txt").write_text("".join(lines))
    train, score, *others = commands("domainnet", "data", BRIEF)
    assert len(others) == 22
    assert "224 px (crop), patch 16" in cli(*train).err
    assert "test" in cli(*score).out.splitlines()[0]
    assert next(commands("domainnet", "data", BRIEF)) == score
