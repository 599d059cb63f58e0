"""`bplat`, steered by files in its folder, for what a test cannot otherwise bring about.

A file's name says what happens, and its content, if any, is the name in the card of the model that it happens to.
It wraps only public methods, of `LoadedModel` and of Pillow. "impatient" shortens the wait for what is frozen.
"""

import ctypes
import gc
import math
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from PIL.ImageFile import ImageFile

from bplat import progress
from bplat.cli import main
from bplat.errors import BplatError, DeviceFaultError, OutOfMemoryError
from bplat.runtime.loaded import LoadedModel
from bplat.serve.http import routes
from bplat.serve.scheduling import watchdog

real_init, real_run, real_load = LoadedModel.__init__, LoadedModel.run, ImageFile.load
FAILURES = {
    "fault": DeviceFaultError("CUDA_ERROR_ILLEGAL_ADDRESS"),
    "no-memory": OutOfMemoryError("the GPU is out of memory"),
    "bug": ValueError("/a/server/path"),
}


def asked(file, model):
    try:
        return Path(file).read_text() in ("", model.card.name)
    except FileNotFoundError:
        return False


def init(self, *arguments, **options):
    if Path("build").exists():  # as an engine's build: one long call into C, which no signal interrupts
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
        Path("building").touch()
        ctypes.CDLL(None).sleep(600)
    with suppress(FileNotFoundError):  # as a library that holds the interpreter's lock; one load takes the file
        Path("selfish-build").unlink()
        ctypes.PyDLL(None).sleep(watchdog.FROZEN_SECONDS + 1)
    while Path("hold-loads").exists():
        Path(f"loading-{os.getpid()}").touch()
        time.sleep(0.01)
    if Path(f"fail-loads-{os.getpid()}").exists():
        raise BplatError("no room for the model")
    if Path("chatter").exists():
        os.write(2, b"from C\n")
        print("from print", flush=True)
        progress.note("from note")
        progress.warn("from warn")
    real_init(self, *arguments, **options)
    if asked("slow", self):
        self.seconds_per_image = 1
    self.steered = True  # from here on, so that the self-test is left alone


def run(self, images, alone=True):
    if hasattr(self, "steered"):
        while asked("hold", self):
            time.sleep(0.01)
        for file, error in FAILURES.items():
            if asked(file, self):
                raise error
    return real_run(self, images, alone)


def load(image):
    while math.prod(image.size) > 10**5 and Path("hold-large-decodes").exists():
        Path("decoding").touch()
        time.sleep(0.01)
    return real_load(image)


@routes.router.get("/inside")
async def inside():
    models = [each for each in gc.get_objects() if type(each) is LoadedModel]
    return {"pid": os.getpid(), "open_models": len(models)}


if __name__ == "__main__":
    gc.disable()  # so that a test sees whatever only a collection would free
    if Path("impatient").exists():
        watchdog.FROZEN_SECONDS, watchdog.RESTART_SECONDS = int(Path("impatient").read_text()), 30
    LoadedModel.__init__, LoadedModel.run, ImageFile.load = init, run, load
    main()
