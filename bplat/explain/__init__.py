"""Two views of an answer: the evidence for a class, and the cluster and attention maps of the paper's Figure 4."""

from bplat.errors import BplatError

VIEW_OF_OPTION = {"label": "evidence", "layer": "maps", "head": "maps", "query": "maps"}


def check_view(view: str, **options: object) -> None:
    """An option that is not None must be one that `view` takes."""
    if view not in VIEW_OF_OPTION.values():
        raise BplatError(f"the view must be maps or evidence, not {view!r}")
    for name, value in options.items():
        if value is not None and VIEW_OF_OPTION[name] != view:
            raise BplatError(f"a {name} goes with the view {VIEW_OF_OPTION[name]}, not with {view}")
