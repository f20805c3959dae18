"""What overload.py needs of `cuboid load`, with the same flags and report, over HTTP.

It sends FP32 tensors as binary data, and compares every reply with the first to the same request.
Like curl, it asks before it sends a body of over 1 MiB.
"""

import argparse
import asyncio
import collections
import itertools
import json
import re
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

ASKS_FROM_BYTES = 1 << 20
MAX_IN_FLIGHT = 256
WARMUP_SECONDS = 1
# With different inputs in flight, a reply that reaches the wrong caller fails the check.
VARIANTS = 2
STATUSES = {200: "OK", 429: "RESOURCE_EXHAUSTED", 504: "DEADLINE_EXCEEDED"}


@dataclass
class Request:
    head: bytes
    body: bytes
    asks: bool
    outputs: bytes | None = None


def make_request(flags: argparse.Namespace, seed: int) -> Request:
    random = np.random.default_rng(seed)
    inputs, data = [], []
    for text in flags.shape:
        name, _, sizes = text.rpartition("=")
        shape = [int(size) for size in sizes.split(",")]
        data.append(random.random(shape, np.float32).tobytes())
        tensor = {"name": name or "input", "shape": shape, "datatype": "FP32"}
        inputs.append({**tensor, "parameters": {"binary_data_size": len(data[-1])}})
    parameters = {**dict(each.split("=") for each in flags.p), "binary_data_output": True}
    envelope = json.dumps({"inputs": inputs, "parameters": parameters}).encode()
    body = b"".join([envelope, *data])
    asks = len(body) > ASKS_FROM_BYTES and not flags.never_ask
    lines = [
        f"POST /v2/models/{flags.model}/infer HTTP/1.1",
        f"Host: {flags.server}",
        f"Content-Length: {len(body)}",
        f"Inference-Header-Content-Length: {len(envelope)}",
        *(["Expect: 100-continue"] if asks else []),
        *([f"X-Timeout-Ms: {flags.timeout.removesuffix('ms')}"] if flags.timeout else []),
    ]
    return Request("\r\n".join([*lines, "", ""]).encode(), body, asks)


def number_in(head: bytes, name: bytes) -> int:
    match = re.search(rb"\n" + name + rb": (\d+)", head)
    return int(match[1]) if match else 0


class Caller:
    """Each call in flight has a connection, which a later one takes if the server kept it."""

    def __init__(self, server: str) -> None:
        host, _, port = server.rpartition(":")
        self.address = host, int(port)
        self.idle: list[socket.socket] = []
        self.loop = asyncio.get_running_loop()

    async def call(self, request: Request) -> tuple[str, str]:
        """Returns a status, and a message if it is not OK."""
        is_new = not self.idle
        connection = socket.socket() if is_new else self.idle.pop()
        try:
            if is_new:
                connection.setblocking(False)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await self.loop.sock_connect(connection, self.address)
            head, body = await self.exchange(connection, request)
        except OSError as error:
            connection.close()
            # A server that is full closes idle connections, and HTTP clients then connect again.
            return ("UNAVAILABLE", str(error)) if is_new else await self.call(request)
        if b"Connection: close" in head:
            connection.close()
        else:
            self.idle.append(connection)
        code = int(head.split()[1])
        if code != 200:
            return STATUSES.get(code, str(code)), body.decode()
        del body[: number_in(head, b"Inference-Header-Content-Length")]
        request.outputs = request.outputs or bytes(body)
        return ("OK", "") if body == request.outputs else ("WRONG_REPLY", "the values differ")

    async def exchange(
        self, connection: socket.socket, request: Request
    ) -> tuple[bytes, bytearray]:
        await self.loop.sock_sendall(connection, request.head)
        if request.asks:
            head, body = await self.read_reply(connection)
            if head.split()[1] != b"100":
                return head, body
        await self.loop.sock_sendall(connection, request.body)
        return await self.read_reply(connection)

    async def read_reply(self, connection: socket.socket) -> tuple[bytes, bytearray]:
        start = b""
        while b"\r\n\r\n" not in start:
            if not (more := await self.loop.sock_recv(connection, 4096)):
                raise ConnectionError("the server closed the connection")
            start += more
        head, _, rest = start.partition(b"\r\n\r\n")
        body = bytearray(number_in(head, b"Content-Length"))
        body[: len(rest)] = rest
        done = len(rest)
        while done < len(body):
            if not (count := await self.loop.sock_recv_into(connection, memoryview(body)[done:])):
                raise ConnectionError("the server closed the connection within a reply")
            done += count
        return head, body


@dataclass
class Stage:
    """Counts as `cuboid load` does. In an open loop, a call's time runs from when it was due."""

    caller: Caller
    requests: list[Request]
    seconds: float
    begin: float = field(default_factory=lambda: time.monotonic() + WARMUP_SECONDS)
    statuses: collections.Counter[str] = field(default_factory=collections.Counter)
    errors: dict[str, str] = field(default_factory=dict)
    endings: list[float] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)

    async def run(self, concurrency: int, rate: float | None) -> dict[str, Any]:
        end = self.begin + self.seconds
        numbers = itertools.count()

        async def work() -> None:
            for number in numbers:
                now = time.monotonic()
                due = self.begin - WARMUP_SECONDS + number / rate if rate else now
                if due >= end:
                    return
                if now >= end:
                    self.statuses["NOT_SENT"] += 1
                    continue
                await asyncio.sleep(due - now)
                self.record(due, *await self.caller.call(self.requests[number % VARIANTS]))

        await asyncio.gather(*(work() for _ in range(concurrency)))
        in_time = [ended for ended in self.endings if self.begin <= ended < end]
        return {
            "throughput": len(in_time) / self.seconds,
            "statuses": self.statuses,
            "first_errors": self.errors,
            "latency_ms": {"max": 1000 * max(self.latencies, default=0)},
        }

    def record(self, due: float, status: str, message: str) -> None:
        now = time.monotonic()
        if status == "OK":
            self.endings.append(now)
        if due < self.begin and status != "WRONG_REPLY":
            return
        self.statuses[status] += 1
        if status == "OK":
            self.latencies.append(now - due)
        else:
            self.errors.setdefault(status, message)


async def run_stages(flags: argparse.Namespace) -> list[dict[str, Any]]:
    caller = Caller(flags.server)
    requests = [make_request(flags, seed) for seed in range(VARIANTS)]
    for request in requests:
        status, message = await caller.call(request)
        if status != "OK":
            raise SystemExit(f"the trial call failed: {status}: {message}")
    counts = [MAX_IN_FLIGHT] if flags.rate else map(int, flags.concurrency.split(","))
    return [await Stage(caller, requests, flags.duration).run(each, flags.rate) for each in counts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--server", required=True, help="the server's --http-listen")
    parser.add_argument("--shape", action="append", required=True, metavar="[NAME=]N,N,...")
    parser.add_argument("-p", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--concurrency", default="1", metavar="N[,N...]")
    parser.add_argument("--connections", help="no effect: each call in flight has its own")
    parser.add_argument("--rate", type=float, help="calls per second, whatever the replies do")
    parser.add_argument("--timeout", metavar="Nms")
    parser.add_argument("--duration", type=float, default=10, metavar="SECONDS")
    parser.add_argument("--never-ask", action="store_true", help="send bodies as tritonclient does")
    parser.add_argument("--json", type=Path, required=True, metavar="FILE")
    flags = parser.parse_args()
    flags.json.write_text(json.dumps({"stages": asyncio.run(run_stages(flags))}))


if __name__ == "__main__":
    main()
