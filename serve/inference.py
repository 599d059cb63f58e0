"""From image files to a model's answers: which thread decodes, and what becomes of a bad file."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from bplat.errors import ImageError
from bplat.runtime.backend import Pixels
from bplat.serve.context import RequestContext
from bplat.serve.decoder import QUICK_FILE_BYTES, Decoder
from bplat.serve.errors import SlowDecodeError
from bplat.serve.served_model import Answer, ServedModel


async def infer_one(context: RequestContext, model: ServedModel, data: bytes) -> Answer:
    """For a small image, a hand-over between threads costs a large share of the decode, so there are few of them."""
    decoder, deadline = context.service.decoder, context.deadline
    if len(data) <= QUICK_FILE_BYTES:
        decode = partial(decoder.decode_quickly, data, model)
        with suppress(SlowDecodeError):
            images = [decode] if model.loaded.decodes_in_batch_threads else await decoder.quick.run([decode], deadline)
            return (await model.infer(images, deadline))[0]
    decoded = await decoder.decode(data, model)
    return (await model.infer([decoded.pixels], deadline))[0]


async def decode_each(decoder: Decoder, model: ServedModel, files: Sequence[bytes]) -> list[Pixels | ImageError]:
    async def attempt(data: bytes) -> Pixels | ImageError:
        try:
            return (await decoder.decode(data, model)).pixels
        except ImageError as error:
            return type(error)(str(error))  # a fresh one, whose traceback holds no half-decoded image

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(attempt(data)) for data in files]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
