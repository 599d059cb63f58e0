"""Label files that lie beside or inside the image folders, and whether they or the folders give the labels."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path

from bplat.data.files import suffix_of
from bplat.data.findings import Findings
from bplat.data.layouts.folders import Survey
from bplat.data.layouts.lists import LabelFile, combined, read_label_file
from bplat.data.names import first_split, one_to_one, split_of
from bplat.data.reading import Reading
from bplat.data.tables.columns import matching_title
from bplat.data.tables.locate import NoImagesError
from bplat.data.tables.text import TABLE_SUFFIXES, read_table
from bplat.errors import BplatError
from bplat.progress import short_list

USUAL_NAME = re.compile("label|metadata|_classes|annotation|ground.?truth", re.IGNORECASE)
ANSWERS_NAME = re.compile("submission|prediction|result|mistake", re.IGNORECASE)  # its labels are a model's
DEEPEST = 3  # parts of a label file's path from the root
MOST_IN_A_FOLDER = 50  # more tables than this are one for each image


def with_label_files(survey: Survey, reading: Reading) -> Findings:
    """What a folder holds, going by its label files where it has any, and by its class folders elsewhere."""
    files = _read_all(survey, reading)
    survey.tables = [table for file in files for table in file.tables]  # any of them may give the groups
    if used := _choose(survey, files, reading):
        return _overlay(survey, used)
    survey.warnings += survey.empty_classes
    if reading.label_column or reading.path_column:
        survey.errors.append(f"{survey.root.path} has no label file for --label-column or --path-column to apply to")
    return survey


def _read_all(survey: Survey, reading: Reading) -> list[LabelFile]:
    files = []
    for path in _candidates(survey):
        folders = path.parent.parts if survey.has_split_folders else ()
        split = first_split([*folders, path.stem])
        try:
            table = read_table(survey.root.path / path, reading)
            files.append(read_label_file(table, survey.root, split, reading, must_exist=bool(survey.entries)))
        except NoImagesError as error:
            if _has_usual_name(path) and not survey.has_classes():
                survey.errors.insert(0, str(error))
                survey.explained_files.add(survey.root.path / path)
        except BplatError as error:
            if _has_usual_name(path) and path.suffix.lower() != ".txt":
                raise
            files.append(LabelFile(path=path, errors=[str(error)]))
    return files


def _candidates(survey: Survey) -> list[Path]:
    by_folder = defaultdict(list)
    for file in survey.other_files:
        if suffix_of(file) in TABLE_SUFFIXES:
            path = Path(file).relative_to(survey.root.path)
            is_prose = path.suffix.lower() == ".txt" and not _has_usual_name(path)
            if not is_prose and not ANSWERS_NAME.search(path.stem) and len(path.parts) <= DEEPEST:
                by_folder[path.parent].append(path)
    return [path for paths in by_folder.values() if len(paths) <= MOST_IN_A_FOLDER for path in paths]


def _choose(survey: Survey, files: list[LabelFile], reading: Reading) -> list[LabelFile]:
    """The label files to go by. Why any other that names images is passed over goes into the survey."""
    by_folder = _labels_by_name(survey) if files and survey.has_classes() else {}
    usable = []
    # Folders such as covid_test_positive may be named for a split, so a table's names come first even if they agree.
    needed = not survey.has_split_folders and all(map(split_of, survey.labels()))
    for file in files:
        pairs = {(label, by_folder[image]) for image, label in _labels_by_name(file).items() if image in by_folder}
        agrees = bool(pairs) and one_to_one(pairs)
        if file.errors:
            _report_unusable(file, survey, by_folder, reading)
            continue
        survey.explained_files.add(survey.root.path / file.path)
        if pairs and not agrees and not reading.label_column and not _outranks_folders(file, survey):
            survey.warnings.append(f"the folders give the labels, not {file.path}: pass that file to use its own")
        else:
            usable.append(file)
            gives_splits = split_of(file.path.stem) or "split" in file.columns
            needed = needed or not agrees or bool(gives_splits or reading.label_column)
            if pairs and not agrees and not any(split_of(folder) for _, folder in pairs):
                file.warnings.append(f"{file.path} gives the labels, and the folders' names do not match them")
    return _one_for_each_split(usable, survey.root.path) if needed else []


def _report_unusable(file: LabelFile, survey: Survey, by_folder: dict[str, str], reading: Reading) -> None:
    if file.path.suffix.lower() == ".txt" and not file.kept():  # it may be prose
        return
    if split_of(file.path.stem) == "test":  # a contest's test list has no labels, and nor have its pictures
        if not file.kept() or any(entry.name in by_folder for entry in file.entries):
            return
    elif not by_folder:
        survey.errors.insert(0, file.errors[0])
    elif not any(matching_title(table.columns, reading.group or "group") for table, _ in file.tables):
        survey.warnings.append(f"{file.path.name} is not used for labels: {file.errors[0]}")
    survey.explained_files.add(survey.root.path / file.path)


def _outranks_folders(file: LabelFile, survey: Survey) -> bool:
    """A list of credits has no label column, and a list of predictions repeats the folders' names."""
    if file.guessed:
        return bool(split_of(file.path.stem)) or "label" in file.path.stem.lower()
    return _has_usual_name(file.path) or not file.labels() & survey.labels()


def _one_for_each_split(files: list[LabelFile], root: Path) -> list[LabelFile]:
    """Of the files in one folder, those named after splits come first, and then those with a usual name."""
    by_folder: dict[Path, list[LabelFile]] = defaultdict(list)
    for file in files:
        by_folder[file.path.parent].append(file)
    kept = []
    for group in by_folder.values():
        named = [file for file in group if split_of(file.path.stem)]
        unnamed = [file for file in group if file not in named]
        best = list(named)
        if not any(split_of(file.path.stem) == "train" for file in named):
            best += [file for file in unnamed if _has_usual_name(file.path)] or unnamed
        splits = [split_of(file.path.stem) for file in best]
        _refuse_rivals([file for file, split in zip(best, splits, strict=True) if splits.count(split) > 1], root)
        if unused := [file.path.name for file in group if file not in best]:
            best[0].warnings.append(f"these files list images too, and are not used: {short_list(unused)}")
        kept += best
    if len(by_folder) > 1:  # files in different folders are rivals if they list the same training images
        listed = [{entry.name for entry in file.kept("train")} for file in kept]
        times = Counter(name for names in listed for name in names)
        repeated = {name for name, count in times.items() if count > 1}
        _refuse_rivals([file for file, names in zip(kept, listed, strict=True) if names & repeated], root)
    return kept


def _refuse_rivals(rivals: list[LabelFile], root: Path) -> None:
    if rivals:
        raise BplatError(f"{root} has several lists: pass one of {short_list([str(file.path) for file in rivals])}")


def _overlay(survey: Survey, files: list[LabelFile]) -> Findings:
    """Add the images that no label file lists. They keep their folder's label only in a split that none covers."""
    found = combined(files)
    listed = {os.path.normpath(entry.name) for entry in found.entries}
    covered = {entry.split for entry in found.kept()}
    has_classes = survey.has_split_folders or survey.has_classes()
    for entry in survey.entries:
        if entry.name not in listed:
            if not entry.skipped and (entry.split in covered or not has_classes):
                entry.skipped = "no label file lists them"
            found.entries.append(entry)
    used = {survey.root.path / file.path for file in files}
    found.other_files = [file for file in survey.other_files if Path(file) not in used]
    found.tables, found.explained_files = survey.tables + found.tables, survey.explained_files
    found.warnings += survey.warnings
    if "train" not in covered:
        found.errors += survey.errors
    return found


def _labels_by_name(found: Findings) -> dict[str, str]:
    return {entry.name: entry.label for entry in found.kept() if entry.label}


def _has_usual_name(path: Path) -> bool:
    return bool(split_of(path.stem) or USUAL_NAME.search(path.stem))
