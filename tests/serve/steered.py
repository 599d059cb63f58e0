"""`bplat`, but inference waits while a file called "hold" exists, and faults if one called "fault" does."""

import time
from pathlib import Path

from bplat.cli import main
from bplat.errors import DeviceFaultError
from bplat.runtime.pool import Pool

real_logits = Pool.logits


def logits(self, images, alone):
    while Path("hold").exists():
        time.sleep(0.01)
    if Path("fault").exists():
        raise DeviceFaultError("CUDA_ERROR_ILLEGAL_ADDRESS")
    if Path("bug").exists():
        raise ValueError("/a/server/path")
    return real_logits(self, images, alone)


if __name__ == "__main__":
    Pool.logits = logits
    main()
