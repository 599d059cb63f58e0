"""`bplat explain`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from bplat.cli.options import Backend, Model
from bplat.files import FIGURE, check_output, write_atomically
from bplat.progress import printable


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
    from bplat.classifier import Classifier
    from bplat.explain.figure import PANEL_WIDTH, draw_evidence, draw_maps
    from bplat.explain.views import Maps, parse_query
    from bplat.images.decode import decode

    check_output(out, FIGURE, image)
    point, data = None if query is None else parse_query(query), image.read_bytes()
    upright = decode(data, PANEL_WIDTH)
    with Classifier.for_command(model, backend, device=device or ("cpu" if view == "maps" else "auto")) as classifier:
        found = classifier.explain(data, view=view, label=label, layer=layer, head=head, query=point)
        (best,) = classifier.classify(data, top_k=1)
    title = printable(f"{image.name}: {best.label} {best.score:.0%}")
    if isinstance(found, Maps):
        figure = draw_maps(upright, found, title)
        outcome = "drew its maps in" if found.picked_by else "no cluster picked that position: see"
    else:
        figure, outcome = draw_evidence(upright, found, title), printable(f"drew the evidence for {found.label} in")
    write_atomically(out, figure)
    print(f"{title}; {outcome} {out}")
