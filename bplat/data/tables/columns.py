"""Which of a table's columns hold the image, the label and the split. CSV, JSON Lines and Parquet share this."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from bplat.data.names import MISSING, is_split_name, one_to_one, split_of
from bplat.data.reading import Reading
from bplat.errors import BplatError
from bplat.progress import short_list
from bplat.spreadsheet import from_cell

PATH_TITLE = re.compile("(image|img|photo|picture)?(file)?(path|name|id|url)?s?")
# From the surest to the least sure.
LABEL_TITLES = (
    {"label"},
    {"labels", "finelabel", "class", "classname", "category", "target"},
    {"labelname", "classlabel", "categoryname", "classes", "labelid", "classid", "categoryid", "coarselabel", "y"},
)
SPLIT_TITLES = {"split", "subset", "set", "partition", "phase", "stage", "usage", "dataset", "datasplit", "fold"}
ROW_NUMBER_TITLES = re.compile("id|idx|index|unnamed[0-9]*|indexlevel[0-9]+")
YES, NO = {"1", "1.0", "true", "yes"}, {"0", "0.0", "false", "no", ""}


class NoLabelsError(BplatError):
    """A table in which no column can be taken for the labels."""


@dataclass(frozen=True)
class Table:
    file: Path
    columns: dict[str, list[object]]  # by title; without a header, the titles are 1, 2, ...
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


@dataclass(frozen=True)
class Columns:
    labels: list[str]  # one title, or one for each class if they are one-hot
    split: str | None = None
    guessed: bool = False  # whether the label's title told us nothing
    warnings: list[str] = field(default_factory=list)

    def described(self, path: str) -> dict[str, str]:
        label = f"one-hot: {short_list(self.labels)}" if len(self.labels) > 1 else "".join(self.labels)
        titles = {"path": path, "label": label, "split": self.split}
        return {role: title for role, title in titles.items() if title}


def cell_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float) and value.is_integer():  # pandas stores integers so once one is missing
        return str(int(value))
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def title_key(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def matching_title(titles: Collection[str], wanted: str) -> str | None:
    """Case and punctuation do not matter, but a pattern such as `(id)` is not the title `id`."""
    if wanted in titles:
        return wanted
    alike = (title for title in titles if title_key(title) == title_key(wanted) and ("(" in title or "(" not in wanted))
    return next(alike, None)


def titles_path(title: str) -> bool:
    return bool(title_key(title) and PATH_TITLE.fullmatch(title_key(title)))


def titles_label(title: str) -> bool:
    return any(title_key(title) in titles for titles in LABEL_TITLES)


def choose_columns(table: Table, path: str, reading: Reading) -> Columns:
    label = table.title_like(reading.label_column, "--label-column") if reading.label_column else None
    others = [title for title in table.columns if title not in (path, label)]
    split = _split_column(table, others, has_label=bool(label) or any(map(titles_label, others)))
    warnings = _split_warnings(table, others, split)
    others = [title for title in others if title != split and not ROW_NUMBER_TITLES.fullmatch(title_key(title))]
    if label:
        return Columns([label], split, warnings=warnings)
    if reading.group or "label" in others:
        group = matching_title(others, reading.group or "group")
        others = [title for title in others if title != group]

    flags = [title for title in others if _is_flag(table, title)]
    titled = [title for title in others if titles_label(title)]
    if table.has_header and len(flags) > 1 and set(titled) < set(flags) and (flags == others or not titled):
        return Columns(flags, split, guessed=flags != others, warnings=warnings)
    filled = [title for title in others if any(table.texts(title))]
    candidates = titled or [title for title in filled if not titles_path(title)] or filled
    if not candidates or (len(candidates) > 1 and table.has_header and not titled):
        raise NoLabelsError(
            f"cannot tell which column of {table.file} holds the labels: "
            f"pass --label-column with one of {short_list(list(table.columns))}"
        )
    label, rivals = _likeliest_label(table, candidates)
    if rivals:
        warnings.append(
            f"the labels in {table.file.name} are read from column {label}; "
            f"pass --label-column to use {' or '.join(rivals[:5])}"
        )
    return Columns([label], split, guessed=not titled, warnings=warnings)


def splits_in(table: Table, title: str) -> list[str | None]:
    """The split that each cell names. A column such as `is_valid` holds true and false."""
    if named := _flagged_split(table, title):
        other = "test" if named == "train" else "train"
        return [named if cell.lower() in YES else other for cell in table.texts(title)]
    return [split_of(cell) for cell in table.texts(title)]


def _likeliest_label(table: Table, candidates: list[str]) -> tuple[str, list[str]]:
    """The column to use, and the others that would group the images differently."""
    rank = {
        title: next((n for n, keys in enumerate(LABEL_TITLES) if title_key(title) in keys), 3) for title in candidates
    }
    surest = table.texts(min(candidates, key=rank.__getitem__))
    same = [title for title in candidates if one_to_one(zip(surest, table.texts(title), strict=True))]
    label = min(same, key=lambda title: max(rank[title], 1))  # of a class's number and its name, the first
    return label, [title for title in candidates if title not in same]


def _split_column(table: Table, titles: list[str], has_label: bool) -> str | None:
    """A column is known by what it holds, since its title could be anything."""
    for title in sorted(titles, key=lambda title: (title_key(title) != "split", title_key(title) not in SPLIT_TITLES)):
        values = set(table.texts(title)) - {""}
        if title_key(title) in SPLIT_TITLES and any(map(split_of, values)):
            return title
        if titles_label(title) and sum(map(titles_label, titles)) == 1:
            continue
        named = {split_of(value) for value in values if is_split_name(value)}
        if len(named) > 1 and len(values) <= 2 * len(named) and "train" in named:
            return title
        if values and all(map(is_split_name, values)):
            return title
        # Among one-hot columns, "train" is a class.
        if _flagged_split(table, title) and (has_label or title_key(title).startswith("is")):
            return title
    return None


def _split_warnings(table: Table, titles: list[str], split: str | None) -> list[str]:
    if split:
        named = _flagged_split(table, split)
        return [f"the rows of {table.file.name} where {split} is true are read as the {named} split"] if named else []
    warnings = []
    for title in titles:
        values = sorted(set(table.texts(title)) - {""})
        problem = f"column {title} of {table.file.name} holds {short_list(values)}, not train, val or test"
        if values and title_key(title) == "split":
            raise BplatError(f"{problem}: change its values, or its title if it is not the split")
        if values and title_key(title) in ("subset", "set", "partition", "fold"):
            warnings.append(f"{problem}, so it is not used as the split")
    return warnings


def _flagged_split(table: Table, title: str) -> str | None:
    subject = re.sub(r"^is[\W_]?", "", title, flags=re.IGNORECASE)
    if not (is_split_name(subject) and _is_flag(table, title)):
        return None
    is_mixed = len({text.lower() in YES for text in table.texts(title)}) == 2
    return split_of(subject) if is_mixed else None


def _is_flag(table: Table, title: str) -> bool:
    values = {text.lower() for text in set(table.texts(title))}
    return values <= YES | NO and values != {""}
