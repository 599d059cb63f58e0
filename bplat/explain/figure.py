"""The paper's Figure 4: the query position, its cluster, and its attention."""

import io

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from bplat.explain.maps import Maps


def draw(image: Image.Image, maps: Maps, title: str) -> bytes:
    """A PNG file."""
    grid, (width, height) = maps.grid, image.size
    left, top, right, bottom = np.array(maps.view) * (width, height, width, height)
    step_x, step_y = (right - left) / grid, (bottom - top) / grid
    row, column = divmod(maps.token, grid)

    members = np.zeros(grid**2)
    for cluster in maps.picked_by:
        members[maps.clusters[cluster].keys] = 1
    attention = np.array(maps.attention)
    names = " and ".join(map(str, maps.picked_by))
    panels = [
        (f"query: layer {maps.layer}, head {maps.head}", np.ones(grid**2)),
        (f"its cluster ({names})" if names else "no cluster picked this position", members),
        (f"its attention (peak {attention.max():.0%})" if names else "no attention in this head", attention),
    ]

    figure = Figure(figsize=(12, 0.9 + 4 * min(height / width, 1.5)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (label, light) in zip(figure.subplots(1, 3), panels, strict=True):
        shade = np.zeros((grid, grid, 4))
        shade[..., 3] = 0.85 * (1 - light / (light.max() or 1)).reshape(grid, grid)
        axes.imshow(image, extent=(0, width, height, 0))
        axes.imshow(shade, extent=(left, right, bottom, top), interpolation="nearest")
        axes.add_patch(
            Rectangle((left + column * step_x, top + row * step_y), step_x, step_y, fill=False, ec="red", lw=2)
        )
        axes.set(title=label, xlim=(0, width), ylim=(height, 0))
        axes.set_axis_off()
    figure.savefig(png := io.BytesIO(), format="png", dpi=100)
    return png.getvalue()
