"""The paper's Figure 4: the query position, its cluster, and its attention."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from bplat.explain.maps import Maps

WIDTH, MARGIN = 1200, 12
PANEL_WIDTH = (WIDTH - 4 * MARGIN) // 3
PANEL_HEIGHT = 3 * PANEL_WIDTH // 2  # at most
TITLE_HEIGHT, CAPTION_HEIGHT, LEGEND_HEIGHT = 48, 30, 40
DARKEST = 0.2  # of the picture's brightness, where a map is zero
LEGEND = "The red box is the query position. The brighter a patch, the more it counts for that position in this head."


def draw(image: Image.Image, maps: Maps, title: str) -> bytes:
    """A PNG file."""
    scale = min(PANEL_WIDTH / image.width, PANEL_HEIGHT / image.height)
    picture = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    top = TITLE_HEIGHT + CAPTION_HEIGHT
    figure = Image.new("RGB", (WIDTH, top + picture.height + LEGEND_HEIGHT), "white")
    _write(figure, title, (WIDTH / 2, TITLE_HEIGHT / 2), 22)
    for index, (caption, light) in enumerate(_panels(maps)):
        centre = MARGIN + index * (PANEL_WIDTH + MARGIN) + PANEL_WIDTH // 2
        _write(figure, caption, (centre, top - CAPTION_HEIGHT / 2), 17)
        figure.paste(_lit(picture, maps, light), (centre - picture.width // 2, top))
    _write(figure, LEGEND, (WIDTH / 2, figure.height - LEGEND_HEIGHT / 2), 15)
    figure.save(png := io.BytesIO(), "PNG")
    return png.getvalue()


def _panels(maps: Maps) -> list[tuple[str, NDArray[np.float64]]]:
    """Each panel's caption, and how brightly it shows each token, from 0 to 1."""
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


def _lit(picture: Image.Image, maps: Maps, light: NDArray[np.float64]) -> Image.Image:
    """The picture, dark where `light` is low and where the model does not see, with the query's token boxed."""
    left, top, right, bottom = maps.view
    x_edges = np.linspace(left, right, maps.grid + 1) * picture.width
    y_edges = np.linspace(top, bottom, maps.grid + 1) * picture.height
    bordered = np.pad(light.reshape(maps.grid, maps.grid), 1)  # the border stands for all that lies outside the view
    rows = np.digitize(np.arange(picture.height) + 0.5, y_edges)
    columns = np.digitize(np.arange(picture.width) + 0.5, x_edges)
    brightness = DARKEST + (1 - DARKEST) * bordered[np.ix_(rows, columns)]
    panel = Image.fromarray(np.rint(np.asarray(picture) * brightness[..., None]).astype(np.uint8))

    row, column = divmod(maps.token, maps.grid)
    box = (x_edges[column], y_edges[row], x_edges[column + 1], y_edges[row + 1])
    ImageDraw.Draw(panel).rectangle(box, outline="red", width=3)
    return panel


def _write(figure: Image.Image, text: str, centre: tuple[float, float], size: int) -> None:
    font = _font(size)
    while font.getlength(text) > WIDTH - 2 * MARGIN:  # a title ends in the answer, so it is the start that gives way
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
