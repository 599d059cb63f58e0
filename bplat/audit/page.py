"""An audit as one HTML file, with its pictures inside. page.html keeps the choices, and writes the corrected table.

It uses no template engine, which the base install lacks.
"""

import json
import re
import shlex
from html import escape
from pathlib import Path

from bplat.audit.run import Audit, Copies, Picture, Suspect
from bplat.data.names import ordered
from bplat.data.samples import digest
from bplat.data.tables.write import HEADER, name_cells, table_rows
from bplat.errors import BplatError, ImageError
from bplat.images.data_uri import jpeg_uri
from bplat.images.decode import as_seen, open_image
from bplat.parallel import map_ahead
from bplat.progress import printable

TITLE = "Audit of "
SUSPECT_SIZE, COPY_SIZE = 512, 256  # px in the page; an enlarged picture comes from its file, where that can be shown
MOST_SUSPECTS, MOST_GROUPS, MOST_OF_A_GROUP, MOST_NAMES = 300, 100, 8, 50  # shown; the JSON has them all


def check_destination(out: Path) -> None:
    """Only another audit is replaced."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise BplatError(f"cannot write {out}: the name of the page must end in .html")
    if out.is_file():
        with out.open(encoding="utf-8", errors="replace") as file:
            if (head := file.read(1000)) and f"<title>{TITLE}" not in head:
                raise BplatError(f"{out} exists, and is not an audit: remove it, or pass another name as --out")


def page(audit: Audit, data_words: list[str]) -> str:
    """`data_words` are the path and the flags with which the data was read."""
    title = TITLE + _text(audit.dataset.name)
    in_files = not any(picture.sample.packed for picture in audit.pictures)
    parts = _Parts(audit, editable=in_files)
    body = [
        f"<h1>{title}</h1>",
        f'<p class="caution">{_text(audit.caution())}</p>' if audit.caution() else "",
        f"<p><strong>{_text(' '.join(audit.findings()))}</strong></p>",
        _how_to_correct(audit) if in_files else _how_to_unpack(data_words),
        _not_checked(audit),
        parts.suspects(),
        parts.duplicates(),
    ]
    table = json.dumps(_table(audit) if in_files else None).replace("<", "\\u003c")
    values = {"title": title, "body": "\n".join(body), "table": table}
    template = Path(__file__).with_name("page.html").read_text("utf-8")
    return re.sub("{{(title|body|table)}}", lambda found: values[found[1]], template)


def _table(audit: Audit) -> dict[str, object]:
    """What the page's script needs to write the corrected table. Its choices are stored under `key`."""
    rows = table_rows([(picture.sample, picture.split) for picture in audit.pictures])
    cells = name_cells(picture.sample.label for picture in audit.pictures)
    return {
        "key": f"bplat audit {digest(json.dumps(rows).encode())}",
        "file": _table_name(audit),
        "header": HEADER,
        "rows": rows,
        "classes": [{"name": printable(name), "cell": cells[name]} for name in ordered(cells)],
    }


def _table_name(audit: Audit) -> str:
    name = re.sub(r"\W+", "-", audit.dataset.name.removesuffix("-corrected")).strip("-")
    return f"{name or 'data'}-corrected.csv"


def _how_to_correct(audit: Audit) -> str:
    grouped = ["--group", "group"] if "group" in audit.dataset.columns else []
    return (
        "<p>Your files are never changed. Make your choices below, which this browser remembers, and download a table "
        f"of all {len(audit.pictures):,} readable images with the choices applied. Run this where you save it:</p>"
        + _command("train", "--data", _table_name(audit), *grouped)
    )


def _how_to_unpack(data_words: list[str]) -> str:
    return (
        "<p>These images lie inside Parquet files or an archive, and a corrected table can only name image files. To "
        "keep, relabel or drop them here, unpack them and audit the result. Your own files are never changed.</p>"
        + _command("data", *data_words, "--out", "unpacked.csv")
        + _command("audit", "--data", "unpacked.csv")
    )


def _not_checked(audit: Audit) -> str:
    lists = [_names(f"Skipped because {reason}", names) for reason, names in audit.dataset.skipped.items()]
    if audit.unjudged:
        names = [picture.sample.name for picture in audit.unjudged]
        lists.append(_names(f"Labels not checked, because {audit.why_unjudged()}", names))
    parts = ["<h2>What was not checked</h2>", *lists] if lists else []
    if warnings := [line for line in audit.dataset.warnings if not line.startswith("skipped ")]:
        parts += ["<h2>Warnings about the data</h2>", _list(warnings)]
    return "\n".join(parts)


class _Parts:
    """The parts of the page that show pictures."""

    def __init__(self, audit: Audit, *, editable: bool) -> None:
        self._audit, self._editable = audit, editable
        classes = ordered(picture.sample.label for picture in audit.pictures)
        self._class_numbers = {name: number for number, name in enumerate(classes)}

    def suspects(self) -> str:
        audit = self._audit
        if len(audit.unjudged) == len(audit.pictures):
            return ""
        text = f"<h2>Labels that may be wrong</h2><p>These were sought with the features of {_text(audit.network)}. "
        if not audit.suspects:
            return f"{text}None was found{' among those that could be checked' if audit.unjudged else ''}.</p>"
        return (
            f"{text}Each looks more like another class than like its own, and the clearest cases come first. Some are "
            "only hard or unusual pictures, so click one to enlarge it, and stop when most labels are right."
            f"{_cut_short(len(audit.suspects), MOST_SUSPECTS)}</p>"
            + _grid(list(map_ahead(self._suspect, audit.suspects[:MOST_SUSPECTS])))
        )

    def duplicates(self) -> str:
        groups = self._audit.duplicates
        if not groups:
            return "<h2>Near-duplicates</h2><p>None was found.</p>"
        flattery = ", and one that lies in two splits flatters the score" if self._audit.has_splits else ""
        button = '<p><button id="keep-best">Keep only the suggested picture in every group</button></p>'
        return (
            f"<h2>Near-duplicates</h2><p>A picture with two labels teaches nothing{flattery}. Such groups come first. "
            "Each suggests its largest picture whose label is not in doubt. Different shots of one subject may all be "
            f"worth keeping.{_cut_short(len(groups), MOST_GROUPS)}</p>{button if self._editable else ''}"
            + "\n".join(map_ahead(self._group, groups[:MOST_GROUPS]))
        )

    def _suspect(self, suspect: Suspect) -> str:
        label, suggested = _text(suspect.picture.sample.label), _text(suspect.suggested)
        caption = f'labelled <b>{label}</b><br>looks like <b class="alert">{suggested}</b> ({suspect.score:.0%})'
        return self._figure(suspect.picture, SUSPECT_SIZE, caption, suspect.suggested)

    def _group(self, group: Copies) -> str:
        pictures = sorted(group.sizes, key=lambda picture: picture != group.best)
        figures = []
        for picture in pictures[:MOST_OF_A_GROUP]:
            size, label = group.sizes[picture], picture.sample.label
            caption = f"<b>{_text(label)}</b>{' <mark>suggested</mark>' if picture == group.best else ''}<br>"
            caption += f"{size.width} × {size.height}, {size.file_bytes / 1000:,.1f} kB"
            other = next((each.sample.label for each in pictures if each.sample.label != label), label)
            figures.append(self._figure(picture, COPY_SIZE, caption, other))

        faults = {"in different splits": group.crosses_splits, "with different labels": group.crosses_labels}
        alert = " and ".join(words for words, holds in faults.items() if holds)
        heading = f'<p>{len(pictures):,} pictures <b class="alert">{alert}</b>'
        heading += f"{_cut_short(len(pictures), MOST_OF_A_GROUP)}</p>"
        if self._editable:
            heading += (
                f'<p><button class="keep-best">Keep the suggested one, drop {len(pictures) - 1:,}</button> '
                '<button class="keep-all">Keep all</button></p>'
            )
        return f'<section data-rows="{[picture.row for picture in pictures]}">{heading}{_grid(figures)}</section>'

    def _figure(self, picture: Picture, size: int, caption: str, suggested: str) -> str:
        """The script adds the choices."""
        sample, name = picture.sample, _text(picture.sample.name)
        file = "" if sample.packed else Path(sample.file).absolute().as_uri()
        return (
            f'<figure data-row="{picture.row}" data-label="{self._class_numbers[sample.label]}" '
            f'data-suggested="{self._class_numbers[suggested]}" data-file="{file}">'
            f'<button class="enlarge" title="Enlarge"><img src="{_thumbnail(picture, size)}" alt="{name}"></button>'
            f"<figcaption>{caption}<small>{name}{f' ({picture.split})' if self._audit.has_splits else ''}</small>"
            "</figcaption></figure>"
        )


def _thumbnail(picture: Picture, size: int) -> str:
    try:
        image = as_seen(open_image(picture.sample.read(), size), size)
    except (ImageError, OSError):  # it has gone since it was compared, and its name is shown instead
        return "data:,"
    image.thumbnail((size, size))
    return jpeg_uri(image, quality=80)


def _names(heading: str, names: list[str]) -> str:
    summary = f"<summary>{_text(heading)}: {len(names):,}</summary>"
    shown = " open" if len(names) <= 5 else ""
    return f"<details{shown}>{summary}{_list(names[:MOST_NAMES])}{_cut_short(len(names), MOST_NAMES)}</details>"


def _list(lines: list[str]) -> str:
    return "<ul>" + "".join(f"<li>{_text(line)}</li>" for line in lines) + "</ul>"


def _command(*words: str) -> str:
    return f'<code class="command">{_text(shlex.join(["bplat", *words]))}</code>'


def _cut_short(count: int, most: int) -> str:
    return f" The first {most} of {count:,} are shown; <code>--json</code> lists them all." if count > most else ""


def _grid(figures: list[str]) -> str:
    return '<div class="grid">\n' + "\n".join(figures) + "\n</div>"


def _text(text: str) -> str:
    return escape(printable(text))
