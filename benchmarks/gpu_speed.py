"""S in fp16 in one GPU backend, beside eager PyTorch: `python -m benchmarks.gpu_speed BACKEND BATCH...`"""

import sys
from importlib.util import find_spec

from bplat import BplatError, benchmark
from bplat.export.weights import as_artifact, untrained
from bplat.runtime.loaded import LoadedModel

PACKAGES = {"torch": ["torch"], "onnxruntime": ["onnxruntime"], "tensorrt": ["tensorrt", "tensorrt_rtx"]}


def main(backend: str, batches: list[int]) -> None:
    if not any(map(find_spec, PACKAGES[backend])):
        print(f"skipped: {backend} is not installed")
        return
    model, card = untrained("s", 32)
    checkpoint = artifact = as_artifact(model, card)
    if backend != "torch":
        from bplat.export.exporter import to_graph

        artifact = to_graph(model, card, "fp16")
    eager = LoadedModel(checkpoint, device="cuda", precision="fp32", max_batch=max(batches))
    fast = LoadedModel(artifact, backend=backend, device="cuda", precision="fp16", max_batch=max(batches))
    print(*fast.notes, sep="\n")
    print(benchmark.measure({"eager PyTorch fp32": eager.run, f"{backend} fp16": fast.run}, card, batches, 10, 1))


if __name__ == "__main__":
    try:
        main(sys.argv[1], [int(batch) for batch in sys.argv[2:]])
    except BplatError as error:
        sys.exit(f"error: {error}")
