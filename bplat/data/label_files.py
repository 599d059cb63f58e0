"""Label files that lie beside or inside the image folders, and whether they or the folders give the labels."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path

from bplat.data.columns import Chosen, NoImagesError
from bplat.data.files import suffix_of
from bplat.data.findings import Findings
from bplat.data.folders import Survey
from bplat.data.lists import LabelFile, combined, read_label_table
from bplat.data.names import first_split, one_to_one, split_of
from bplat.data.tables import TABLE_SUFFIXES, read_table
from bplat.errors import BplatError
from bplat.progress import short_list

USUAL_NAME = re.compile("label|metadata|_classes|annotation|ground.?truth", re.IGNORECASE)
ANSWERS_NAME = re.compile("submission|prediction|result|mistake", re.IGNORECASE)  # its labels are a model's
DEEPEST = 3  # parts of a label file's path from the root
MOST_IN_A_FOLDER = 50  # more tables than this are one for each image


def with_label_files(survey: Survey, chosen: Chosen) -> Findings:
    """What a folder holds, going by its label files where it has any, and by its class folders elsewhere."""
    used = _choose(survey, _read_all(survey, chosen), chosen)
    if used:
        found = _overlay(survey, combined(used, survey.root))
    else:
        found = survey.found
        found.warnings += survey.empty_classes
        if chosen.label or chosen.path:
            found.errors.append(f"{survey.root} has no label file for --label-column or --path-column to apply to")
    label_files = {file.path for file in used}
    found.other_files = Counter(suffix_of(file) for file in survey.other_files if Path(file) not in label_files)
    return found


def _read_all(survey: Survey, chosen: Chosen) -> list[LabelFile]:
    has_images = bool(survey.found.samples() or survey.found.skipped)
    files = []
    for path in _candidates(survey):
        folders = path.parent.relative_to(survey.root).parts if survey.has_split_folders else ()
        split = first_split([*folders, path.stem])
        try:
            table = read_table(path, chosen)
            files.append(read_label_table(table, survey.root, split, chosen, must_exist=has_images))
        except NoImagesError as error:
            if _has_usual_name(path) and len(survey.found.labels()) < 2:
                survey.found.errors.insert(0, str(error))
        except BplatError as error:
            if _has_usual_name(path) and path.suffix.lower() != ".txt":
                raise
            files.append(LabelFile(path, Findings(errors=[str(error)])))
    return files


def _candidates(survey: Survey) -> list[Path]:
    by_folder = defaultdict(list)
    for path in (Path(file) for file in survey.other_files if suffix_of(file) in TABLE_SUFFIXES):
        is_prose = path.suffix.lower() == ".txt" and not _has_usual_name(path)
        if not is_prose and not ANSWERS_NAME.search(path.stem) and len(path.relative_to(survey.root).parts) <= DEEPEST:
            by_folder[path.parent].append(path)
    return [path for paths in by_folder.values() if len(paths) <= MOST_IN_A_FOLDER for path in paths]


def _choose(survey: Survey, files: list[LabelFile], chosen: Chosen) -> list[LabelFile]:
    """The label files to go by. Why any other that names images is passed over goes into the survey."""
    has_classes = len(survey.found.labels()) > 1
    by_folder = _labels_by_name(survey.found) if files and has_classes else {}
    usable, needed = [], False
    for file in files:
        name, listed = file.path.relative_to(survey.root), _labels_by_name(file.found)
        pairs = {(label, by_folder[image]) for image, label in listed.items() if image in by_folder}
        agrees = bool(pairs) and one_to_one(pairs)
        if file.found.errors:
            _report_unusable(file, survey, has_classes)
        elif pairs and not agrees and not chosen.label and not _outranks_folders(file, survey):
            survey.found.warnings.append(f"the folders give the labels, not {name}: pass that file to use its own")
        else:
            usable.append(file)
            gives_splits = split_of(file.path.stem) or "split" in file.found.columns
            needed = needed or not agrees or bool(gives_splits or chosen.label)
            if pairs and not agrees and not any(split_of(folder) for _, folder in pairs):
                file.found.warnings.append(f"{name} gives the labels, and the folders' names do not match them")
    return _one_for_each_split(usable, survey.root) if needed else []


def _report_unusable(file: LabelFile, survey: Survey, has_classes: bool) -> None:
    is_prose = file.path.suffix.lower() == ".txt" and not file.found.samples()
    if is_prose or split_of(file.path.stem) == "test":  # a contest's test list has no labels
        return
    if has_classes:
        survey.found.warnings.append(f"{file.path.name} is not used: {file.found.errors[0]}")
    else:
        survey.found.errors.insert(0, file.found.errors[0])


def _outranks_folders(file: LabelFile, survey: Survey) -> bool:
    """A list of credits has no label column, and a list of predictions repeats the folders' names."""
    if file.guessed:
        return bool(split_of(file.path.stem)) or "label" in file.path.stem.lower()
    return _has_usual_name(file.path) or not file.found.labels() & survey.found.labels()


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
            best[0].found.warnings.append(f"these files list images too, and are not used: {short_list(unused)}")
        kept += best
    if len(by_folder) > 1:  # files in different folders are rivals if they list the same training images
        listed = [{sample.name for sample in file.found.splits.get("train", [])} for file in kept]
        times = Counter(name for names in listed for name in names)
        _refuse_rivals(
            [file for file, names in zip(kept, listed, strict=True) if any(times[n] > 1 for n in names)], root
        )
    return kept


def _refuse_rivals(rivals: list[LabelFile], root: Path) -> None:
    if rivals:
        names = [str(file.path.relative_to(root)) for file in rivals]
        raise BplatError(f"{root} has several lists: pass one of {short_list(names)}")


def _overlay(survey: Survey, found: Findings) -> Findings:
    """Add the images that no label file lists. They keep their folder's label only in a split that none covers."""
    listed = {os.path.normpath(sample.name) for sample in found.samples()}
    listed |= {name for names in found.skipped.values() for name in names}
    covered = {split for split, samples in found.splits.items() if samples}
    has_classes = survey.has_split_folders or len(survey.found.labels()) > 1
    for split, samples in survey.found.splits.items():
        unlisted = [sample for sample in samples if sample.name not in listed]
        if has_classes and split not in covered:
            found.splits[split] += unlisted
        else:
            found.skipped["no label file lists them"] += [sample.name for sample in unlisted]
    for reason, names in survey.found.skipped.items():
        found.skipped[reason] += [name for name in names if name not in listed]
    found.warnings += survey.found.warnings
    if "train" not in covered:
        found.errors += survey.found.errors
    return found


def _labels_by_name(found: Findings) -> dict[str, str]:
    return {sample.name: sample.label for sample in found.samples() if sample.label}


def _has_usual_name(path: Path) -> bool:
    return bool(split_of(path.stem) or USUAL_NAME.search(path.stem))
