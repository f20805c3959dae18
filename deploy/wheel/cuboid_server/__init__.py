"""The commands that pip puts on PATH. Each becomes the program of its name in bin/.

The programs stay there because they find their libraries, and each other, by relative paths.
"""

import os
import signal
import sys


def _become(name: str) -> None:
    # Python ignores these two, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(os.path.join(os.path.dirname(__file__), "bin", name), [name, *sys.argv[1:]])


def run_cuboid() -> None:
    _become("cuboid")


def run_server() -> None:
    _become("cuboid-server")
