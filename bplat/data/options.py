"""The flags that say how a data set is read. Every command that reads one takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from bplat.errors import BplatError


@dataclass(frozen=True)
class DataOptions:
    """What is left unset is recognised from the data."""

    label_column: str | None = None
    path_column: str | None = None
    exclude: Sequence[str] | None = None  # globs, kept as a list so that they come back from JSON unchanged
    layout: str | None = None
    group: str | None = None  # a column's title, or a regular expression

    def __post_init__(self) -> None:
        globs = [self.exclude] if isinstance(self.exclude, str) else self.exclude or []
        object.__setattr__(self, "exclude", list(globs) or None)
        if self.layout not in (None, "folders"):
            raise BplatError(f"layout must be folders, not {self.layout!r}")
        if self.layout and (self.label_column or self.path_column):
            raise BplatError("--layout folders reads no table, so --label-column and --path-column do not apply")

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> Self:
        """From a run's options, which hold others too."""
        return cls(**{field.name: options.get(field.name) for field in fields(cls)})

    def flags(self) -> list[str]:
        """The words of a command line that reads the data in the same way."""
        words = []
        for field in fields(DataOptions):
            value = getattr(self, field.name)
            for text in [value] if isinstance(value, str) else value or []:
                words += ["--" + field.name.replace("_", "-"), text]
        return words
