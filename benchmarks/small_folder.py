"""What a small folder can reach, and at what speed: python -m benchmarks.small_folder DATA UNLABELLED UNSEEN [ROW...]

Each row trains on one thread, and a run that is already there is kept. It is exported in fp32 and int8, timed in each
backend that takes it, and scored on UNSEEN, which chooses nothing, in the fastest. This prints the README's table, and
draws its plot.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.parent import fastest
from bplat import BplatError, evaluate, export_onnx
from bplat.evaluation.accuracy import with_interval
from bplat.evaluation.summary import Evaluation
from bplat.progress import note

T = "--variant t --pretrained --epochs 7"
TAUGHT = "--teacher {runs}/dinov2-140/model.safetensors"
TABLE = {  # a row's title, and its flags
    "dinov2-140": ("DINOv2-small frozen, 140 px", "--pretrained"),
    "dinov2-112": ("DINOv2-small frozen, 112 px", "--pretrained --img-size 112"),
    "dinov2-84": ("DINOv2-small frozen, 84 px", "--pretrained --img-size 84"),
    "s-unlabelled": ("S inherited, with unlabelled", "--variant s --pretrained --unlabelled {unlabelled}"),
    "s": ("S inherited", "--variant s --pretrained"),
    "mobilenetv4": ("MobileNetV4 frozen", "--arch mobilenetv4_conv_small.e2400_r224_in1k --pretrained --freeze"),
    "mobilenet": ("MobileNetV3 fine-tuned", "--arch mobilenetv3_small_100.lamb_in1k --pretrained"),
    "n-taught": ("n taught, with unlabelled", f"{TAUGHT} --unlabelled {{unlabelled}}"),
}
WINDOWS = "--set model.cluster_heads=0"
OTHERS = {
    "t": T,
    "t-windows": f"{T} {WINDOWS}",
    "n-taught-windows": f"{TAUGHT} --unlabelled {{unlabelled}} {WINDOWS}",
    "n-taught-long": f"{TAUGHT} --unlabelled {{unlabelled}} --epochs 370",
    "n-taught-labelled": f"{TAUGHT} --epochs 244",  # as many steps as n-taught takes on the flowers
    "n-long": "--epochs 244",
}
FLAGS = {row: flags for row, (_, flags) in TABLE.items()} | OTHERS
RUNS = Path("runs/small-folder")


def train(row: str, data: Path, unlabelled: Path) -> float:
    """The run's CPU-minutes."""
    out, record = RUNS / row, RUNS / f"{row}.seconds"
    if not record.exists():
        flags = [word.format(runs=RUNS, unlabelled=unlabelled) for word in FLAGS[row].split()]
        flags += ["--data", str(data), "--out", str(out), "--threads", "1", "--overwrite"]
        before = os.times()
        subprocess.run([sys.executable, "-m", "bplat", "train", *flags], stdout=sys.stderr, check=True)
        after = os.times()
        record.write_text(
            str(after.children_user + after.children_system - before.children_user - before.children_system)
        )
    return float(record.read_text()) / 60


def export(row: str, data: Path) -> list[Path]:
    """The run's model in each precision that passes the gate."""
    for precision in ("fp32", "int8"):
        try:
            if not (graph := RUNS / row / f"{precision}.onnx").exists():
                export_onnx(RUNS / row / "model.safetensors", graph, data=data, precision=precision, threads=1)
        except BplatError as error:
            note(f"{row} in {precision}: {error}")
    return sorted((RUNS / row).glob("*.onnx"))


def draw(points: dict[str, tuple[float, Evaluation]], path: Path) -> None:
    """Each row's milliseconds and scores, by its title."""
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    for title, (milliseconds, scores) in points.items():
        score, low, high = (100 * share for share in (scores.top1, *scores.top1_interval))
        colour = "#777" if title.startswith(("DINO", "Mobile")) else "#1f5fbf"
        axes.errorbar(milliseconds, score, [[score - low], [high - score]], fmt="o", color=colour, elinewidth=0.6)
        side, offset = (
            ("right", -6) if title.endswith(("84 px", "fine-tuned")) else ("left", 6)
        )  # clear of its neighbours
        axes.annotate(title, (milliseconds, score), (offset, -3), textcoords="offset points", ha=side, color=colour)
    axes.set(xscale="log", xlabel="milliseconds an image, on one CPU thread", ylabel="top-1 on unseen images, %")
    axes.set_xlim(right=2.5 * max(milliseconds for milliseconds, _ in points.values()))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    figure.savefig(path, dpi=100)


def main(
    data: Path,
    unlabelled: Path,
    unseen: Path,
    rows: Annotated[list[str] | None, typer.Argument(help=", ".join(FLAGS), show_default="the table's")] = None,
    plot: Path = Path("docs/small-folder.png"),
) -> None:
    RUNS.mkdir(parents=True, exist_ok=True)
    minutes = {row: train(row, data, unlabelled) for row in rows or TABLE}
    files = {row: export(row, data) for row in minutes}
    timed, points = fastest([file for row in files for file in files[row]]), {}
    print("| model | top-1 on unseen images | ms an image | fastest as | CPU-minutes to train |\n" + "| --- " * 5 + "|")
    for row in minutes:
        file = min(files[row], key=lambda file: timed[file][1].median)
        (runtime, times), title = timed[file], TABLE[row][0] if row in TABLE else row
        scores = evaluate(file, unseen, split="all", backend=runtime.split()[0], device="cpu")
        points[title], top1 = (1e3 * times.median, scores), with_interval(scores.top1, scores.top1_interval)
        print(f"| {title} | {top1} | {1e3 * times.median:.1f} | {runtime} | {minutes[row]:.1f} |")
    if not rows:
        draw(points, plot)


if __name__ == "__main__":
    typer.run(main)
