"""Segmentation masks among the pictures: files of flat colour, each named after a picture that is not.

The names say which files one glob would leave out, and a few of those are decoded to see whether they are masks.
"""

import fnmatch
import glob
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from bplat.data.findings import count_of
from bplat.data.samples import Sample
from bplat.errors import ImageError
from bplat.images.decode import as_seen, open_image

T = TypeVar("T")

NAMES_SAMPLED = 2000  # to propose globs
MOST_GLOBS = 24  # tried, of those that match most names
PROBES = 12  # files decoded for a glob, if they keep turning out to be masks
FEWEST = 3  # masks
PAIRED_SHARE = 0.8  # of the files that a glob matches, each with a namesake that it does not match
SIDE = 256  # px; a smaller picture would blur a mask's edges
# In a mask, most pixels equal their neighbours, and a few colours fill most of what is not background.
EQUAL_NEIGHBOURS, FEW_COLOURS, FEW_COLOURS_SHARE = 0.5, 16, 0.35


def mask_warnings(samples: Sequence[Sample]) -> Iterator[str]:
    by_name = {sample.name: sample for sample in samples if not sample.packed}
    namesakes = _namesakes(list(by_name))
    if not namesakes:
        return

    @lru_cache(maxsize=4 * PROBES)
    def picture(name: str) -> NDArray[np.int32] | None:
        return _colours(by_name[name])

    def are_masks(pairs: list[tuple[str, str]]) -> bool:
        """All that can be read are flat, not all are blank, and most have a namesake that could be their photograph."""
        drawn, paired = False, 0
        for name, namesake in pairs:
            if (mask := picture(name)) is None:
                continue
            if not _is_flat(mask):
                return False
            drawn = drawn or bool((mask != mask[0, 0]).any())
            photo = picture(namesake)
            paired += photo is not None and not _is_flat(photo)
        return drawn and paired > len(pairs) / 2

    masks: dict[str, None] = {}
    flags = []
    for pattern, matched, pairs in _candidates(list(by_name), namesakes):
        if not any(name in masks for pair in pairs for name in pair) and are_masks(_spread(pairs, PROBES)):
            masks |= dict.fromkeys(matched)
            flags.append(f"--exclude {shlex.quote(pattern)}")
    if masks:
        yield (
            f"{count_of(list(masks))} look like masks of other pictures, and are read as pictures themselves: "
            f"pass {' '.join(flags)} to leave them out"
        )


def _namesakes(names: list[str]) -> dict[str, list[str]]:
    """For each name that has any, those with the same rarest word, as `img_7.jpg` has in `mask_7.png`."""
    words = [re.findall(r"[0-9]+|[^\W\d_]+", _stem(name).lower()) for name in names]
    counts = Counter(word for each in words for word in set(each))
    by_word = defaultdict(list)
    for name, each in zip(names, words, strict=True):
        by_word[min(each, key=lambda word: (counts[word], word), default="")].append(name)
    return {name: alike for alike in by_word.values() if len(alike) > 1 for name in alike}


def _candidates(
    names: list[str], namesakes: dict[str, list[str]]
) -> list[tuple[str, list[str], list[tuple[str, str]]]]:
    """Globs, with the names that each matches, and those paired with a namesake. The one with most pairs is first."""
    sampled = names[:: 1 + 2 * (len(names) // (2 * NAMES_SAMPLED))]  # an odd step, as masks may alternate with photos
    proposed = Counter(pattern for name in sampled for pattern in _globs_for(name))
    candidates, tried = [], set()
    for pattern in [pattern for pattern, count in proposed.most_common() if count < len(sampled)][:MOST_GLOBS]:
        matches = re.compile(fnmatch.translate(pattern)).match
        matched = list(filter(matches, names))
        inside, pairs = frozenset(matched), []
        for name in matched:
            if namesake := next((other for other in namesakes.get(name, [])[:100] if other not in inside), None):
                pairs.append((name, namesake))
        if len(pairs) >= max(FEWEST, PAIRED_SHARE * len(matched)) and inside not in tried:
            tried.add(inside)
            candidates.append((pattern, matched, pairs))
    return sorted(candidates, key=lambda candidate: (-len(candidate[2]), len(candidate[1])))


def _globs_for(name: str) -> list[str]:
    """By a folder, by a word of the file's name, and by its suffix. Of those that match alike, the first is used."""
    *folders, file = name.split("/")
    suffix = glob.escape(file.removeprefix(_stem(name)))
    words = re.findall(r"[\W_]?[^\W\d_]+", f"/{_stem(name)}")
    patterns = [f"{'*/' if depth else ''}{glob.escape(folder)}/*" for depth, folder in enumerate(folders)]
    patterns += [f"*{glob.escape(word)}*{suffix}" for word in words]
    patterns += [f"*{word}*/*" for folder in folders for word in re.findall(r"[^\W\d_]+", folder)]  # train_masks
    return list(dict.fromkeys([*patterns, f"*{suffix}"]))


def _colours(sample: Sample) -> NDArray[np.int32] | None:
    """One number for each pixel, in some of the rows. None if the file cannot be read."""
    try:
        image = open_image(sample.read(), SIDE)
        if image.mode.startswith("I;16"):  # numbered regions, which 8 bits would show as black
            colours = np.asarray(image, np.int32)
        else:
            colours = np.asarray(as_seen(image, SIDE)) @ np.array([2**16, 2**8, 1], np.int32)
    except (ImageError, OSError, ValueError):
        return None
    return colours[:: 1 + len(colours) // SIDE].copy()


def _is_flat(colours: NDArray[np.int32]) -> bool:
    if colours.shape[1] < 2 or (colours[:, 1:] == colours[:, :-1]).mean() < EQUAL_NEIGHBOURS:
        return False
    _, *foreground = np.sort(np.unique(colours, return_counts=True)[1])[::-1]
    return bool(sum(foreground[:FEW_COLOURS]) >= FEW_COLOURS_SHARE * sum(foreground))


def _stem(name: str) -> str:
    file = name.rpartition("/")[2]
    return file.rpartition(".")[0] or file


def _spread(items: list[T], count: int) -> list[T]:
    return [items[index] for index in sorted(set(np.linspace(0, len(items) - 1, count).astype(int)))]
