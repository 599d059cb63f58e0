"""Print what an image needs besides bplat itself: requirements.py cpu|tensorrt|tensorrt-rtx

The list changes far less often than the source, so the layer that installs it is kept from one build to the next.
"""

import sys
import tomllib
from pathlib import Path

EXTRAS = {"cpu": ["grpc"], "tensorrt": ["grpc", "cuda", "tensorrt"], "tensorrt-rtx": ["grpc", "cuda", "tensorrt-rtx"]}

if __name__ == "__main__":
    target = sys.argv[1]
    if target not in EXTRAS:
        sys.exit(f"TENSORRT must be tensorrt or tensorrt-rtx, not {target}")
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], "fastapi[opentelemetry]"]  # an image has no pip to add the exporter with
    for extra in EXTRAS[target]:
        lines += project["optional-dependencies"][extra]
    text = "\n".join(lines)
    # The default wheel carries CUDA kernels, which the CPU image would never use.
    print(text.replace("onnxruntime-gpu", "onnxruntime") if target == "cpu" else text)
