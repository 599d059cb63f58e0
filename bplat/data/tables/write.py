"""A data set as one plain table, which reads back as the same data set."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from bplat.data.dataset import Dataset, Sample, digest
from bplat.data.names import MISSING, combined_labels
from bplat.data.tables.rows import LIST
from bplat.data.tables.spreadsheet import REWRITTEN, guarded, to_cell, write_csv
from bplat.images.decode import open_image
from bplat.progress import note, track

HEADER = ["path", "label", "split", "group"]


def write_table(dataset: Dataset, out: Path) -> None:
    """Images that lie inside other files are first unpacked into a folder beside the table."""
    samples = [sample for split in dataset.splits.values() for sample in split]
    if any(sample.packed for sample in samples):
        folder = out.with_name(f"{out.stem}-images")
        note(f"a table names files, so the images are unpacked into {folder}")
        samples = [_unpacked(sample, folder, n) for n, sample in enumerate(track(samples, "unpacking", len(samples)))]
    write_csv(out, [HEADER, *table_rows(samples)])


def table_rows(samples: list[Sample]) -> list[list[str]]:
    """Paths are absolute, so that the table may be kept anywhere."""
    labels, groups = name_cells(s.label for s in samples), name_cells(s.group for s in samples)
    return [[to_cell(str(Path(s.file).absolute())), labels[s.label], s.split, groups[s.group]] for s in samples]


def name_cells(names: Iterable[str]) -> dict[str, str]:
    """Each name's cell, guarded if a spreadsheet would respell it, or the reader take it for none or several."""
    distinct = set(names)
    combined = set(combined_labels(distinct))

    def is_misread(name: str) -> bool:
        return bool(name.lower() in MISSING or name in combined or LIST.fullmatch(name) or REWRITTEN.match(name))

    return {name: guarded(name) if name and is_misread(name) else to_cell(name) for name in distinct}


def _unpacked(sample: Sample, folder: Path, number: int) -> Sample:
    """The name depends on the content, so no other image is replaced."""
    if not sample.packed:
        return sample
    data = sample.read()
    kind = (open_image(data, 1).format or "png").lower()
    file = folder / f"{number:06}-{digest(data)[:8]}.{'jpg' if kind in ('jpeg', 'mpo') else kind}"
    folder.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data)  # the table, which is written last and whole, is what makes these count
    return replace(sample, file=str(file), packed=None)
