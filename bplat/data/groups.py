"""Which pictures the user says belong together: those of one part, patient or video."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator

from bplat.data.findings import Entry, Findings, count_of
from bplat.data.tables.columns import matching_title, titles_label
from bplat.errors import BplatError
from bplat.progress import short_list

FEWEST_GROUPS = 5  # to hold out a fifth of them
CHANCE = 0.05  # a column is offered if its repeats are less likely than this to stay within classes by accident


def assign_groups(found: Findings, wanted: str | None) -> None:
    """`wanted` is `--group`. Without it, a table's `group` column is used, and one that looks like it is offered."""
    entries = [entry for entry in found.kept() if entry.label]
    titles = _titles(found)
    title = matching_title(titles, wanted or "group")
    if wanted:
        groups = _column(found, title, entries) if title else _captures(wanted, titles, entries)
        if not any(groups):
            problem = "is an empty column" if title else f"matches no path, such as {entries[0].name}"
            raise BplatError(f"--group {wanted} {problem}")
    else:
        groups = _column(found, title, entries) if title else []
        if title and any(groups) and (reason := _why_not_groups(found, title, groups, entries)):
            found.warnings.append(f"the column {title} is not used to keep related pictures together: {reason}")
            groups = []
    if not any(groups):
        found.warnings += _offers(found, [other for other in titles if other != title], entries)
        return
    for entry, group in zip(entries, groups, strict=True):
        entry.group = group
    found.columns["group"] = title or f"the pattern {wanted}"
    found.warnings += _group_warnings(entries)


def groups_if_any(found: Findings, wanted: str | None) -> list[str]:
    """For pictures without labels, which need not have the column or match the pattern."""
    entries = found.kept()
    if title := matching_title(_titles(found), wanted or "group"):
        return _column(found, title, entries)
    try:
        return _captures(wanted or "", [], entries)
    except BplatError:  # it is the title of a column that only the labelled pictures have
        return [""] * len(entries)


def _titles(found: Findings) -> list[str]:
    return list(dict.fromkeys(title for table, _ in found.tables for title in table.columns))


def _column(found: Findings, title: str, entries: list[Entry]) -> list[str]:
    cells: dict[str, str] = {}
    for table, rows in found.tables:
        if title in table.columns:
            cells |= zip((row.name for row in rows), table.values(title), strict=True)
    return [cells.get(entry.name, "") for entry in entries]


def _captures(wanted: str, titles: list[str], entries: list[Entry]) -> list[str]:
    no_column = f"--group {wanted} is not a column" + (f" (there are {short_list(titles)})" if titles else "")
    try:
        pattern = re.compile(wanted)
    except re.error as error:
        raise BplatError(f"{no_column}, nor a regular expression: {error}") from error
    if not pattern.groups:
        raise BplatError(f"{no_column}, and a pattern needs brackets round the group, as in '(.+)_'")
    matches = (pattern.search(entry.name.replace("\\", "/")) for entry in entries)
    return [(match[1] or "") if match else "" for match in matches]


def _why_not_groups(found: Findings, title: str, groups: list[str], entries: list[Entry]) -> str:
    for role in ("label", "split"):
        if found.columns.get(role) == title:
            return f"it is read as the {role}"
    if _too_few(groups, entries):
        return f"its {len(set(groups) - {''}):,} values are too few to hold some out; pass --group {title} to insist"
    return ""


def _too_few(groups: list[str], entries: list[Entry]) -> bool:
    """Most classes need a group to train on and another to hold out. A picture without a group is one by itself."""
    pairs = {(entry.label, group or entry.name) for entry, group in zip(entries, groups, strict=True)}
    in_class = Counter(label for label, _ in pairs)
    single = sum(count == 1 for count in in_class.values())
    return len({group for _, group in pairs}) < FEWEST_GROUPS or single > len(in_class) / 2


def _offers(found: Findings, titles: list[str], entries: list[Entry]) -> Iterator[str]:
    """Columns whose values repeat, and never cross classes. A finer kind of label does that too, and is not offered."""
    sizes = Counter(entry.label for entry in entries)
    same_class = sum((size / len(entries)) ** 2 for size in sizes.values())  # the chance, for two pictures
    for title in titles:
        if title in found.columns.values() or titles_label(title):
            continue
        if len({str(cell) for table, _ in found.tables for cell in table.columns.get(title, [])}) < FEWEST_GROUPS:
            continue  # quickly, since there may be a one-hot column for each class
        groups = _column(found, title, entries)
        # A file that is listed twice repeats every column.
        rows = {entry.name: (group, entry.label) for entry, group in zip(entries, groups, strict=True) if group}
        values = {group for group, _ in rows.values()}
        stays_in_class = len(set(rows.values())) == len(values) >= FEWEST_GROUPS
        if stays_in_class and same_class ** (len(rows) - len(values)) < CHANCE and not _too_few(groups, entries):
            yield (
                f"the column {title} has {len(values):,} values for {len(rows):,} pictures, and none crosses classes: "
                f"if it marks pictures of one subject, pass --group {shlex.quote(title)}, or the score will flatter"
            )


def _group_warnings(entries: list[Entry]) -> Iterator[str]:
    if alone := [entry.name for entry in entries if not entry.group]:
        yield f"no group is given for {count_of(alone)}, so each is taken for a group of its own"
    splits_of = defaultdict(set)
    for entry in entries:
        splits_of[entry.group].add(entry.split)
    for split in ("val", "test"):
        if shared := [group for group, splits in splits_of.items() if group and splits >= {"train", split}]:
            yield f"groups that are in the train split too flatter the score of the {split} split: {short_list(shared)}"
