"""The state of the limits that hold for the whole service, however many workers it has."""

from bplat.serve.admission import Admission
from bplat.serve.budget import Budget
from bplat.serve.settings import MIB, Settings


class SharedLimits:
    def __init__(self, settings: Settings, workers: int = 1, lock_file: int | None = None) -> None:
        max_bytes = settings.max_pending_mib * MIB
        self.admission = Admission(settings.max_pending_images, max_bytes, len(settings.models), workers)
        self.budget = Budget(settings.decode_mib * MIB, workers, lock_file)

    def forget(self, worker: int) -> None:
        """Free whatever a dead worker held."""
        self.admission.images.forget(worker)
        self.admission.bytes.forget(worker)
        self.budget.used.forget(worker)
