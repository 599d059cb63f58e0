"""A model's speed in each backend, as a ratio to the first one's in the same rounds."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata

from bplat.card import Card
from bplat.errors import NoGpuError, UnavailableError, first_line
from bplat.images.bundled import drawn_images
from bplat.machine import processor_name
from bplat.progress import aligned, note, track
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import Pixels
from bplat.runtime.choice import candidates
from bplat.runtime.gpu import gpu_name
from bplat.runtime.loaded import LoadedModel
from bplat.runtime.selftest import SelfTestError

PACKAGES = ("torch", "onnxruntime", "onnxruntime-gpu", "openvino", "tensorrt-cu13", "tensorrt-rtx")

Contenders = Mapping[str, Callable[[Pixels], object]]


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
    """The contenders take turns, so that a noisy machine slows them alike. Each has `turn` seconds, or one call."""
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


@dataclass(frozen=True)
class SpeedRow:
    backend: str
    batch: int
    ms_per_batch: float
    images_per_second: float
    speed: Spread  # over the baseline's


@dataclass(frozen=True)
class SpeedTable:
    model: str
    size: int  # of the input, in pixels a side
    trained: bool
    machine: str
    threads: int
    rounds: int
    baseline: str
    rows: list[SpeedRow]

    @property
    def fastest(self) -> SpeedRow:
        return max(self.rows, key=lambda row: row.images_per_second)

    def __str__(self) -> str:
        rows = [["backend", "batch", "ms", "images/s", "speed"]]
        for row in self.rows:
            times = f"{row.ms_per_batch:.2f}", f"{row.images_per_second:.1f}"
            rows.append([row.backend, str(row.batch), *times, str(row.speed)])
        model, fastest = self.model + ("" if self.trained else " (untrained weights)"), self.fastest
        head = f"{model} at {self.size} px, {self.threads} thread(s), {self.machine}"
        legend = f"Speed is over {self.baseline}: the median of {self.rounds} rounds, and its quartiles."
        verdict = f"Fastest: {fastest.backend} at batch {fastest.batch}."
        return "\n".join([head, legend, "", *aligned(rows), "", verdict])


def contenders(artifacts: Sequence[Artifact], device: str, threads: int, max_batch: int) -> Contenders:
    """Every backend that loads and passes its self-test. Eager PyTorch comes first, if there is a checkpoint."""
    found, said = {}, set[str]()
    for artifact in artifacts:
        for name, place in candidates(artifact, "auto", device):
            for precision in ["fp32", "fp16"] if name == "torch" and place != "cpu" else ["auto"]:
                try:
                    model = LoadedModel(
                        artifact, backend=name, device=place, threads=threads, precision=precision, max_batch=max_batch
                    )
                except (UnavailableError, SelfTestError) as error:
                    if device != "auto" or not isinstance(error, NoGpuError):
                        note(f"left out {name} on {place}: {first_line(error)}")
                    break
                for line in model.notes[:-1]:  # the last only names the backend
                    if line not in said:
                        note(line)
                said.update(model.notes)
                found[f"{model.backend} {model.device} {model.precision}"] = model.run
    if not found:
        raise UnavailableError("no backend can run this model here")
    return found


def measure(contenders: Contenders, card: Card, batches: Sequence[int], rounds: int, threads: int) -> SpeedTable:
    baseline, rows = next(iter(contenders)), []
    for batch in batches:
        images = drawn_images(range(batch), card.size)
        times = race({name: partial(run, images) for name, run in contenders.items()}, rounds)
        rows += [
            SpeedRow(name, batch, t.median * 1e3, batch / t.median, t.speed_over(times[baseline]))
            for name, t in times.items()
        ]
    return SpeedTable(card.name, card.size, card.trained, describe_machine(), threads, rounds, baseline, rows)


def has_gpu() -> bool:
    with suppress(UnavailableError):
        return bool(gpu_name(0))
    return False


def describe_machine() -> str:
    parts = [processor_name(), gpu_name(0)] if has_gpu() else [processor_name()]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            parts.append(f"{package} {metadata.version(package)}")
    return ", ".join(parts)
