"""`bplat explain`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from bplat.cli.options import Backend, Model
from bplat.progress import printable

SHOWN = 384  # px; about the side at which the image is drawn


def explain(
    image: Annotated[Path, Argument(help="The image to explain.")],
    out: Annotated[Path, Option(help="The PNG file to write.")],
    model: Model = None,
    view: Annotated[
        Literal["maps", "evidence"],
        Option(help="maps: a BPLAT's clusters and attention. evidence: what supports a class, in any model."),
    ] = "maps",
    label: Annotated[
        str | None, Option(metavar="CLASS", help="The class whose evidence is drawn.", show_default="the best")
    ] = None,
    layer: Annotated[
        int | None, Option(min=0, help="Counts from 0.", show_default="three quarters of the way up")
    ] = None,
    head: Annotated[int | None, Option(min=0, help="Counts the cluster heads from 0.", show_default="0")] = None,
    query: Annotated[
        str | None, Option(metavar="X,Y", help="In fractions, 0 to 1, of the upright image.", show_default="0.5,0.5")
    ] = None,
    backend: Backend = "auto",
    device: Annotated[
        str | None, Option(help="auto, cpu, cuda or cuda:N.", show_default="auto for evidence, cpu for maps")
    ] = None,
) -> None:
    """Draw which parts of an image support a class, or a position's cluster and attention."""
    from bplat.explain import check_view
    from bplat.explain.evidence import find_evidence
    from bplat.explain.figure import draw, draw_evidence
    from bplat.explain.maps import Explainer, parse_query
    from bplat.files import FIGURE, check_output, write_atomically
    from bplat.images.decode import as_seen, open_image
    from bplat.images.fit import field_of_view, to_input
    from bplat.runtime.backend import Logits
    from bplat.runtime.loaded import load_model
    from bplat.runtime.predictions import top_predictions

    def title_of(logits: Logits) -> str:
        (best,) = top_predictions(logits, card, 1)
        return printable(f"{image.name}: {best.label} {best.score:.0%}")

    check_view(view, label=label, layer=layer, head=head, query=query)
    check_output(out, FIGURE, image)
    point, data = parse_query("0.5,0.5" if query is None else query), image.read_bytes()
    upright = as_seen(open_image(data, SHOWN), SHOWN)
    with load_model(model, backend, device or ("auto" if view == "evidence" else "cpu")) as loaded:
        card = loaded.card
        pixels, box = to_input(data, card.geometry), field_of_view(*upright.size, card.geometry)
        if view == "evidence":
            logits, evidence = find_evidence(loaded, pixels, box, label)
            title, outcome = title_of(logits), printable(f"drew the evidence for {evidence.label} in")
            figure = draw_evidence(upright, evidence, title)
        else:
            outputs, maps = Explainer(loaded).explain(pixels, box, point, layer, head or 0)
            title = title_of(outputs.logits[0])
            outcome = "drew its maps in" if maps.picked_by else "no cluster picked that position: see"
            figure = draw(upright, maps, title)
    write_atomically(out, figure)
    print(f"{title}; {outcome} {out}")
