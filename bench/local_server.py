"""A cuboid-server on a free loopback port, from build/bin or from $CUBOID_BIN_DIR."""

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

MIB = 1 << 20
BIN_DIR = Path(os.environ.get("CUBOID_BIN_DIR", Path(__file__).parents[1] / "build" / "bin"))


def free_address() -> tuple[str, int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    return host, port


def wait_for_port(server: subprocess.Popen[bytes], host: str, port: int) -> None:
    while server.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection((host, port)):
            return
        time.sleep(0.02)
    raise RuntimeError(f"{server.args!r} did not start")


@contextlib.contextmanager
def local_server(*flags: str) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Yields the address and the process. Its log is written as usual, and thrown away."""
    host, port = free_address()
    command = [str(BIN_DIR / "cuboid-server"), "--listen", f"{host}:{port}", *flags]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for_port(server, host, port)
            yield f"{host}:{port}", server
        finally:
            server.terminate()


def peak_memory(server: subprocess.Popen[bytes]) -> int:
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024
