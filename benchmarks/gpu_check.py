"""On a machine with a GPU: the GPU tests, then S's speed in each backend that is installed, into gpu-report.md."""

import platform
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from bplat import BplatError, benchmark
from bplat.export.pictures import bundled_crops
from bplat.export.weights import as_artifact, untrained
from bplat.files import write_atomically
from bplat.runtime.gpu import gpu_name

TARGETS = {1: 4.0, 256: 2.0}  # half precision over eager PyTorch, by batch


def speeds() -> list[str]:
    model, card = untrained("s", 32)
    artifacts = [as_artifact(model, card)]
    if find_spec("onnx") and find_spec("onnxruntime"):
        from bplat.export.exporter import to_graph

        artifacts += [to_graph(model, card, kind, None, bundled_crops(32, 32)) for kind in ("fp32", "fp16", "int8")]
    table = benchmark.measure(benchmark.contenders(artifacts, "cuda:0", 1, max(TARGETS)), card, list(TARGETS), 10, 1)
    lines = [str(table), ""]
    for batch, target in TARGETS.items():
        best = max((r.speed.median for r in table.rows if r.batch == batch and r.backend.endswith("fp16")), default=0)
        lines.append(
            f"fp16 at batch {batch}: {best:.2f}x; the target of {target}x is {'met' if best >= target else 'MISSED'}"
        )
    return lines


def main() -> int:
    gpu_name(0)
    driver = subprocess.getoutput("nvidia-smi --query-gpu=driver_version --format=csv,noheader")
    command = [sys.executable, "-m", "pytest", "-v", "--no-header", "--tb=short", "-m", "gpu", "tests/gpu"]
    print("running the GPU tests, which compile and build engines: this takes minutes", file=sys.stderr)
    tests = subprocess.run(
        command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    report = f"# GPU report\n\n{benchmark.describe_machine()}, driver {driver}, Python {platform.python_version()}\n\n"
    report += f"## Tests\n\n```\n{tests.stdout}```\n"
    try:
        report += "\n## Speed\n\n```\n{}\n```\n".format("\n".join(speeds()))
    finally:
        write_atomically(Path("gpu-report.md"), report)
        print(report)
    return tests.returncode


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BplatError as error:
        sys.exit(f"error: {error}")
