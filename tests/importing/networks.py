"""Small networks whose answers depend on every pixel, and what their authors' own code would give them."""

from importlib.resources import files

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import transforms

from bplat import Classifier

CLASSES = ["zebra", "crane", "ant", "crane"]  # not in order, and one of them twice
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]
FLAGS = {"classes": CLASSES, "img_size": 32, "resize": "crop", "crop_pct": 0.8, "interpolation": "bilinear"}
FLAGS |= {"mean": MEAN, "std": STD, "threads": 1}
PHOTOS = [str(files("bplat.export") / "photos" / name) for name in ("chelsea.jpg", "coffee.jpg")]
RESIZE = transforms.Compose([transforms.Resize(40), transforms.CenterCrop(32), transforms.ToTensor()])
TRANSFORM = transforms.Compose([RESIZE, transforms.Normalize(MEAN, STD)])


def network(name="test_resnet", seed=0, **arguments):
    torch.manual_seed(seed)
    model = timm.create_model(name, num_classes=len(CLASSES), **arguments)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


def inputs(transform=TRANSFORM):
    return torch.stack([transform(small_photo(photo)) for photo in PHOTOS])


def small_photo(path):
    return Image.open(path).convert("RGB").crop((100, 50, 261, 170))


def assert_answers(file, logits, tolerance=3e-4, **options):
    """The imported file gives PHOTOS the scores that these logits mean, under the same names."""
    expected = torch.as_tensor(logits).detach().softmax(1).numpy()
    assert np.ptp(expected, axis=0).max() > 1e-3, "the network ignores its input"
    with Classifier(file, device="cpu", threads=1, **options) as model:
        for scores, answer in zip(expected, model.classify_many(map(small_photo, PHOTOS)), strict=True):
            assert [(p.label, p.score) for p in sorted(answer, key=lambda p: p.index)] == [
                (name, pytest.approx(score, abs=tolerance)) for name, score in zip(CLASSES, scores, strict=True)
            ]
        return model.card
