"""Images in a one-file page, which a click enlarges. The audit and the training report both show theirs this way."""

from html import escape
from pathlib import Path

from bplat.data.samples import Sample
from bplat.errors import ImageError
from bplat.images.data_uri import jpeg_uri
from bplat.images.decode import as_seen, open_image
from bplat.progress import printable

VIEWER = Path(__file__).with_name("viewer.html").read_text("utf-8")  # goes into the page once, after its figures


def enlargeable(sample: Sample, size: int = 512) -> str:
    """The HTML to put in a <figure>, before its caption. The page holds the image at `size` px at most."""
    try:
        image = as_seen(open_image(sample.read(), size), size)
        image.thumbnail((size, size))
        source = jpeg_uri(image, quality=80)
    except (ImageError, OSError):  # it has gone since it was read, and its name is shown instead
        source = "data:,"
    file = "" if sample.packed else Path(sample.file).absolute().as_uri()
    name = escape(printable(sample.name))
    return f'<button class="enlarge" title="Enlarge" data-file="{file}"><img src="{source}" alt="{name}"></button>'
