"""An audit as one HTML file, with its images inside. page.html keeps the choices, and writes the corrected table.

It uses no template engine, which the base install lacks.
"""

import json
import re
import shlex
from html import escape
from pathlib import Path

from bplat.audit.run import Audit, AuditedImage, Copies, Suspect
from bplat.audit.viewer import VIEWER, enlargeable
from bplat.data.names import ordered
from bplat.data.samples import digest
from bplat.data.tables.write import HEADER, name_cells, table_rows
from bplat.parallel import map_ahead
from bplat.progress import printable

TITLE = "Audit of "  # by which a later audit may replace this one: see bplat/files.py
SUSPECT_SIZE, COPY_SIZE = 512, 256  # px in the page; an enlarged image comes from its file, where that can be shown
MOST_SUSPECTS, MOST_GROUPS, MOST_OF_A_GROUP, MOST_NAMES = 300, 100, 8, 50  # shown; the JSON has them all


def page(audit: Audit, data_words: list[str], replaced: str = "") -> str:
    """`data_words` are the path and the flags with which the data was read. `replaced` is the page before this one."""
    title = TITLE + _text(audit.dataset.name)
    in_files = not any(image.sample.packed for image in audit.images)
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
    table = json.dumps(_table(audit, replaced) if in_files else None).replace("<", "\\u003c")
    values = {"title": title, "body": "\n".join(body), "viewer": VIEWER, "table": table}
    template = Path(__file__).with_name("page.html").read_text("utf-8")
    return re.sub("{{(title|body|viewer|table)}}", lambda found: values[found[1]], template)


def _table(audit: Audit, replaced: str) -> dict[str, object]:
    """What the page's script needs to write the corrected table."""
    rows = table_rows([(image.sample, image.split) for image in audit.images])
    cells = name_cells(image.sample.label for image in audit.images)
    return {
        "released": _released_table(replaced) or {"key": f"bplat audit {digest(json.dumps(rows).encode())}"},
        "file": _table_name(audit),
        "header": HEADER,
        "rows": rows,
        "classes": [{"name": printable(name), "cell": cells[name]} for name in ordered(cells)],
    }


def _released_table(replaced: str) -> dict[str, object] | None:
    """Release 0.3.0 stored choices by row. Once the data has changed, only its page says which files they were."""
    found = re.search('id="table">(.*?)</script>', replaced)
    table = (found and json.loads(found[1])) or {}
    table = table.get("released", table)
    return table if "rows" in table else None


def _table_name(audit: Audit) -> str:
    """Each round has a name of its own: photos-corrected.csv, photos-corrected-2.csv, and so on."""
    name = re.sub(r"\W+", "-", audit.dataset.name).strip("-") or "data"
    if earlier := re.fullmatch(r"(.*-corrected)(?:-(\d+))?", name):
        return f"{earlier[1]}-{int(earlier[2] or 1) + 1}.csv"
    return f"{name}-corrected.csv"


def _how_to_correct(audit: Audit) -> str:
    grouped = ["--group", "group"] if "group" in audit.dataset.columns else []
    return (
        "<p>Your files are never changed. Make your choices below, which this browser remembers for later audits too, "
        f"and download a table of all {len(audit.images):,} readable images with the choices applied. Run this where "
        "you save it, with the name that the browser gave it:</p>"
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
        names = [image.sample.name for image in audit.unjudged]
        lists.append(_names(f"Labels not checked, because {audit.why_unjudged()}", names))
    parts = ["<h2>What was not checked</h2>", *lists] if lists else []
    if warnings := [line for line in audit.dataset.warnings if not line.startswith("skipped ")]:
        parts += ["<h2>Warnings about the data</h2>", _list(warnings)]
    return "\n".join(parts)


class _Parts:
    """The parts of the page that show images."""

    def __init__(self, audit: Audit, *, editable: bool) -> None:
        self._audit, self._editable = audit, editable
        self._cells = name_cells(image.sample.label for image in audit.images)

    def suspects(self) -> str:
        audit = self._audit
        if len(audit.unjudged) == len(audit.images):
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
        button = '<p><button id="keep-best">Keep only the suggested picture in every group</button> '
        button += '<span id="left" role="status"></span></p>'
        return (
            f"<h2>Near-duplicates</h2><p>A picture with two labels teaches nothing{flattery}. Such groups come first. "
            "Each suggests its largest picture whose label is not in doubt. Different shots of one subject may all be "
            f"worth keeping.{_cut_short(len(groups), MOST_GROUPS)}</p>{button if self._editable else ''}"
            + "\n".join(map_ahead(self._group, groups[:MOST_GROUPS]))
        )

    def _suspect(self, suspect: Suspect) -> str:
        label, suggested = _text(suspect.image.sample.label), _text(suspect.suggested)
        caption = f'labelled <b>{label}</b><br>looks like <b class="alert">{suggested}</b> ({suspect.score:.0%})'
        return self._figure(suspect.image, SUSPECT_SIZE, caption, suspect.suggested)

    def _group(self, group: Copies) -> str:
        images = sorted(group.sizes, key=lambda image: image != group.best)
        figures = []
        for image in images[:MOST_OF_A_GROUP]:
            size, label = group.sizes[image], image.sample.label
            caption = f"<b>{_text(label)}</b>{' <mark>suggested</mark>' if image == group.best else ''}<br>"
            caption += f"{size.width} × {size.height}, {size.file_bytes / 1000:,.1f} kB"
            other = next((each.sample.label for each in images if each.sample.label != label), label)
            figures.append(self._figure(image, COPY_SIZE, caption, other))

        faults = {"in different splits": group.crosses_splits, "with different labels": group.crosses_labels}
        alert = " and ".join(words for words, holds in faults.items() if holds)
        heading = f'<p>{len(images):,} pictures <b class="alert">{alert}</b>'
        heading += f"{_cut_short(len(images), MOST_OF_A_GROUP)}</p>"
        if self._editable:
            heading += (
                f'<p><button class="keep-best">Keep the suggested one, drop {len(images) - 1:,}</button> '
                '<button class="keep-all">Keep all</button></p>'
            )
        return f'<section data-rows="{[image.row for image in images]}">{heading}{_grid(figures)}</section>'

    def _figure(self, image: AuditedImage, size: int, caption: str, suggested: str) -> str:
        """The script adds the choices."""
        name = _text(image.sample.name)
        return (
            f'<figure data-row="{image.row}" data-suggested="{escape(self._cells[suggested])}">'
            f"{enlargeable(image.sample, size)}"
            f"<figcaption>{caption}<small>{name}{f' ({image.split})' if self._audit.has_splits else ''}</small>"
            "</figcaption></figure>"
        )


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
