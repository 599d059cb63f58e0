"""The one rule by which folders, files and cells name a split, and how class names are spelled and ordered."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import lru_cache

SPLITS = ("train", "val", "test")
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation", "holdout"], "test"),
}
MISSING = {"", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "null", "\\n"}  # from R, pandas, Excel and SQL
FILLER = re.compile("(dataset|set|data|split|images?|imgs?|photos|pictures|files)$")  # as in trainset or test_images


def words_of(name: str) -> list[str]:
    """The lower-case words of `seg_train2017` or `PublicTest`."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.lower())


@lru_cache(maxsize=4096)
def split_of(name: str) -> str | None:
    """The split that a name mentions, if it mentions exactly one."""
    mentioned = {SPLIT_WORDS.get(FILLER.sub("", word)) for word in words_of(name)} - {None}
    return mentioned.pop() if len(mentioned) == 1 else None


def first_split(names: Iterable[str]) -> str | None:
    return next(filter(None, map(split_of, names)), None)


def is_split_name(name: str) -> bool:
    """True of `training_set`, which says nothing else, and false of `bullet_train`."""
    return split_of(name) is not None and not other_words(name)


def other_words(name: str) -> tuple[str, ...]:
    """What a name says besides its split."""
    return tuple(word for word in words_of(name) if not split_of(word) and not FILLER.fullmatch(word))


def class_name(text: str) -> str:
    """macOS stores accents decomposed, and a class must keep its name from one machine to the next."""
    return unicodedata.normalize("NFC", text.strip().encode(errors="replace").decode())


def ordered(names: Iterable[str]) -> list[str]:
    """Distinct names in natural order: 2 before 10."""
    return sorted(set(names), key=lambda name: (re.sub(r"\d+", lambda run: run[0].zfill(20), name), name))


def combined_labels(labels: Collection[str]) -> list[str]:
    """Those that join other labels, as `cat|dog` does."""
    known, combined = set(labels), []
    for label in ordered(known):
        listed = re.split(r"\s*[|;]\s*", label)
        words = re.split(r"\s*[,+]\s*|\s+", label)  # these occur in ordinary names too, so every word must be a label
        if (len(listed) > 1 and known & set(listed)) or (len(words) > 1 and known >= set(words)):
            combined.append(label)
    return combined


def one_to_one(pairs: Iterable[tuple[object, object]]) -> bool:
    """Whether the two sides of the pairs are two sets of names for the same groups."""
    distinct = set(pairs)
    return len(distinct) == len({left for left, _ in distinct}) == len({right for _, right in distinct})
