"""An inherited S beside its parent, as `bplat export` writes them: python -m benchmarks.parent PARENT.onnx S.onnx ...

Each file is timed in its faster backend, beside the first: alone, in a batch, and on two threads.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import typer

from bplat.benchmark import Times, contenders, describe_machine, race
from bplat.images.bundled import bundled_crops
from bplat.runtime.artifact import read_artifact


def fastest(files: Sequence[Path], threads: int = 1, batch: int = 1, rounds: int = 7) -> dict[Path, tuple[str, Times]]:
    """Each file's faster backend on this CPU, and its times."""
    calls, names = dict[str, Callable[[], object]](), {}
    for file in files:
        artifact = read_artifact(file)
        names[file], images = contenders([artifact], "cpu", threads, batch), bundled_crops(batch, artifact.card.size)
        calls |= {f"{file} {name}": partial(run, images) for name, run in names[file].items()}
    times = race(calls, rounds, turn=0.4)  # long enough for two threads to settle on two cores
    best = {file: min(names[file], key=lambda name: times[f"{file} {name}"].median) for file in files}
    return {file: (name, times[f"{file} {name}"]) for file, name in best.items()}


def main(files: list[Path]) -> None:
    print(describe_machine())
    for threads, batch in [(1, 1), (1, 32), (2, 1)]:
        print(f"{threads} thread(s), batch {batch}: ms an image, and the speed over the first")
        results = fastest(files, threads, batch)
        for file, (name, times) in results.items():
            print(f"  {file}, {name}: {1e3 * times.median / batch:.1f}, {times.speed_over(results[files[0]][1])}")


if __name__ == "__main__":
    typer.run(main)
