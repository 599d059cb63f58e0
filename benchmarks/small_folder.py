"""What a small folder can reach, by each route: python -m benchmarks.small_folder DATA UNLABELLED UNSEEN [ROW...]

Each row trains on one thread and is then scored on UNSEEN, which chooses nothing. The last three rows take as many
steps as "taught" did. Run it again to go on: a finished row is only scored, and an unfinished one resumes.
"""

import json
import resource
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from bplat.evaluation import interval, with_interval
from bplat.model import load_checkpoint

ROWS = ["pretrained", "taught", "default", "no-teacher", "no-unlabelled", "windows-alone"]
BPLAT = [sys.executable, "-m", "bplat"]


def flags(row: str, unlabelled: Path, runs: Path, taught_epochs: int | None) -> list[str]:
    teacher = ["--teacher", str(runs / "pretrained/model.safetensors")]
    taught = [*teacher, "--unlabelled", str(unlabelled), *(["--epochs", str(taught_epochs)] if taught_epochs else [])]
    if row in ("no-teacher", "no-unlabelled"):
        training = load_checkpoint(runs / "taught/model.safetensors")[1].training
        assert training
        pictures = training.images + sum(file.is_file() for file in unlabelled.rglob("*"))
        epochs = ["--epochs", str(training.epochs * pictures // training.images)]
        return epochs if row == "no-teacher" else [*teacher, *epochs]
    return {
        "pretrained": ["--pretrained"],
        "taught": taught,
        "default": [],
        "windows-alone": [*taught, "--set", "model.cluster_heads=0"],
    }[row]


def train(command: list[str], out: Path) -> None:
    """Adds the CPU time to a file beside the run, so that an interrupted run's is counted too."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with subprocess.Popen(command, stdout=sys.stderr) as process, suppress(KeyboardInterrupt):
        process.wait()
    process.wait()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    with out.with_suffix(".seconds").open("a") as file:
        print(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, file=file)
    if process.returncode:
        raise typer.Exit(process.returncode)


def main(
    data: Path,
    unlabelled: Path,
    unseen: Path,
    rows: Annotated[list[str] | None, typer.Argument(help=", ".join(ROWS))] = None,
    runs: Path = Path("runs/small-folder"),
    epochs: Annotated[int | None, typer.Option(help="Of the taught run.", show_default="the recipe's")] = None,
) -> None:
    runs.mkdir(parents=True, exist_ok=True)
    for row in rows or ROWS:
        out = runs / row
        unfinished = (out / "resume.safetensors").exists()
        if unfinished or not (out / "model.safetensors").exists():
            command = [*BPLAT, "train", "--data", str(data), "--out", str(out), "--threads", "1"]
            train(command + flags(row, unlabelled, runs, epochs) + ["--resume"] * unfinished, out)
        command = [*BPLAT, "eval", "--data", str(unseen), "--model", str(out / "model.safetensors"), "--json"]
        score = json.loads(subprocess.check_output([*command, "--threads", "1"]))
        top1 = with_interval(score["top1"], interval(round(score["top1"] * score["images"]), score["images"]))
        minutes = sum(map(float, out.with_suffix(".seconds").read_text().split())) / 60
        print(f"{row}: {top1} of {score['images']} unseen images, {minutes:.1f} CPU-minutes", flush=True)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command(help=__doc__)(main)
    app()
