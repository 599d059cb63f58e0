"""Timing contenders in turn, so that a noisy machine slows them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from bplat.progress import track


@dataclass(frozen=True)
class Spread:
    median: float
    low: float  # the quartiles
    high: float

    @classmethod
    def of(cls, values: list[float]) -> "Spread":
        low, median, high = statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3
        return cls(median, low, high)

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f}-{self.high:.2f})"


@dataclass(frozen=True)
class Times:
    seconds: list[float]  # a call, in each round

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def speed_over(self, other: "Times") -> Spread:
        return Spread.of([others / own for own, others in zip(self.seconds, other.seconds, strict=True)])


def race(contenders: Mapping[str, Callable[[], object]], rounds: int, turn: float = 0.2) -> dict[str, Times]:
    """In each round, each contender is called for `turn` seconds, and at least once."""
    for call in contenders.values():
        call()
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in track(range(rounds), "timing", rounds):
        for name, call in contenders.items():
            calls, start = 0, time.perf_counter()
            while not calls or time.perf_counter() - start < turn:
                call()
                calls += 1
            seconds[name].append((time.perf_counter() - start) / calls)
    return {name: Times(values) for name, values in seconds.items()}
