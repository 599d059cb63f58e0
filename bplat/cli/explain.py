"""`bplat explain`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bplat.cli.options import Model
from bplat.errors import BplatError
from bplat.progress import printable

SHOWN = 384  # px; about the side at which the picture is drawn


def explain(
    image: Annotated[Path, Argument(help="The picture to explain.")],
    out: Annotated[Path, Option(help="The PNG file to write.")],
    model: Model = None,
    layer: Annotated[
        int | None, Option(min=0, help="Counts from 0.", show_default="three quarters of the way up")
    ] = None,
    head: Annotated[int, Option(min=0, help="Counts the cluster heads from 0.")] = 0,
    query: Annotated[str, Option(metavar="X,Y", help="In fractions, 0 to 1, of the upright image.")] = "0.5,0.5",
) -> None:
    """Draw a position's cluster and attention, as in the paper's Figure 4."""
    from bplat.explain.figure import draw
    from bplat.explain.maps import Explainer, parse_query
    from bplat.files import write_atomically
    from bplat.images.decode import as_seen, open_image
    from bplat.images.fit import field_of_view, to_input
    from bplat.runtime.loaded import load_model
    from bplat.runtime.predictions import top_predictions

    if out.suffix.lower() != ".png" or out.resolve() == image.resolve():
        raise BplatError("--out must be a .png file other than the image itself")
    point, data = parse_query(query), image.read_bytes()
    picture = as_seen(open_image(data, SHOWN), SHOWN)
    with load_model(model, device="cpu") as loaded:
        card = loaded.card
        pixels, view = to_input(data, card.size, card.resize), field_of_view(*picture.size, card.resize)
        outputs, maps = Explainer(loaded).explain(pixels, view, point, layer, head)
    (best,) = top_predictions(outputs.logits[0], card, 1)
    title = printable(f"{image.name}: {best.label} {best.score:.0%}")
    write_atomically(out, draw(picture, maps, title))
    print(f"{title}; {'drew its maps in' if maps.picked_by else 'no cluster picked that position: see'} {out}")
