"""The bound on requests that are not yet answered, in images and in bytes. Used only from the event loop."""

from bplat.serve.counters import SharedCounter
from bplat.serve.errors import Refusal


class Quota:
    """One limit, shared by all workers and models. Half of it is reserved for the models, in equal parts.

    Amounts are added first and checked afterwards, so two workers can never both take the last place.
    """

    def __init__(self, limit: int, models: int, workers: int) -> None:
        self._limit, self._reserved = limit, limit // (2 * models)
        self.used = SharedCounter(workers)
        self.used_by_model = [SharedCounter(workers) for _ in range(models)]

    def check(self, coming: int = 0) -> None:
        if self.used.total + coming > self._limit:
            raise Refusal(429, "the service is full: try again shortly")

    def check_model(self, model: int, amount: int) -> None:
        """Refuse an `amount`, already added, that reaches into what is reserved for the other models."""
        used = [counter.total for counter in self.used_by_model]
        if used[model] <= max(amount, self._reserved):  # a model's only request may be as large as the whole limit
            return
        if sum(max(each, self._reserved) for each in used) > self._limit:
            raise Refusal(429, "this model's queue is full: try again shortly")

    def forget(self, worker: int) -> None:
        for counter in (self.used, *self.used_by_model):
            counter.forget(worker)


class Admission:
    def __init__(self, max_images: int, max_bytes: int, models: int = 1, workers: int = 1) -> None:
        self.images, self.bytes = Quota(max_images, models, workers), Quota(max_bytes, models, workers)


class Ticket:
    """One request's share. Bytes are charged as they arrive, so a stalled upload holds only what it has sent."""

    def __init__(self, admission: Admission) -> None:
        self._admission, self._images, self._bytes = admission, 0, 0
        self._by_model: list[tuple[SharedCounter, int]] = []

    def take_images(self, count: int) -> None:
        self._images += count
        self._admission.images.used.add(count)
        self._admission.images.check()

    def take_bytes(self, count: int) -> None:
        self._bytes += count
        self._admission.bytes.used.add(count)
        self._admission.bytes.check()

    def assign(self, model: int, images: int) -> None:
        """Charge the request to a model, once its body has shown which, and how many images it holds."""
        if images > self._images:
            self.take_images(images - self._images)
        if len(self._admission.images.used_by_model) == 1:
            return
        for quota, amount in ((self._admission.images, self._images), (self._admission.bytes, self._bytes)):
            counter = quota.used_by_model[model]
            counter.add(amount)
            self._by_model.append((counter, amount))
            quota.check_model(model, amount)

    def release(self) -> None:
        self._admission.images.used.add(-self._images)
        self._admission.bytes.used.add(-self._bytes)
        for counter, amount in self._by_model:
            counter.add(-amount)
