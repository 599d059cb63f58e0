"""From the value in a table's cell to one class name."""

import re
from collections.abc import Collection

from bplat.data.names import class_name, ordered
from bplat.errors import BplatError
from bplat.progress import short_list

MISSING = {"", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "null", "\\n"}  # from R, pandas, Excel and SQL
ONE_LABEL_EACH = "multi-label data is not supported: give each image one label"


def cell_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float) and value.is_integer():  # pandas stores integers so once one is missing
        return str(int(value))
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def labels_in(value: object) -> list[str]:
    """A cell's labels. A list, or a list that was saved as text, may hold any number."""
    if isinstance(value, str) and re.fullmatch(r"\[([-0-9'\"].*)?\]", value):
        quoted = re.findall(r"'([^']*)'|\"([^\"]*)\"", value)
        value = [single or double for single, double in quoted] or re.findall(r"[^\s,]+", value[1:-1])
    values = value if isinstance(value, list) else [value]
    return [class_name(cell_text(item)) for item in values]


def combined_labels(labels: Collection[str]) -> list[str]:
    """Those that join other labels, as `cat|dog` does."""
    known, combined = set(labels), []
    for label in ordered(known):
        listed = re.split(r"\s*[|;]\s*", label)
        words = re.split(r"\s*[,+]\s*|\s+", label)  # these occur in ordinary names too, so every word must be a label
        if (len(listed) > 1 and known & set(listed)) or (len(words) > 1 and known >= set(words)):
            combined.append(label)
    return combined


def refuse_combined_labels(source: object, labels: Collection[str]) -> None:
    combined = combined_labels(labels)
    # A single "red wine" beside "red" and "wine" may well be a class, and gets a warning later.
    if len(combined) > 1 or any(re.search("[|;,]", label) for label in combined):
        raise BplatError(f"{source} has labels that join others ({short_list(combined)}); {ONE_LABEL_EACH}")
