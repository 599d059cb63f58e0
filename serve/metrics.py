"""Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("bplat_requests", "Requests answered.", ["route", "status"], registry=registry)
        self.reloads = Counter("bplat_reloads", "Model reloads.", ["result"], registry=registry)
        self.queue_depth = Gauge("bplat_queue_depth", "Images waiting for a batch.", registry=registry)
        self.pending_images = Gauge("bplat_pending_images", "Images admitted and not yet answered.", registry=registry)
        self.pending_bytes = Gauge("bplat_pending_bytes", "Bytes admitted and not yet answered.", registry=registry)
        sizes = [2**power for power in range(9)]
        self.batch_size = Histogram("bplat_batch_size", "Images in a batch.", buckets=sizes, registry=registry)
        stages = Histogram("bplat_stage_seconds", "Time by stage.", ["stage"], buckets=SECONDS, registry=registry)
        self._stages = {name: stages.labels(name) for name in ("upload", "decode", "queue", "inference", "total")}

    def stage(self, name: str, seconds: float) -> None:
        self._stages[name].observe(seconds)
