"""The Prometheus metrics. Each process counts for itself, and whichever is asked adds them up."""

import mmap
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily

from bplat.serve.monitoring.logs import count_dropped_lines_with, log
from bplat.serve.monitoring.series import Family, SeriesStore, add_up
from bplat.serve.scheduling.limits import Limits

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
BATCH_SIZES = [2**power for power in range(9)]
SCORES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)

NO_MODEL = ""  # the label of a request that named no known model, or was refused before it could
MAX_CLASSES = 1000  # of one model that have a series of their own
OTHER_CLASSES = "__other__"
LABEL_CHARACTERS = 200  # a class's name is cut to this
SERIES_PER_MODEL = 2 * MAX_CLASSES  # the rest is ample for every route with every status


class Metrics:
    """With `workers`, it is made before they are forked."""

    def __init__(self, limits: Limits, workers: int = 0) -> None:
        self.limits, self._processes = limits, _Processes(workers)
        capacity = SERIES_PER_MODEL * (len(limits.images.used_by_model) + 1)
        self._stores = [SeriesStore(capacity) for _ in range(workers + 1)]  # the last is this process's
        self._families: dict[str, Family] = {}

        add = self._add
        self.requests = add("counter", "bplat_requests", "Requests answered.", ["model", "route", "status"])
        self.reloads = add("counter", "bplat_reloads", "Model reloads.", ["model", "result"])
        self.queue_depth = add("gauge", "bplat_queue_depth", "Images waiting for a batch.", ["model"])
        self.batch_size = add("histogram", "bplat_batch_size", "Images in a batch.", ["model"], BATCH_SIZES)
        self.stages = add("histogram", "bplat_stage_seconds", "Time by stage.", ["model", "stage"], SECONDS)
        self.predictions = add("counter", "bplat_predictions", "Images by their best class.", ["model", "label"])
        self.top_score = add("histogram", "bplat_top_score", "The best class's score.", ["model"], SCORES)
        self.unfamiliar = add("counter", "bplat_unfamiliar", "Images unlike the training images.", ["model"])
        self.unsure = add("counter", "bplat_unsure", "Unsure images, by what became of them.", ["model", "result"])
        dropped = add("counter", "bplat_log_dropped_lines", "Log lines that could not be written.", [])
        dropped.labels()
        count_dropped_lines_with(lambda lines: dropped.labels().inc(lines))

    def start_worker(self, index: int) -> None:
        """Called in the new process, which counts in that worker's store from now on."""
        self._stores[index].take_over()
        for family in self._families.values():
            family.count_in(self._stores[index])
        self._processes.start_worker(index)

    def forget(self, index: int) -> None:
        """Called in the supervisor, for a worker that has ended. What it counted stays."""
        self._stores[index].zero(self.queue_depth.name)
        self._processes.forget(index)

    def class_labels(self, model: str) -> set[str]:
        """Those that have a series, in any worker and from any version of the model."""
        prefix = (self.predictions.name, model)
        return {key[2] for key in add_up(self._stores) if key[:2] == prefix} - {OTHER_CLASSES}

    def exposition(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        metrics = {name: Metric(name, family.help, family.kind) for name, family in self._families.items()}
        for (name, *values), cells in add_up(self._stores).items():
            self._families[name].add_samples(metrics[name], values, cells)
        yield from metrics.values()
        images, size = self.limits.images.used.total, self.limits.bytes.used.total
        yield GaugeMetricFamily("bplat_pending_images", "Images admitted and not yet answered.", images)
        yield GaugeMetricFamily("bplat_pending_bytes", "Bytes admitted and not yet answered.", size)
        yield from self._processes.collect()

    def _add(self, kind: str, name: str, help: str, labels: list[str], buckets: Sequence[float] = ()) -> Family:
        self._families[name] = Family(self._stores[-1], kind, name, help, labels, buckets)
        return self._families[name]


class ModelMetrics:
    """One model's series. They all start at 0, since Prometheus sees no increase in a series' first value."""

    def __init__(self, metrics: Metrics, model: str, classes: Sequence[str] = ()) -> None:
        self.queue_depth = metrics.queue_depth.labels(model)
        self.batch_size = metrics.batch_size.labels(model)
        self.decode = metrics.stages.labels(model, "decode")
        self.queue = metrics.stages.labels(model, "queue")
        self.inference = metrics.stages.labels(model, "inference")
        self._top_score = metrics.top_score.labels(model)
        self._unfamiliar = metrics.unfamiliar.labels(model)
        self._predictions = [metrics.predictions.labels(model, label) for label in _labels(metrics, model, classes)]

    def count_answer(self, best_class: int, score: float, unfamiliar: bool | None) -> None:
        self._predictions[best_class].inc()
        self._top_score.observe(score)
        if unfamiliar:
            self._unfamiliar.inc()


def _labels(metrics: Metrics, model: str, classes: Sequence[str]) -> list[str]:
    """The label under which each class is counted. The classes of earlier versions count towards the bound."""
    taken, labels = metrics.class_labels(model), []
    for name in classes:
        label = name[:LABEL_CHARACTERS]
        if len(taken) < MAX_CLASSES:
            taken.add(label)
        labels.append(label if label in taken else OTHER_CLASSES)
    if left_out := labels.count(OTHER_CLASSES):
        log(f"the metrics name {MAX_CLASSES} classes, and count {left_out} more as {OTHER_CLASSES}", model=model)
    return labels


class _Processes:
    """The standard process_* metrics, added up over the workers.

    Descriptors are limited in each process, so theirs are the greatest of any worker: open over max then nears 1 as
    soon as one worker is about to run out.
    """

    def __init__(self, workers: int) -> None:
        self._main = os.getpid()
        self._pids = memoryview(mmap.mmap(-1, 8 * workers)).cast("q") if workers else [self._main]
        self._ended_cpu, self._reported_cpu = (memoryview(mmap.mmap(-1, 8)).cast("d") for _ in range(2))

    def start_worker(self, index: int) -> None:
        self._pids[index] = os.getpid()

    def forget(self, index: int) -> None:
        self._pids[index] = 0
        times = os.times()
        self._ended_cpu[0] = times.children_user + times.children_system

    def collect(self) -> Iterator[Metric]:
        totals = defaultdict[str, float](float, process_cpu_seconds=self._ended_cpu[0])
        for pid in filter(None, self._pids):
            for metric in _read_process(pid):
                combine = max if metric.name.endswith("_fds") else sum
                totals[metric.name] = combine([totals[metric.name], metric.samples[0].value])
        # For a moment, a worker that dies is among neither the living nor the ended.
        self._reported_cpu[0] = max(self._reported_cpu[0], totals["process_cpu_seconds"])
        totals["process_cpu_seconds"] = self._reported_cpu[0]
        for metric in _read_process(self._main):
            if metric.name != "process_start_time_seconds":
                metric.samples[0] = metric.samples[0]._replace(value=totals[metric.name])
            yield metric


def _read_process(pid: int) -> Iterable[Metric]:
    return ProcessCollector(pid=lambda: pid, registry=None).collect()
