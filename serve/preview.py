"""What the model sees of a picture, for a browser, which cannot show every format that the service accepts."""

import base64
import io
from dataclasses import dataclass

from PIL import Image

from bplat.card import Resize
from bplat.images.fit import Box, field_of_view

PREVIEW_SIZE = 512  # the longer side, at most


@dataclass(frozen=True)
class Preview:
    image: str  # a data: URI
    view: Box  # what it covers, in fractions of the upright image


def draw_preview(upright: Image.Image, resize: Resize) -> Preview:
    """Undistorted, and without the padding that the model may see round it."""
    width, height = upright.size
    left, top, right, bottom = (min(max(edge, 0.0), 1.0) for edge in field_of_view(width, height, resize))
    seen_width, seen_height = (right - left) * width, (bottom - top) * height
    scale = min(1, PREVIEW_SIZE / max(seen_width, seen_height))
    size = max(1, round(seen_width * scale)), max(1, round(seen_height * scale))
    picture = upright.resize(
        size, Image.Resampling.BICUBIC, (left * width, top * height, right * width, bottom * height)
    )
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=90)
    return Preview(f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}", (left, top, right, bottom))
