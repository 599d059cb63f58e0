"""Pages that are one file, with their images inside: the audit and the training report. Both extend base.html."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jinja2

from bplat.data.dataset import Sample
from bplat.errors import ImageError
from bplat.images.data_uri import image_uri
from bplat.images.decode import decode
from bplat.machine import map_ahead
from bplat.progress import printable


def render(template: Path, **values: object) -> str:
    """Users' text is escaped, and made printable."""
    loader = jinja2.FileSystemLoader([template.parent, Path(__file__).parent])
    environment = jinja2.Environment(loader=loader, autoescape=True, finalize=_shown)
    environment.filters |= {"commas": "{:,}".format, "file_uri": lambda file: Path(file).absolute().as_uri()}
    return environment.get_template(template.name).render(values)


def _shown(value: object) -> object:
    """A macro's output, which has `__html__`, keeps its line breaks."""
    if isinstance(value, str) and not hasattr(value, "__html__") and not value.isprintable():
        return printable(value)
    return value


def thumbnails(samples: Sequence[Sample], size: int = 512) -> dict[Sample, str]:
    """Data URIs, of at most `size` px. An enlarged image comes from its file instead, where that can be shown."""
    return dict(zip(samples, map_ahead(partial(_thumbnail, size), samples), strict=True))


def _thumbnail(size: int, sample: Sample) -> str:
    try:
        image = decode(sample.read(), size)
    except (ImageError, OSError):  # it has gone since it was read, and its name is shown instead
        return "data:,"
    image.thumbnail((size, size))
    return image_uri(image, quality=80)
