"""S in fp16 in one GPU backend, beside eager PyTorch: `python -m benchmarks.gpu_speed BACKEND BATCH...`"""

import sys
from importlib.util import find_spec

import torch

from bplat import BplatError, benchmark, pretrained
from bplat.model import load_checkpoint
from bplat.model.pixels import PixelModel
from bplat.runtime.artifact import read_artifact
from bplat.runtime.backend import Pixels
from bplat.runtime.loaded import LoadedModel
from bplat.runtime.torch_backend import Halved

PACKAGES = {"torch": ["torch"], "onnxruntime": ["onnxruntime"], "tensorrt": ["tensorrt", "tensorrt_rtx"]}


def main(backend: str, batches: list[int]) -> None:
    """Each is timed from pixels in the host's memory to answers there."""
    if not any(map(find_spec, PACKAGES[backend])):
        print(f"skipped: {backend} is not installed")
        return
    checkpoint = artifact = read_artifact(pretrained.CHECKPOINTS["s"])
    model, card = load_checkpoint(checkpoint.path)
    if backend != "torch":
        from bplat.export.api import gate_for

        artifact = gate_for(model, card).graph("fp16")
    eager = LoadedModel(checkpoint, device="cuda", precision="fp32", max_batch=max(batches))
    fast = LoadedModel(artifact, backend=backend, device="cuda", precision="fp16", max_batch=max(batches))
    print(*fast.notes, sep="\n")
    halved = Halved(PixelModel(model.cuda(), card))

    def eager_fp16(images: Pixels) -> object:
        return [output.cpu() for output in halved(torch.from_numpy(images).cuda())]

    contenders = {"eager PyTorch fp32": eager.run, "eager PyTorch fp16": eager_fp16, f"{backend} fp16": fast.run}
    print(benchmark.measure(contenders, card, batches, 10, 1))


if __name__ == "__main__":
    try:
        main(sys.argv[1], [int(batch) for batch in sys.argv[2:]])
    except BplatError as error:
        sys.exit(f"error: {error}")
