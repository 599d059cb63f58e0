"""`bplat`, but inference waits while a file called "hold" exists, and faults if one called "fault" does."""

import time
from pathlib import Path

from bplat.cli import main
from bplat.errors import DeviceFaultError
from bplat.runtime.loaded import LoadedModel

real_run = LoadedModel.run


def run(self, images, alone=True):
    while Path("hold").exists():
        time.sleep(0.01)
    if Path("fault").exists():
        raise DeviceFaultError("CUDA_ERROR_ILLEGAL_ADDRESS")
    if Path("bug").exists():
        raise ValueError("/a/server/path")
    return real_run(self, images, alone)


if __name__ == "__main__":
    LoadedModel.run = run
    main()
