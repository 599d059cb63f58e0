"""Files that name many of the pictures, and so may hold their labels. They are searched as text, and never parsed."""

import gzip
import mimetypes
import os
import re
import unicodedata
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from bplat.data.files import is_image_name, suffix_of
from bplat.progress import short_list

# Many pictures are a share of them, but never fewer than the first count, and the second is always enough.
MANY_SHARE, FEWEST, ENOUGH = 0.2, 3, 200
HEAD_BYTES = 2**20  # searched at the start of a file
MOST_BYTES, MOST_FILES = 2**22, 500  # searched among the files of one suffix; of the rest, only the names are
MOST_WORDS = 6  # at the end of a picture's name, by which it is recognised
# Credits, checksums, a model's answers, our own pages, archives of the pictures, and a phone's edits.
NOT_ANNOTATIONS = re.compile(
    r"licen[cs]e|readme|credit|attribution|checksum|md5|sha[0-9]+|submission|prediction|mistake"
    r"|\.(html?|tar|tar\.\w+|tgz|aae)$",
    re.IGNORECASE,
)
WRITE_A_TABLE = "write a table with the columns path,label, and pass that"


class PictureNames:
    """Finds pictures by the words of their names, whatever stands before, after or between those."""

    def __init__(self, pictures: Iterable[str]) -> None:
        self._by_stem: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._by_phrase: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for picture in pictures:
            folder, _, name = picture.rpartition("/")
            stem = _words(name.rpartition(".")[0] or name)[-MOST_WORDS:]
            self._by_stem[stem].append(picture)
            # Any text has "12" or "a" in it, so such a name needs its suffix or its folder.
            is_telling = len("".join(stem)) >= (5 if "".join(stem).isdigit() else 4)
            for phrase in [stem] if is_telling else {_words(name), _words(folder)[-1:] + stem} - {stem}:
                self._by_phrase[phrase].append(picture)
        self.count = sum(map(len, self._by_stem.values()))
        self._lengths = set(map(len, self._by_phrase))

    def named_by(self, file: str, head: bytes) -> set[str]:
        """The pictures that a file names in its own name, or in its first bytes."""
        words = _words(f"{Path(file).name} {_text(head)}")
        named = set(self._by_stem.get(_words(Path(file).stem)[-MOST_WORDS:], []))
        for length in self._lengths:
            phrases = set(zip(*(words[start:] for start in range(length)), strict=False))
            named.update(picture for phrase in phrases for picture in self._by_phrase.get(phrase, []))
        # Short names such as "12" do count by themselves where they tell the pictures apart, and most are there.
        alone = {found[0] for word in set(words) if len(found := self._by_stem.get((word,), [])) == 1}
        return named | alone if len(alone) > self.count / 2 else named

    def are_many(self, named: set[str]) -> bool:
        distinct = {picture.rpartition("/")[2] for picture in named}
        return len(distinct) >= FEWEST and len(named) >= min(ENOUGH, MANY_SHARE * self.count)


def unused_annotations(root: Path, files: list[str], pictures: list[str]) -> Iterator[str]:
    """Files of one suffix count together, since there may be one for each split, each folder or each picture."""
    by_suffix = defaultdict(list)
    for file in files:
        kind = mimetypes.types_map.get(suffix_of(file), "")
        if not NOT_ANNOTATIONS.search(Path(file).name) and not kind.startswith(("video/", "audio/")):
            by_suffix[suffix_of(file)].append(file)
    if not by_suffix:
        return
    names = PictureNames(pictures)
    for suffix, candidates in by_suffix.items():
        naming, named, searched = [], set(), 0
        for number, file in enumerate(sorted(candidates, key=lambda file: file.count(os.sep))):
            head = head_of(file) if number < MOST_FILES and searched < MOST_BYTES else b""
            searched += len(head)
            if found := names.named_by(file, head):
                naming.append(os.path.relpath(file, root))
                named |= found
        if names.are_many(named):
            subject = f"{naming[0]} is not used, though it names" if len(naming) == 1 else _several(naming, suffix)
            yield f"{subject} at least {len(named):,} of the pictures: if the labels are there, {WRITE_A_TABLE}"


def head_of(file: str) -> bytes:
    """A file's first bytes, unpacked if it is compressed, as a workbook is. One that cannot be read has none."""
    try:
        if not zipfile.is_zipfile(file):
            with gzip.open(file) if suffix_of(file) == ".gz" else Path(file).open("rb") as stream:
                return stream.read(HEAD_BYTES)
        head = b""
        with zipfile.ZipFile(file) as archive:
            # A workbook keeps its text in sharedStrings.xml, which sorts before the sheets.
            for member in sorted(name for name in archive.namelist() if not is_image_name(name))[:MOST_FILES]:
                with archive.open(member) as part:
                    head += b" " + part.read(max(0, HEAD_BYTES - len(head)))
        return head
    except Exception:  # each kind of damage, and each unsupported archive, has an error of its own
        return b""


def _several(files: list[str], suffix: str) -> str:
    if len(files) <= 5:
        return f"{short_list(files)} are not used, though they name"
    return f"{len(files):,} {suffix} files ({files[0]}, {files[1]}, ...) are not used, though they name"


def _text(data: bytes) -> str:
    """Without the zero bytes of UTF-16 and UTF-32, and with the escapes of addresses and of JSON undone."""
    text = unquote(data.replace(bytes(4), b" ").replace(b"\0", b"").decode(errors="replace"))
    return re.sub(r"\\u([0-9a-fA-F]{4})", lambda found: chr(int(found[1], 16)), text)


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", unicodedata.normalize("NFC", text).casefold()))
