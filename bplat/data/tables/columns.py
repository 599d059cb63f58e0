"""Which of a table's columns hold the label and the split. CSV, JSON Lines and Parquet share this."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from bplat.data.dataset import DataOptions
from bplat.data.names import MISSING, is_split_name, one_to_one, split_of
from bplat.data.tables.spreadsheet import from_cell
from bplat.errors import BplatError, short_list

PATH_TITLE = re.compile("(image|img|photo|picture)?(file)?(path|name|id|url)?s?")
# Column titles that mean a label, best first.
LABEL_TITLES = (
    {"label"},
    {"labels", "finelabel", "class", "classname", "category", "target"},
    {"labelname", "classlabel", "categoryname", "classes", "labelid", "classid", "categoryid", "coarselabel"},
)
SPLIT_TITLES = {"split", "subset", "set", "partition", "phase", "stage", "usage", "dataset", "datasplit", "fold"}
ROW_NUMBER_TITLES = re.compile("id|idx|index|unnamed[0-9]*|indexlevel[0-9]+")
YES, NO = {"1", "1.0", "true", "yes"}, {"0", "0.0", "false", "no", ""}
FEW_LABELS = 4  # so few need not repeat


class NoLabelsError(BplatError):
    """A table in which no column can be taken for the labels."""


@dataclass(frozen=True)
class Table:
    file: Path
    columns: Mapping[str, list[object]]  # by title; without a header, the titles are 1, 2, ...
    lines: list[int]  # where each row stands in the file
    has_header: bool = True

    def where(self, row: int) -> str:
        return f"{self.file}, {'row' if self.file.suffix.lower() == '.parquet' else 'line'} {self.lines[row]}"

    def texts(self, title: str) -> list[str]:
        return [from_cell(cell_text(value)) for value in self.columns[title]]

    def values(self, title: str) -> list[str]:
        """As `texts`, with "" for each way of writing that a value is missing."""
        cells = map(cell_text, self.columns[title])
        return ["" if cell.lower() in MISSING else from_cell(cell) for cell in cells]

    def title_like(self, wanted: str, flag: str) -> str:
        if title := matching_title(self.columns, wanted):
            return title
        raise NoLabelsError(f"{self.file} has no column {wanted!r} for {flag}; it has {short_list(list(self.columns))}")


def cell_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():  # pandas stores integers so once one is missing
        return str(int(value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value)


def title_key(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def matching_title(titles: Collection[str], wanted: str) -> str | None:
    """Case and punctuation do not matter, but a pattern such as `(id)` is not the title `id`."""
    alike = (title for title in titles if title_key(title) == title_key(wanted) and ("(" in title or "(" not in wanted))
    return wanted if wanted in titles else next(alike, None)


def titles_path(title: str) -> bool:
    return bool(title_key(title) and PATH_TITLE.fullmatch(title_key(title)))


def titles_label(title: str) -> bool:
    return any(title_key(title) in titles for titles in LABEL_TITLES)


def label_columns(table: Table, titles: list[str], options: DataOptions) -> list[str]:
    """Among `titles`: one column, or one for each class if they are one-hot."""
    if options.label_column:
        return [table.title_like(options.label_column, "--label-column")]
    group = matching_title(titles, options.group or "group") if options.group or "label" in titles else None
    titles = [title for title in titles if title != group and not ROW_NUMBER_TITLES.fullmatch(title_key(title))]
    flags = [title for title in titles if _is_flag(table, title)]
    titled = [title for keys in LABEL_TITLES for title in titles if title_key(title) in keys]
    if table.has_header and len(flags) > 1 and set(titled) < set(flags) and (flags == titles or not titled):
        return flags

    if titled:
        rank = {title: n for n, keys in enumerate(LABEL_TITLES) for title in titled if title_key(title) in keys}
        best = table.texts(titled[0])
        same = [title for title in titles if title in rank and one_to_one(zip(best, table.texts(title), strict=True))]
        if all(title in same for title in titled if rank[title] == rank[titled[0]]):
            return [min(same, key=lambda title: max(rank[title], 1))]  # of a class's number and its name, the first
    else:
        filled = [title for title in titles if any(table.texts(title))]
        left = [title for title in filled if not titles_path(title)] or filled
        # Labels repeat, where boxes and captions differ in most rows.
        if len(left) == 1 and len(set(table.texts(left[0]))) <= max(FEW_LABELS, len(table.lines) / 2):
            return left
    raise NoLabelsError(
        f"cannot tell which column of {table.file} holds the labels: "
        f"pass --label-column with one of {short_list(list(table.columns))}"
    )


def split_column(table: Table, titles: list[str]) -> str | None:
    """One whose title says so, one that names several splits, or one of true and false such as `is_valid`."""
    labels = list(filter(titles_label, titles))
    for title in sorted(titles, key=lambda title: (title_key(title) != "split", title_key(title) not in SPLIT_TITLES)):
        values = set(table.texts(title)) - {""}
        if title_key(title) in SPLIT_TITLES and any(map(split_of, values)):
            return title
        if title_key(title) == "split" and values:
            problem = f"column {title} of {table.file.name} holds {short_list(sorted(values))}, not train, val or test"
            raise BplatError(f"{problem}: change its values, or its title if it is not the split")
        named = {split_of(value) for value in values if is_split_name(value)}
        if len(named) > 1 and len(values) <= 2 * len(named) and labels != [title]:
            return title
        # Among one-hot columns, "train" is a class.
        if _flagged_split(table, title) and (labels or title_key(title).startswith("is")):
            return title
    return None


def splits_in(table: Table, title: str) -> list[str | None]:
    """The split that each cell names."""
    if named := _flagged_split(table, title):
        other = "test" if named == "train" else "train"
        return [named if cell.lower() in YES else other for cell in table.texts(title)]
    return [split_of(cell) for cell in table.texts(title)]


def _flagged_split(table: Table, title: str) -> str | None:
    subject = re.sub(r"^is[\W_]?", "", title, flags=re.IGNORECASE)
    if not (is_split_name(subject) and _is_flag(table, title)):
        return None
    is_mixed = len({text.lower() in YES for text in table.texts(title)}) == 2
    return split_of(subject) if is_mixed else None


def _is_flag(table: Table, title: str) -> bool:
    values = {text.lower() for text in set(table.texts(title))}
    return values <= YES | NO and values != {""}
