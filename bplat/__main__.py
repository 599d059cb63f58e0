"""Where `bplat` and `python -m bplat` begin."""

import os
import signal
import sys


def main() -> None:
    # SIGHUP asks the service to reload. It has read no model yet, and would die of one during the import below.
    if sys.argv[1:2] == ["serve"] and os.name == "posix":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # a container's first process would ignore it
    from bplat import cli

    cli.main()


if __name__ == "__main__":
    main()
