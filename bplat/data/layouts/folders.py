"""Class folders, with or without train, val and test above or inside them."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from bplat.data.dataset import Dataset, DataWarning, Sample
from bplat.data.files import UNSUPPORTED_SUFFIXES, Root, is_image_name, suffix_of
from bplat.data.names import FILLER, class_name, is_split_name, other_words, split_of

GIVE_LABELS = "put each class's images in a folder named after it, or list them in a CSV file of path and label"


@dataclass
class Folder:
    path: PurePosixPath  # within the data set
    files: list[str]  # at any depth, as in `Root.names`

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def subfolders(self) -> list["Folder"]:
        inside, depth = defaultdict(list), len(self.path.parts)
        for file in self.files:
            if file.count("/") > depth:
                inside[file.split("/")[depth]].append(file)
        return [Folder(self.path / name, files) for name, files in sorted(inside.items())]

    @cached_property
    def images(self) -> int:
        return sum(1 for file in self.files if suffix_of(file) and is_image_name(file))

    @property
    def loose_images(self) -> int:
        return self.images - sum(folder.images for folder in self.subfolders)


def read_folders(root: Root, *, only_classes: bool = False) -> Dataset:
    """`only_classes` is `--layout folders`: each subfolder is a class, whatever it is called."""
    whole = Folder(PurePosixPath(), root.names)
    top = whole if only_classes else _top(whole)
    split_folders = []
    classes = [(folder, "train", folder.name) for folder in top.subfolders]
    if only_classes:
        layout = "class folders, as --layout says"
    elif _holds_splits(top):
        split_folders = [(folder, split) for folder in top.subfolders if (split := split_of(folder.name))]
        layout = f"class folders inside split folders ({', '.join(folder.name for folder, _ in split_folders)})"
        classes = [(inner, split, inner.name) for folder, split in split_folders for inner in _classes_of(folder)]
    elif len(top.subfolders) > 1 and all(map(_holds_only_splits, top.subfolders)):
        layout = "split folders inside class folders"
        classes = [
            (inner, split_of(inner.name) or "", name) for outer, _, name in classes for inner in outer.subfolders
        ]
    else:
        layout = "class folders"

    # Each file's split and label. The order of the labelled ones decides a run's batches.
    places = {file: (split, class_name(name)) for folder, split, name in classes for file in folder.files}
    places |= {file: (split, "") for folder, split in split_folders for file in folder.files if file not in places}
    places |= {file: ("" if split_folders else "train", "") for file in whole.files if file not in places}
    rows, other_files, warnings = [], [], []
    for name, (split, label) in places.items():
        file, suffix = str(root.path / name), suffix_of(name)
        if suffix in UNSUPPORTED_SUFFIXES:
            rows.append(Sample(name, label, file, skipped=f"their format ({suffix}) is not supported"))
        elif is_image_name(name) and (suffix or label):
            skipped = "" if split else "they are not under train, val or test"
            rows.append(Sample(name, label, file, split=split, skipped=skipped))
        elif not (root.path / name).exists():
            warnings.append(DataWarning("layout", f"{name} is a link that leads nowhere: is a drive not mounted?"))
        elif not name.endswith("/"):
            other_files.append(name)

    error = ""
    for folder, split, _ in classes:
        if not any(map(is_image_name, folder.files)):
            problem = f"the class folder {root.path / folder.path} has no images in a supported format"
            # The service marks its --keep-unsure folder, where a person's corrections may well leave a guess empty.
            corrected = any((above / ".index").is_file() for above in (root.path / folder.path).parents[:2])
            if split == "train" and not corrected:
                error = f"{problem}: add some, remove it, or leave it out with --exclude"
            else:
                warnings.append(DataWarning("classes", problem))
    names = [folder.name for folder, _ in split_folders]
    if not classes or any(split == "train" and not folder.subfolders for folder, split in split_folders):
        error = f"{root.path} has no class folders and no label file that can be read: {GIVE_LABELS}"
        error += f". If {', '.join(names)} are classes and not splits, pass --layout folders" if names else ""
    elif len(names) > 1 and "train" not in map(split_of, names) and not any(map(is_split_name, names)):
        error = f"{', '.join(names)} may be classes or splits: pass --layout folders, or one of them as the data"
    layout += f", under {top.path}" if top is not whole else ""
    return Dataset(rows, layout, other_files=other_files, warnings=warnings, label_error=error)


def _top(folder: Folder) -> Folder:
    """The folder that holds the splits or the classes. An unpacked archive often wraps it in others."""
    inner = folder
    while not _holds_splits(inner) and (fuller := [each for each in inner.subfolders if each.images == inner.images]):
        inner = fuller[0]
    if inner.images and _holds_splits(inner) and any(each.subfolders for each in inner.subfolders):
        return inner  # whatever folders of annotations lie beside the way there
    while wrapped := _wrapped(folder):
        folder = wrapped
    return folder


def _wrapped(folder: Folder) -> Folder | None:
    """The one folder that `folder` holds, if that is neither a class nor a split."""
    if len(folder.subfolders) != 1 or folder.loose_images:
        return None
    (inner,) = folder.subfolders
    is_split = is_split_name(inner.name) and split_of(inner.name) != split_of(folder.name)
    is_class = not inner.subfolders or (len(inner.subfolders) == 1 and inner.loose_images)
    return None if is_split or is_class else inner


def _classes_of(split: Folder) -> list[Folder]:
    """They may lie deeper, as in seg_train/seg_train/CLASS or train/images/CLASS."""
    inner = _wrapped(split)
    if inner and (split_of(inner.name) or FILLER.fullmatch(inner.name.lower())):
        return _classes_of(inner)
    return split.subfolders


def _holds_splits(folder: Folder) -> bool:
    """Names alone cannot tell, because "train" may be a class beside "bus" and "car"."""
    named = [inner for inner in folder.subfolders if split_of(inner.name)]
    others = len(folder.subfolders) - len(named)
    if len({split_of(inner.name) for inner in named}) == 1 and len({other_words(inner.name) for inner in named}) > 1:
        return False  # such as freight_train and passenger_train
    plain = {split_of(inner.name) for inner in named if is_split_name(inner.name)}
    if not any(inner.subfolders for inner in named):  # "valid" and "invalid" are classes
        return bool(named) and others <= (2 * len(plain) if len(plain) > 1 else 0)
    if len(plain) > 1 or others < len(named) or (plain and others == 1):
        return True
    return sum(inner.images for inner in named) > folder.images / 2


def _holds_only_splits(folder: Folder) -> bool:
    names = [inner.name for inner in folder.subfolders]
    return bool(names) and all(map(is_split_name, names)) and not folder.loose_images
