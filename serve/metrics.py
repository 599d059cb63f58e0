"""Prometheus metrics. With several workers each writes its own files, and whichever is asked adds them up."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client import values as storage
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from bplat.serve.scheduling.limits import Limits

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
BATCH_SIZES = [2**power for power in range(9)]
NO_MODEL = ""  # the label of a request that named no known model, or was refused before it could


class Metrics:
    def __init__(self, limits: Limits, folder: Path | None = None) -> None:
        """`folder` is where the workers write, if there are several."""
        self._registry = CollectorRegistry()
        self._registry.register(_Pending(limits))
        if folder:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)
            # The library chose its storage as it was imported, before the fork. It would ask for the pid at each write.
            pid = os.getpid()
            storage.ValueClass = storage.MultiProcessValue(lambda: pid)
            MultiProcessCollector(self._registry, str(folder))
            self._registry.register(_WorkerProcesses(folder))
        else:
            ProcessCollector(registry=self._registry)
        registry = None if folder else self._registry
        self.requests = Counter("bplat_requests", "Requests answered.", ["model", "route", "status"], registry=registry)
        self.reloads = Counter("bplat_reloads", "Model reloads.", ["model", "result"], registry=registry)
        self.queue_depth = Gauge(
            "bplat_queue_depth",
            "Images waiting for a batch.",
            ["model"],
            registry=registry,
            multiprocess_mode="livesum",
        )
        self.batch_size = Histogram(
            "bplat_batch_size", "Images in a batch.", ["model"], buckets=BATCH_SIZES, registry=registry
        )
        self.stages = Histogram(
            "bplat_stage_seconds", "Time by stage.", ["model", "stage"], buckets=SECONDS, registry=registry
        )

    def exposition(self) -> bytes:
        return generate_latest(self._registry)


class ModelMetrics:
    """One model's time series, looked up once."""

    def __init__(self, metrics: Metrics, model: str) -> None:
        self.queue_depth = metrics.queue_depth.labels(model)
        self.batch_size = metrics.batch_size.labels(model)
        self.decode = metrics.stages.labels(model, "decode")
        self.queue = metrics.stages.labels(model, "queue")
        self.inference = metrics.stages.labels(model, "inference")


class _Pending(Collector):
    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    def collect(self) -> Iterator[Metric]:
        images, size = self._limits.images.used.total, self._limits.bytes.used.total
        yield GaugeMetricFamily("bplat_pending_images", "Images admitted and not yet answered.", images)
        yield GaugeMetricFamily("bplat_pending_bytes", "Bytes admitted and not yet answered.", size)


class _WorkerProcesses(Collector):
    """The standard process_* metrics, added up over the living workers. Multiprocess mode leaves them out."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def collect(self) -> Iterator[Metric]:
        by_name = defaultdict[str, list[Metric]](list)
        for file in self._folder.glob("gauge_livesum_*.db"):  # one for each living worker
            pid = file.stem.rpartition("_")[2]
            for metric in ProcessCollector(pid=partial(str, pid), registry=None).collect():
                by_name[metric.name].append(metric)
        for name, (first, *others) in by_name.items():
            values = [metric.samples[0].value for metric in (first, *others)]
            combined = min(values) if name == "process_start_time_seconds" else sum(values)
            first.samples[0] = first.samples[0]._replace(value=combined)
            yield first
