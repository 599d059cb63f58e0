"""CIFAR-10 and CIFAR-100 by name, downloaded and checksummed by torchvision."""

import io

from torchvision import datasets

from bplat.data.samples import Dataset, Sample, Spool
from bplat.errors import BplatError, first_line
from bplat.files import cache_folder


def read_cifar(name: str) -> Dataset:
    source = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
    spool, splits = Spool(), dict[str, list[Sample]]()
    for split in ("train", "test"):
        try:
            images = source(cache_folder() / "datasets", train=split == "train", download=True)
        except (OSError, RuntimeError) as error:
            raise BplatError(f"cannot download {name}: {first_line(error)}") from error
        splits[split] = []
        for number, (image, label) in enumerate(images):
            image.save(encoded := io.BytesIO(), "BMP")
            splits[split].append(spool.add(f"{split}#{number}", images.classes[label], encoded.getvalue()))
    return Dataset(name, images.classes, splits, "downloaded by torchvision")
