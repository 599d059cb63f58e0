"""What a small folder can reach, and at what speed: python -m benchmarks.small_folder DATA UNLABELLED UNSEEN [ROW...]

Each row trains on one thread. It is exported in fp32 and int8, timed in each backend that takes it, and scored on
UNSEEN, which chooses nothing, in the fastest. This prints the README's table, and draws its plot. Run it again to go
on: finished work is kept, and an unfinished run resumes. Rows that are not in the table are only trained and scored.
"""

import json
import resource
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from bplat import BplatError, Classifier, export_onnx
from bplat.data.loading import load
from bplat.data.sources import open_dataset
from bplat.evaluation import interval, with_interval
from bplat.progress import note
from bplat.timing import race

MOBILENET = "--arch mobilenetv3_small_100.lamb_in1k --pretrained"
T = "--variant t --pretrained --epochs 7"
TAUGHT = "--teacher {runs}/dinov2-140/model.safetensors"
TABLE = {  # a row's title, and its flags
    "dinov2-140": ("DINOv2-small frozen, 140 px", "--pretrained"),
    "dinov2-112": ("DINOv2-small frozen, 112 px", "--pretrained --img-size 112"),
    "dinov2-84": ("DINOv2-small frozen, 84 px", "--pretrained --img-size 84"),
    "s-unlabelled": ("S inherited, with unlabelled", "--variant s --pretrained --unlabelled {unlabelled}"),
    "s": ("S inherited", "--variant s --pretrained"),
    "t": ("T inherited", T),
    "mobilenetv4": ("MobileNetV4 frozen", "--arch mobilenetv4_conv_small.e2400_r224_in1k --pretrained --freeze"),
    "mobilenet": ("MobileNetV3 fine-tuned", MOBILENET),
    "mobilenet-frozen": ("MobileNetV3 frozen", f"{MOBILENET} --freeze"),
    "n-taught": ("n taught, with unlabelled", f"{TAUGHT} --unlabelled {{unlabelled}}"),
    "n": ("n from scratch", ""),
}
WINDOWS = "--set model.cluster_heads=0"
OTHERS = {
    "t-seed-1": f"{T} --seed 1",
    "t-windows": f"{T} {WINDOWS}",
    "t-windows-seed-1": f"{T} {WINDOWS} --seed 1",
    "n-taught-windows": f"{TAUGHT} --unlabelled {{unlabelled}} {WINDOWS}",
    "n-taught-long": f"{TAUGHT} --unlabelled {{unlabelled}} --epochs 370",
    "n-taught-labelled": f"{TAUGHT} --epochs 244",  # as many steps as n-taught takes on the flowers
    "n-long": "--epochs 244",
}
FLAGS = {row: flags for row, (_, flags) in TABLE.items()} | OTHERS
BACKENDS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
ROUNDS = 9


@dataclass(frozen=True)
class Result:
    title: str
    right: int
    images: int
    milliseconds: float
    runtime: str
    minutes: float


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


def trained(row: str, data: Path, unlabelled: Path, runs: Path) -> float:
    """The run's CPU-minutes."""
    out = runs / row
    unfinished = (out / "resume.safetensors").exists()
    if unfinished or not (out / "model.safetensors").exists():
        command = [sys.executable, "-m", "bplat", "train", "--data", str(data), "--out", str(out), "--threads", "1"]
        flags = [word.format(runs=runs, unlabelled=unlabelled) for word in FLAGS[row].split()]
        train(command + flags + ["--resume"] * unfinished, out)
    return sum(map(float, out.with_suffix(".seconds").read_text().split())) / 60


def served(run: Path, data: Path) -> dict[str, Classifier]:
    """The run's model in each precision that passes the gate, and each backend that passes the self-test."""
    classifiers = {}
    for precision in ("fp32", "int8"):
        graph = run / f"{precision}.onnx"
        try:
            if not graph.exists():
                export_onnx(run / "model.safetensors", graph, data=data, precision=precision, images=64, threads=1)
            for backend, name in BACKENDS.items():
                classifiers[f"{name}, {precision}"] = Classifier(graph, backend=backend, device="cpu", threads=1)
        except BplatError as error:
            note(f"{run.name} in {precision}: {error}")
    return classifiers


def scored(classifier: Classifier, unseen: Path, record: Path) -> tuple[int, int]:
    """The right answers, and the images."""
    if not record.exists():
        card, samples = classifier.card, open_dataset(unseen).splits["train"]
        answers = [
            card.classes[classifier.logits(item.pixels[None]).argmax()] == item.sample.label
            for item in load(samples, card.geometry, "scoring")
        ]
        record.write_text(json.dumps([sum(answers), len(answers)]))
    right, images = json.loads(record.read_text())
    return right, images


def top1(right: int, images: int) -> str:
    return with_interval(right / images, interval(right, images))


def draw(results: list[Result], path: Path) -> None:
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    for result in results:
        score, (low, high) = 100 * result.right / result.images, 100 * np.array(interval(result.right, result.images))
        colour = "#777" if result.title.startswith(("DINO", "Mobile")) else "#1f5fbf"
        axes.errorbar(
            result.milliseconds, score, [[score - low], [high - score]], fmt="o", color=colour, elinewidth=0.6
        )
        side, offset = ("right", -6) if result.title.startswith("S ") else ("left", 6)  # clear of DINOv2's
        point = result.milliseconds, score
        axes.annotate(result.title, point, (offset, -3), textcoords="offset points", ha=side, color=colour)
    axes.set(xscale="log", xlabel="milliseconds an image, on one CPU thread", ylabel="top-1 on unseen pictures, %")
    axes.set_xlim(right=4 * max(result.milliseconds for result in results))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    figure.savefig(path, dpi=100)


def main(
    data: Path,
    unlabelled: Path,
    unseen: Path,
    rows: Annotated[list[str] | None, typer.Argument(help=", ".join(FLAGS), show_default="the table's")] = None,
    runs: Path = Path("runs/small-folder"),
    plot: Path = Path("docs/small-folder.png"),
    timed: Annotated[bool, typer.Option(help="Otherwise, score each checkpoint and export nothing.")] = True,
) -> None:
    runs.mkdir(parents=True, exist_ok=True)
    minutes = {row: trained(row, data, unlabelled, runs) for row in rows or TABLE}
    contenders = {row: served(runs / row, data) for row in minutes if timed and row in TABLE}
    for row in [row for row in minutes if not contenders.get(row)]:
        eager = Classifier(runs / row / "model.safetensors", device="cpu", threads=1)
        print(f"{row}: {top1(*scored(eager, unseen, runs / row / 'eager.json'))}, {minutes[row]:.1f} CPU-minutes")

    calls = {}
    for row, classifiers in contenders.items():
        for runtime, classifier in classifiers.items():
            card = classifier.card
            picture = next(load(open_dataset(data).splits["train"][:1], card.geometry, "reading"))
            calls[f"{row} {runtime}"] = partial(classifier.logits, picture.pixels[None])
    times = race(calls, ROUNDS)
    results = []
    for row, classifiers in contenders.items():
        if classifiers:
            seconds, runtime = min((times[f"{row} {runtime}"].median, runtime) for runtime in classifiers)
            right, images = scored(classifiers[runtime], unseen, runs / row / f"{runtime}.json")
            results.append(Result(TABLE[row][0], right, images, 1000 * seconds, runtime, minutes[row]))
    if results:
        print("| model | top-1 on unseen pictures | ms an image | fastest as | CPU-minutes to train |")
        print("| --- " * 5 + "|")
        for r in results:
            print(f"| {r.title} | {top1(r.right, r.images)} | {r.milliseconds:.1f} | {r.runtime} | {r.minutes:.1f} |")
        draw(results, plot)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command(help=__doc__)(main)
    app()
