"""From image files to a model's answers: which thread decodes, and what becomes of a bad file."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from bplat.errors import ImageError
from bplat.runtime.backend import Pixels
from bplat.serve.context import RequestContext
from bplat.serve.decoder import QUICK_FILE_BYTES
from bplat.serve.errors import SlowDecodeError
from bplat.serve.served_model import ImageOutputs, ServedModel


async def infer_one(context: RequestContext, model: ServedModel, data: bytes) -> ImageOutputs:
    """For a small image, a hand-over between threads costs a large share of the decode, so there are few of them."""
    decoder = context.service.decoder
    if not model.loaded.decodes_in_batch_threads:
        pixels = await _decode(context, model, data)
        return (await model.infer([pixels], context.deadline))[0]
    if len(data) <= QUICK_FILE_BYTES:
        with suppress(SlowDecodeError):
            return (await model.infer([partial(decoder.decode_quickly, data, model)], context.deadline))[0]
    decoded = await decoder.decode(data, model)
    return (await model.infer([decoded.pixels], context.deadline))[0]


async def decode_each(context: RequestContext, model: ServedModel, files: Sequence[bytes]) -> list[Pixels | ImageError]:
    async def attempt(data: bytes) -> Pixels | ImageError:
        try:
            return await _decode(context, model, data)
        except ImageError as error:
            return type(error)(str(error))  # a fresh one, whose traceback holds no half-decoded image

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(attempt(data)) for data in files]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


async def _decode(context: RequestContext, model: ServedModel, data: bytes) -> Pixels:
    decoder = context.service.decoder
    if len(data) <= QUICK_FILE_BYTES:
        with suppress(SlowDecodeError):
            return (await decoder.quick.run([partial(decoder.decode_quickly, data, model)], context.deadline))[0]
    return (await decoder.decode(data, model)).pixels
