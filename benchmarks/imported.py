"""An imported model beside its source: `python -m benchmarks.imported FILE.onnx SOURCE PHOTOS`

FILE.onnx is what `bplat import SOURCE` wrote, for a timm or transformers model. The answers are compared from the
files in PHOTOS. The speed is compared with torch's own export of the source, in ONNX Runtime, from uint8 pixels.
"""

from pathlib import Path

import numpy as np
import torch
import typer
from PIL import Image

from bplat import Classifier
from bplat.benchmark import race
from bplat.images.fit import to_input
from bplat.importing.conversion import ForeignModule
from bplat.importing.preprocessing import run_pipeline
from bplat.importing.sources import open_source
from bplat.importing.weights import Weights
from bplat.runtime.onnxruntime.session import open_session


def main(file: Path, source: str, photos: Path, images: int = 200, rounds: int = 15) -> None:
    torch.set_num_threads(1)
    ours, opened = (
        Classifier(file, backend="onnxruntime", device="cpu", threads=1),
        open_source(source, None, {}, None, False),
    )
    # The source's pipeline ignores a colour profile, which ours applies.
    paths = [path for path in sorted(photos.rglob("*.jpg")) if "icc_profile" not in Image.open(path).info]
    paths = paths[:: max(1, len(paths) // images)][:images]
    assert opened.pipeline
    inputs = run_pipeline(opened.pipeline, [Image.open(path).convert("RGB") for path in paths])
    network = opened.network.module if isinstance(opened.network, Weights) else opened.network
    assert isinstance(network, torch.nn.Module)
    module = ForeignModule(network, ours.card, inputs[:2])
    pixels = np.stack([to_input(path.read_bytes(), ours.card.geometry) for path in paths])
    found, expected = (torch.from_numpy(logits).softmax(1) for logits in (ours.logits(pixels), module.run(inputs)))
    kept, error = (found.argmax(1) == expected.argmax(1)).float().mean(), (found - expected).abs().amax(1).median()
    print(f"{len(paths)} files: {kept:.1%} keep their class, and scores differ by a median of {error:.1g}")

    example = torch.from_numpy(inputs[:2])
    program = torch.onnx.export(module, (example,), input_names=["x"], dynamic_shapes=({0: "batch"},), verbose=False)
    assert program
    session, image = open_session(program.model_proto.SerializeToString(), 1), pixels[:1]
    mean, std = (255 * np.array(values, np.float32)[:, None, None] for values in (ours.card.mean, ours.card.std))

    def theirs() -> object:
        return session.run(None, {"x": (image.transpose(0, 3, 1, 2).astype(np.float32, order="C") - mean) / std})

    times = race({"ours": lambda: ours.logits(image), "theirs": theirs}, rounds)
    print(f"{times['ours'].median * 1e3:.1f} ms, {times['ours'].speed_over(times['theirs'])} times the source's speed")


if __name__ == "__main__":
    typer.run(main)
