"""Time and memory an image in ONNX Runtime, as the batch and the input grow. Linux only."""

import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import typer

from bplat import Classifier
from bplat.images.drawn import drawn_images


def memory_mb(field: str = "VmRSS", process: int | str = "self") -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) / 1024 if found else 0.0


def measure(graph: Path, batch: int) -> tuple[float, float]:
    """In a process of its own: the least milliseconds an image in three seconds of calls, and the memory held."""
    classifier = Classifier(graph, backend="onnxruntime", device="cpu", threads=1)
    images, times = drawn_images(range(batch), classifier.card.size), list[float]()
    while sum(times) < 3:
        start = time.perf_counter()
        classifier.logits(images)
        times.append(time.perf_counter() - start)
    return 1e3 * min(times) / batch, memory_mb()


def main(variant: str = "n") -> None:
    from bplat.benchmark import describe_machine
    from bplat.export.exporter import to_graph
    from bplat.export.weights import untrained

    print(f"{variant}, untrained, one thread, {describe_machine()}\npx   batch  ms/image  MB held")
    with tempfile.TemporaryDirectory() as folder:
        for size, batches in {32: [1, 4, 16, 64, 256], 224: [1], 448: [1]}.items():
            graph = Path(folder, f"{size}.onnx")
            graph.write_bytes(to_graph(*untrained(variant, size)).content)
            for batch in batches:
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    milliseconds, memory = pool.apply(measure, (graph, batch))
                print(f"{size:<4} {batch:>5}  {milliseconds:>8.2f}  {memory:>7.0f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
