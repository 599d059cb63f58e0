"""An audit as one HTML file with its thumbnails inside. It needs no template engine, which the base install lacks."""

import base64
import io
from html import escape

from bplat.audit.run import Audit, Picture, Suspect, crosses_labels, crosses_splits
from bplat.errors import ImageError
from bplat.images.decode import as_seen, open_image
from bplat.parallel import map_ahead
from bplat.progress import printable

SHOWN_SIZE = 200  # px
MOST_SUSPECTS, MOST_GROUPS, MOST_OF_A_GROUP = 300, 100, 8  # shown; the JSON has them all

STYLE = """
:root { color-scheme: light dark; --quiet: light-dark(#59616b, #a3abb5); --line: light-dark(#d8dde3, #3a4048); }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h1, p, figcaption { overflow-wrap: anywhere; }
h2 { margin-top: 2.5rem; }
p { max-width: 48rem; }
section { border-top: 1px solid var(--line); padding-bottom: 1rem; }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(10rem, 1fr)); gap: 1.5rem 1rem; }
figure { margin: 0; }
img { display: block; width: 100%; aspect-ratio: 1; object-fit: contain; background: #8882; border-radius: 6px; }
figcaption { font-size: 0.9rem; margin-top: 0.4rem; }
small { display: block; color: var(--quiet); }
.alert { color: light-dark(#a33a00, #ffb07a); }
"""


def page(audit: Audit) -> str:
    title = f"Audit of {_text(audit.dataset)}"
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{STYLE}</style>
<h1>{title}</h1>
<p><strong>{audit.verdict()}</strong></p>
<p>The labels were checked with the features of {_text(audit.network)}. No file was changed.</p>
<h2>Labels that may be wrong</h2>
{_suspects(audit.suspects)}
<h2>Near-duplicates</h2>
{_duplicates(audit.duplicates)}
</html>
"""


def _suspects(suspects: list[Suspect]) -> str:
    if not suspects:
        return "<p>None was found.</p>"
    figures = map_ahead(_suspect, suspects[:MOST_SUSPECTS])
    return (
        "<p>Each of these looks more like another class than like its own, and the clearest cases come first. "
        "Some are only hard or unusual pictures, so look before you change a label, and stop when most labels are "
        f"right.{_cut_short(len(suspects), MOST_SUSPECTS)}</p>\n{_grid(list(figures))}"
    )


def _suspect(suspect: Suspect) -> str:
    label, suggested = _text(suspect.picture.sample.label), _text(suspect.suggested)
    caption = f'labelled <b>{label}</b><br>looks like <b class="alert">{suggested}</b> ({suspect.score:.0%})'
    return _figure(suspect.picture, caption)


def _duplicates(groups: list[list[Picture]]) -> str:
    if not groups:
        return "<p>None was found.</p>"
    introduction = (
        "<p>A picture that lies in two splits flatters the score, and one with two labels teaches nothing. "
        f"Such groups come first.{_cut_short(len(groups), MOST_GROUPS)}</p>"
    )
    return "\n".join([introduction, *map_ahead(_group, groups[:MOST_GROUPS])])


def _group(group: list[Picture]) -> str:
    faults = {"in different splits": crosses_splits(group), "with different labels": crosses_labels(group)}
    alert = " and ".join(words for words, holds in faults.items() if holds)
    heading = f'{len(group):,} pictures <b class="alert">{alert}</b>{_cut_short(len(group), MOST_OF_A_GROUP)}'
    figures = [_figure(picture, f"<b>{_text(picture.sample.label)}</b>") for picture in group[:MOST_OF_A_GROUP]]
    return f"<section><p>{heading}</p>{_grid(figures)}</section>"


def _cut_short(count: int, most: int) -> str:
    return f" The first {most} of {count:,} are shown; <code>--json</code> lists them all." if count > most else ""


def _grid(figures: list[str]) -> str:
    return '<div class="grid">\n' + "\n".join(figures) + "\n</div>"


def _figure(picture: Picture, caption: str) -> str:
    name = _text(picture.sample.name)
    return (
        f'<figure><img src="{_thumbnail(picture)}" alt="{name}">'
        f"<figcaption>{caption}<small>{name} ({picture.split})</small></figcaption></figure>"
    )


def _thumbnail(picture: Picture) -> str:
    file = io.BytesIO()
    try:
        image = as_seen(open_image(picture.sample.read(), SHOWN_SIZE), SHOWN_SIZE)
    except (ImageError, OSError):  # it has gone since it was compared, and its name is shown instead
        return "data:,"
    image.thumbnail((SHOWN_SIZE, SHOWN_SIZE))
    image.save(file, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _text(text: str) -> str:
    return escape(printable(text))
