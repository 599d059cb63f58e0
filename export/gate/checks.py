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
    share_of_bound: float | None = None  # how much of its allowance the value uses

    def __str__(self) -> str:
        bound = f" ({self.bound})" if self.bound else ""
        return f"{'ok  ' if self.passed else 'FAIL'}  {self.name}: {self.found}{bound}"


def at_most(name: str, value: float, bound: float, style: str = ".3g") -> Check:
    share = float(value / bound) if bound else None
    return Check(name, bool(value <= bound), f"{value:{style}}", f"at most {bound:{style}}", float(value), share)


def at_least(name: str, share: float, bound: float) -> Check:
    used = float((1 - share) / (1 - bound)) if bound < 1 else None
    return Check(name, bool(share >= bound), f"{share:.2%}", f"at least {bound:.0%}", float(share), used)


def none_of(name: str, faults: list[str]) -> Check:
    return Check(name, not faults, ", ".join(faults[:5]) or "none")


@dataclass
class Report:
    """As text it gives the verdict, the checks that failed, and the notes. `verbose` lists every check."""

    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    advice: str | None = None  # why a file that was written rightly would fail these checks, and what to try
    verbose: bool = False

    @property
    def failures(self) -> list[str]:
        return [check.name for check in self.checks if not check.passed]

    @property
    def cause(self) -> str:
        """The failures in one line, for an error message."""
        first, *others = self.failures
        return first + (f", and {len(others)} more" if others else "") + (f". {self.advice}" if self.advice else "")

    def to_dict(self) -> dict[str, Any]:
        return {"passed": not self.failures, "checks": [vars(check) for check in self.checks], "notes": self.notes}

    def __str__(self) -> str:
        count, failed = len(self.checks), len(self.failures)
        verdict = f"FAILED {failed} of {count} checks." if failed else f"Passed all {count} checks."
        shown = [str(check) for check in self.checks if self.verbose or not check.passed]
        return "\n  ".join([verdict, *shown, *self.notes])
