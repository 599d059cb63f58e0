"""Either view as a figure of three panels."""

import io
import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from bplat.explain.views import Evidence, Maps
from bplat.images.fit import Box
from bplat.progress import printable

WIDTH, MARGIN = 1200, 12
PANEL_WIDTH = (WIDTH - 4 * MARGIN) // 3
PANEL_HEIGHT = 3 * PANEL_WIDTH // 2  # at most
TITLE_HEIGHT, CAPTION_HEIGHT, LEGEND_HEIGHT = 48, 30, 40
DARKEST = 0.2  # of the image's brightness, where a map is zero
MAPS_LEGEND = (
    "The red box is the query position. The brighter a patch, the more it counts for that position in this head."
)
EVIDENCE_LEGEND = "The brighter a part, the more the class's log-odds change when that part is covered."

Light = NDArray[np.float64]  # how brightly each cell is shown, row by row, from 0 to 1


def draw_maps(image: Image.Image, maps: Maps, title: str) -> bytes:
    """The paper's Figure 4, as a PNG file: the query position, its cluster, and its attention."""
    panels = [(caption, _lit(image, maps.view, light, maps.token)) for caption, light in _panels(maps)]
    return _figure(title, panels, MAPS_LEGEND)


def draw_evidence(image: Image.Image, evidence: Evidence, title: str) -> bytes:
    """A PNG file: the image, what speaks for the class, and on the same scale what speaks against it."""
    values, label = np.array(evidence.values), printable(evidence.label)
    scale = np.abs(values).max() or 1.0
    panels = [("the image", _lit(image, evidence.view, np.ones(len(values))))]
    for side, signed in (("for", values), ("against", -values)):
        caption = f"{side} {label} {evidence.score:.1%} (peak {max(0, signed.max()):.2f})"
        panels.append((caption, _lit(image, evidence.view, signed.clip(0) / scale)))
    return _figure(title, panels, EVIDENCE_LEGEND)


def _figure(title: str, panels: list[tuple[str, Image.Image]], legend: str) -> bytes:
    top = TITLE_HEIGHT + CAPTION_HEIGHT
    figure = Image.new("RGB", (WIDTH, top + panels[0][1].height + LEGEND_HEIGHT), "white")
    _write(figure, title, (WIDTH / 2, TITLE_HEIGHT / 2), 22)
    for index, (caption, panel) in enumerate(panels):
        centre = MARGIN + index * (PANEL_WIDTH + MARGIN) + PANEL_WIDTH // 2
        _write(figure, caption, (centre, top - CAPTION_HEIGHT / 2), 17, PANEL_WIDTH)
        figure.paste(panel, (centre - panel.width // 2, top))
    _write(figure, legend, (WIDTH / 2, figure.height - LEGEND_HEIGHT / 2), 15)
    signature = PngInfo()
    signature.add_text("Software", "bplat")  # by which a later figure may replace this one: see bplat/files.py
    figure.save(png := io.BytesIO(), "PNG", pnginfo=signature)
    return png.getvalue()


def _panels(maps: Maps) -> list[tuple[str, Light]]:
    query = (f"query: layer {maps.layer}, head {maps.head}", np.ones(maps.grid**2))
    members = np.zeros(maps.grid**2)
    if not maps.picked_by:
        return [query, ("no cluster picked this position", members), ("no attention in this head", members)]
    for cluster in maps.picked_by:
        members[maps.clusters[cluster].keys] = 1
    attention = np.array(maps.attention)
    return [
        query,
        (f"its cluster ({' and '.join(map(str, maps.picked_by))})", members),
        (f"its attention (peak {attention.max():.0%})", attention / attention.max()),
    ]


def _lit(image: Image.Image, view: Box, light: Light, boxed: int | None = None) -> Image.Image:
    """One panel: the image, dark where `light` is low and where the model does not see."""
    scale = min(PANEL_WIDTH / image.width, PANEL_HEIGHT / image.height)
    scaled = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    (left, top, right, bottom), grid = view, math.isqrt(len(light))
    x_edges = np.linspace(left, right, grid + 1) * scaled.width
    y_edges = np.linspace(top, bottom, grid + 1) * scaled.height
    bordered = np.pad(light.reshape(grid, grid), 1)  # the border stands for all that lies outside the view
    rows = np.digitize(np.arange(scaled.height) + 0.5, y_edges)
    columns = np.digitize(np.arange(scaled.width) + 0.5, x_edges)
    brightness = DARKEST + (1 - DARKEST) * bordered[np.ix_(rows, columns)]
    panel = Image.fromarray(np.rint(np.asarray(scaled) * brightness[..., None]).astype(np.uint8))

    if boxed is not None:
        row, column = divmod(boxed, grid)
        box = (x_edges[column], y_edges[row], x_edges[column + 1], y_edges[row + 1])
        ImageDraw.Draw(panel).rectangle(box, outline="red", width=3)
    return panel


def _write(figure: Image.Image, text: str, centre: tuple[float, float], size: int, room: int = WIDTH) -> None:
    font = _font(size)
    while font.getlength(text) > room - 2 * MARGIN:  # a title ends in the answer, so it is the start that gives way
        text = "..." + text[4 + len(text) // 20 :]
    ImageDraw.Draw(figure).text(centre, text, "black", font, anchor="mm")


def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own font has few letters beyond ASCII, so a common system font comes first."""
    for name in ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf"):
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)
