"""Which images the user says belong together: those of one part, patient or video."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from bplat.data.dataset import Dataset, DataWarning, Sample, count_of
from bplat.data.tables.columns import matching_title, titles_label
from bplat.errors import BplatError, failing_as
from bplat.progress import short_list

FEWEST_GROUPS = 5  # to hold out a fifth of them
CHANCE = 0.05  # a column is offered if its repeats are less likely than this to stay within classes by accident


def with_groups(dataset: Dataset, wanted: str | None) -> Dataset:
    """`wanted` is `--group`. Without it, a table's `group` column is used, and one that looks like it is offered."""
    title = matching_title(dataset.spare_columns, wanted or "group")
    groups = dataset.spare_columns[title] if title else _captures(dataset, wanted) if wanted else {}
    warnings = list(dataset.warnings)
    if not any(groups.values()):
        if wanted:
            problem = "is an empty column" if title else f"matches no path, such as {dataset.rows[0].name}"
            raise BplatError(f"--group {wanted} {problem}")
        return replace(dataset, warnings=[*warnings, *_offers(dataset)])
    if not wanted and _too_few(groups, dataset.samples):
        problem = f"its {len(set(groups.values()) - {''}):,} values are too few; pass --group {title} to insist"
        warnings.append(DataWarning("groups", f"the column {title} does not keep related images together: {problem}"))
        return replace(dataset, warnings=warnings)

    if alone := [row.name for row in dataset.samples if not groups.get(row.name)]:
        warnings.append(DataWarning("groups", f"no group is given for {count_of(alone)}, so each is a group by itself"))
    rows = [replace(row, group=groups.get(row.name, "")) for row in dataset.rows]
    columns = dataset.columns | {"group": title or f"the pattern {wanted}"}
    return replace(dataset, rows=rows, columns=columns, warnings=warnings)


def _captures(dataset: Dataset, wanted: str) -> dict[str, str]:
    titles = list(dataset.spare_columns)
    no_column = f"--group {wanted} is not a spare column" + (f" (there are {short_list(titles)})" if titles else "")
    with failing_as(f"{no_column}, nor a regular expression", re.error):
        pattern = re.compile(wanted)
    if not pattern.groups:
        raise BplatError(f"{no_column}, and a pattern needs brackets round the group, as in '(.+)_'")
    return {row.name: match[1] or "" for row in dataset.rows if (match := pattern.search(row.name))}


def _too_few(groups: dict[str, str], samples: list[Sample]) -> bool:
    """Most classes need a group to train on and another to hold out. An image without a group is one by itself."""
    pairs = {(row.label, groups.get(row.name) or row.name) for row in samples}
    in_class = Counter(label for label, _ in pairs)
    single = sum(count == 1 for count in in_class.values())
    return len({group for _, group in pairs}) < FEWEST_GROUPS or (single > len(in_class) / 2 and "" not in in_class)


def _offers(dataset: Dataset) -> Iterator[DataWarning]:
    """Columns whose values repeat, and never cross classes. A finer kind of label does that too, and is not offered."""
    sizes = Counter(row.label for row in dataset.samples)
    same_class = sum((size / sizes.total()) ** 2 for size in sizes.values())  # the chance, for two images
    for title, cells in dataset.spare_columns.items():
        given = {row.name: (cells[row.name], row.label) for row in dataset.samples if cells.get(row.name)}
        values = {value for value, _ in given.values()}
        stays_in_class = len(set(given.values())) == len(values) and same_class ** (len(given) - len(values)) < CHANCE
        if stays_in_class and not titles_label(title) and not _too_few(cells, dataset.samples):
            yield DataWarning(
                "groups",
                f"the column {title} has {len(values):,} values for {len(given):,} images, and none crosses classes: "
                f"if it marks images of one subject, pass --group {shlex.quote(title)}, or the score will flatter",
            )
