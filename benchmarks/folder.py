"""The peak memory of `bplat classify FOLDER` at 10,000 and at 100,000 files. A tiny model keeps it short."""

import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks.growth import memory_mb
from bplat.export.exporter import to_graph
from bplat.export.weights import untrained

if __name__ == "__main__":
    Image.new("RGB", (16, 16), "red").save(image := io.BytesIO(), "JPEG")
    with tempfile.TemporaryDirectory() as name:
        Path(name, "m.onnx").write_bytes(to_graph(*untrained("n", 8, width=16, depth=1)).content)
        for first, count in ((0, 10_000), (10_000, 100_000)):
            for number in range(first, count):
                Path(name, f"{number}.jpg").write_bytes(image.getvalue())
            flags = ["--model", f"{name}/m.onnx", "--backend", "onnxruntime", "--format", "csv"]
            command, peak = [sys.executable, "-m", "bplat", "classify", name, *flags], 0.0
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                while process.poll() is None:
                    peak = max(peak, memory_mb("VmHWM", process.pid))
                    time.sleep(0.1)
            print(f"{count} files: exit {process.returncode}, peak {peak:.0f} MB")
