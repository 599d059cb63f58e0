"""What goes into the audit's template, page.html, whose script keeps the choices and writes the corrected table."""

import json
import re
from pathlib import Path

from bplat.audit.run import Audit
from bplat.data.dataset import digest
from bplat.data.tables.write import HEADER, name_cells, table_rows
from bplat.pages import render, thumbnails
from bplat.progress import printable

MOST_SUSPECTS, MOST_GROUPS, MOST_COPIES = 300, 100, 8  # shown; the JSON has them all
COPY_SIZE = 256  # px


def page(audit: Audit, data_arguments: str, replaced: str = "") -> str:
    """`data_arguments` are the path and the flags with which the data was read. `replaced` is the page before this."""
    suspects, groups = audit.suspects[:MOST_SUSPECTS], audit.duplicates[:MOST_GROUPS]
    copies = [audit.samples[copy.row] for group in groups for copy in group.copies[:MOST_COPIES]]
    return render(
        Path(__file__).with_name("page.html"),
        audit=audit,
        data_arguments=data_arguments,
        table=None if any(sample.packed for sample in audit.samples) else _table(audit, replaced),
        suspects=suspects,
        suspect_images=thumbnails([audit.samples[suspect.row] for suspect in suspects]),
        groups=groups,
        most_copies=MOST_COPIES,
        copy_images=thumbnails(copies, COPY_SIZE),
    )


def _table(audit: Audit, replaced: str) -> dict[str, object]:
    """What the page's script needs to write the corrected table."""
    rows = table_rows(audit.samples)
    cells = name_cells(audit.classes)
    return {
        "released": _released_table(replaced) or {"key": f"bplat audit {digest(json.dumps(rows).encode())}"},
        "file": _table_name(audit),
        "header": HEADER,
        "rows": rows,
        "classes": [{"name": printable(name), "cell": cells[name]} for name in audit.classes],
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
