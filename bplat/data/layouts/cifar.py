"""CIFAR-10 and CIFAR-100 by name, downloaded and checksummed by torchvision."""

import io

from torchvision import datasets

from bplat.data.files import Exclusion
from bplat.data.findings import Entry, Findings
from bplat.data.samples import Spool
from bplat.errors import BplatError, first_line
from bplat.files import cache_folder


def read_cifar(name: str, exclusion: Exclusion) -> Findings:
    source = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
    spool, entries = Spool(), []
    for split in ("train", "test"):
        try:
            images = source(cache_folder() / "datasets", train=split == "train", download=True)
        except (OSError, RuntimeError) as error:
            raise BplatError(f"cannot download {name}: {first_line(error)}") from error
        for number, (image, label) in enumerate(images):
            if exclusion.takes(f"{split}#{number}"):
                continue
            image.save(encoded := io.BytesIO(), "BMP")
            packed = spool.add(encoded.getvalue())
            entries.append(Entry(f"{split}#{number}", name, images.classes[label], split, packed=packed))
    return Findings("downloaded by torchvision", entries, declared_classes=images.classes)
