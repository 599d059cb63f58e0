"""On a machine with a GPU: the GPU tests, then S's speed. `python -m benchmarks.gpu_check [STEP...]`

Each step is a process of its own that ends within ten minutes. Its output is shown as it comes, and is appended to
gpu-report.md, so that a check which is cut short loses nothing.
"""

import platform
import subprocess
import sys
import threading
from pathlib import Path

from bplat import BplatError
from bplat.benchmark import describe_machine
from bplat.runtime.gpu import gpu_name

REPORT = Path("gpu-report.md")
STEP_SECONDS = 570
PYTEST = ["-m", "pytest", "-v", "-s", "--no-header", "--tb=short", "tests/gpu", "-k"]
SPEED = ["-m", "benchmarks.gpu_speed"]
STEPS = {
    "driver": [*PYTEST, "test_the_driver"],
    "torch": [*PYTEST, "test_torch and bundled_n"],
    "torch-s": [*PYTEST, "test_torch and bundled_s"],
    "onnxruntime": [*PYTEST, "test_graph and onnxruntime"],
    "tensorrt": [*PYTEST, "test_graph and tensorrt"],
    "training": [*PYTEST, "test_training"],
    "speed-torch-1": [*SPEED, "torch", "1"],  # each batch size is a compilation of several minutes
    "speed-torch-256": [*SPEED, "torch", "256"],
    "speed-onnxruntime": [*SPEED, "onnxruntime", "1", "256"],
    "speed-tensorrt": [*SPEED, "tensorrt", "1", "256"],
}


def record(text: str) -> None:
    print(text, end="", flush=True)
    with REPORT.open("a", encoding="utf-8") as report:
        report.write(text)


def run_step(name: str) -> bool:
    record(f"\n## {name}\n\n```\n")
    command, root = [sys.executable, "-u", *STEPS[name]], Path(__file__).parents[1]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        limit = threading.Timer(STEP_SECONDS, process.kill)
        limit.start()
        try:
            for line in process.stdout or ():
                record(line)
            status = process.wait()
            too_slow = not limit.is_alive()
        finally:
            limit.cancel()
    verdict = f"stopped after {STEP_SECONDS} s" if too_slow else f"exit status {status}"
    record(f"```\n\n{name}: {verdict}\n")
    return status == 0


def main(names: list[str]) -> int:
    if unknown := [name for name in names if name not in STEPS]:
        raise BplatError(f"there is no step {unknown[0]!r}: choose among {', '.join(STEPS)}")
    gpu_name(0)
    driver = subprocess.getoutput("nvidia-smi --query-gpu=driver_version --format=csv,noheader")
    record(f"\n# {describe_machine()}, driver {driver}, Python {platform.python_version()}\n")
    passed = [run_step(name) for name in names or STEPS]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except BplatError as error:
        sys.exit(f"error: {error}")
