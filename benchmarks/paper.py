"""One of the paper's tables, row by row: python -m benchmarks.paper TABLE DATA [flags of bplat train]

Run it again to go on: a finished row is only scored, and an unfinished one resumes.
"""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import typer

Table = Literal["sizes", "domainnet", "branches", "heads", "cluster-size"]
DOMAINS = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")


def rows(table: Table, data: str) -> dict[str, tuple[str, str]]:
    """Each row's name, data and flags."""
    if table == "domainnet":
        return {
            f"{domain}-{name}": (f"{data}/{domain}_train.txt", f"{flags} --img-size 224")
            for domain in DOMAINS
            for name, flags in {"t": "--variant t", "resnet50": "--arch resnet50"}.items()
        }
    heads = "--variant t --set model.cluster_heads="
    tables = {
        "sizes": {variant: f"--variant {variant}" for variant in "tsb"},
        "branches": {"windows": f"{heads}0", "clusters": f"{heads}4", "both": f"{heads}2"},
        "heads": {f"{count}-cluster-heads": f"{heads}{count}" for count in (1, 2, 3)},
        "cluster-size": {f"{256 // count}-tokens": f"--variant t --set model.clusters={count}" for count in (16, 4, 2)},
    }
    return {name: (data, flags) for name, flags in tables[table].items()}


def commands(table: Table, data: str, extra: list[str]) -> Iterator[list[str]]:
    for name, (source, flags) in rows(table, data).items():
        out = Path("runs", f"paper-{Path(data).resolve().name}-{name}")
        unfinished = (out / "resume.safetensors").exists()
        if unfinished or not (out / "model.safetensors").exists():
            train = ["train", "--data", source, "--recipe", "paper", "--out", str(out), *flags.split(), *extra]
            yield train + ["--resume"] * unfinished
        else:
            print(f"{out} is finished and keeps its own settings: remove it to train it again")
        yield ["eval", "--data", source, "--model", str(out / "model.safetensors")]


def main(context: typer.Context, table: Table, data: str) -> None:
    for command in commands(table, data, context.args):
        print("bplat", *command, flush=True)
        if status := subprocess.call([sys.executable, "-m", "bplat", *command]):
            raise typer.Exit(status)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
    app.command(help=__doc__, context_settings=app.info.context_settings)(main)
    app()
