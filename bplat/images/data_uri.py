"""Images inside a page or a JSON reply."""

import base64
import io

from PIL import Image


def image_uri(image: Image.Image, form: str = "JPEG", quality: int = 90) -> str:
    image.save(file := io.BytesIO(), form, quality=quality)
    return data_uri(file.getvalue(), f"image/{form.lower()}")


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
