"""The parity report."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    found: str
    bound: str = ""
    value: float | None = None


def at_most(name: str, value: float, bound: float, style: str = ".3g") -> Check:
    return Check(name, bool(value <= bound), f"{value:{style}}", f"at most {bound:{style}}", float(value))


def at_least(name: str, share: float, bound: float) -> Check:
    return Check(name, bool(share >= bound), f"{share:.2%}", f"at least {bound:.0%}", float(share))


def none_of(name: str, faults: list[str]) -> Check:
    return Check(name, not faults, ", ".join(faults[:5]) or "none")


@dataclass
class Report:
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    advice: str | None = None  # why a file that was written rightly would fail these checks, and what to try

    @property
    def failures(self) -> list[str]:
        return [check.name for check in self.checks if not check.passed]

    def to_dict(self) -> dict[str, Any]:
        return {"passed": not self.failures, "checks": [vars(check) for check in self.checks], "notes": self.notes}

    def __str__(self) -> str:
        width = max(len(check.name) for check in self.checks)
        rows = [
            f"{'ok  ' if c.passed else 'FAIL'}  {c.name:<{width}}  {c.found}{f' ({c.bound})' if c.bound else ''}"
            for c in self.checks
        ]
        return "\n".join(rows + self.notes)
