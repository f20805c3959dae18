"""Runs each engine in a process of its own, and gives the processes turns.

A worker answers each line of its standard input with one line:

    prepare ENGINE WORKLOAD   ->   "ok NUMBER", or "unsupported"
    run ENGINE                ->   the milliseconds that one run took

Between turns it is stopped by a signal. Its threads may then spin as much as suits it, and take
nothing from the others.
"""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from . import BIN


class Worker:
    def __init__(self, command: Sequence[object], env: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **env},
            process_group=0,
        )

    def ask(self, line: str, times: int = 1) -> list[str]:
        assert self._process.stdin and self._process.stdout
        os.killpg(self._process.pid, signal.SIGCONT)
        print(f"{line}\n" * times, end="", file=self._process.stdin, flush=True)
        replies = [self._process.stdout.readline().strip() for _ in range(times)]
        if not all(replies):
            raise RuntimeError(f"{self._process.args!r} ended on '{line}'")
        os.killpg(self._process.pid, signal.SIGSTOP)
        return replies

    def prepare(self, engine: str, workload: str) -> float | None:
        (reply,) = self.ask(f"prepare {engine} {workload}")
        return None if reply == "unsupported" else float(reply.removeprefix("ok "))

    def run(self, engine: str, times: int = 1) -> list[float]:
        return list(map(float, self.ask(f"run {engine}", times)))

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


# One run, which gives its own time in milliseconds.
Timed = Callable[[], float]


def timed(function: Callable[[], object]) -> Timed:
    def run() -> float:
        start = time.perf_counter()
        function()
        return (time.perf_counter() - start) * 1e3

    return run


def serve(prepare: Callable[[str, str], tuple[Timed, float] | None]) -> None:
    """The worker's side. What libraries print goes to standard error."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    prepared = None
    for line in sys.stdin:
        command, *arguments = line.split()
        if command == "prepare":
            prepared = None  # Frees the previous workload first.
            prepared = prepare(*arguments)
            print(f"ok {prepared[1]}" if prepared else "unsupported", file=replies)
        else:
            assert prepared
            print(prepared[0](), file=replies)


def peak_bytes(pid: int) -> int:
    """The most memory that a process has had resident."""
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


@contextmanager
def cuboid_server(*flags: object) -> Iterator[tuple[str, int]]:
    """Gives the address and the process id of a server on a free loopback port."""
    command = [str(BIN / "cuboid-server"), "--listen", "127.0.0.1:0", *map(str, flags)]
    with TemporaryFile("a+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while True:
                time.sleep(0.05)
                log.seek(0)
                text = log.read()
                if found := re.search(r"listening on ([\d.]+:\d+)", text):
                    break
                if process.poll() is not None:
                    raise RuntimeError(f"cuboid-server did not start:\n{text}")
            yield found.group(1), process.pid
        finally:
            process.terminate()
