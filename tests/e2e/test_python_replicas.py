"""Round-robin and whole-call retries of the Python client, over real servers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cuboid

VOLUME = np.random.default_rng(0).integers(0, 1 << 30, (64, 128, 128), np.int32)


def served(server):
    return sum(n for name, n in server.metrics().items() if '"OK"' in name)


@pytest.fixture
def start_replica(start_server):
    return lambda *flags: start_server("--threads", 1, "--metrics-listen", "127.0.0.1:0", *flags)


def test_calls_take_turns(start_replica):
    first, second = start_replica(), start_replica()
    client = cuboid.Client(f"localhost:{first.port}, {second.address}")
    while not (served(first) and served(second)):
        client.run("transpose", [[1, 2]])
    before = served(first)
    for _ in range(20):
        client.run("transpose", [[1, 2]])
    assert 8 <= served(first) - before <= 12


def test_no_call_fails_while_one_replica_drains_and_then_another_is_killed(start_replica):
    first, second = start_replica(), start_replica()
    client = cuboid.Client([first.address, second.address], timeout=120)
    done = threading.Event()

    def load():
        while not done.is_set():
            np.testing.assert_array_equal(client.transpose(VOLUME), VOLUME.T)

    def wait_until_it_serves(server):
        target = served(server) + 6
        while served(server) < target and not any(caller.done() for caller in callers):
            time.sleep(0.02)

    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(load) for _ in range(4)]
        try:
            wait_until_it_serves(first)
            assert first.stop() == 0
            wait_until_it_serves(second)
            first = start_replica("--listen", first.address)
            wait_until_it_serves(first)
            second.process.kill()
            wait_until_it_serves(first)
        finally:
            done.set()
    for caller in callers:
        caller.result()


def test_a_call_starts_over_when_its_server_dies_half_way(start_replica):
    first = start_replica()
    second = start_replica()
    second.stop()
    client = cuboid.Client([first.address, second.address], timeout=120, attempts=20)
    volume, starts = np.tile(VOLUME, (8, 1, 1)), []

    def replace_the_server(progress):
        if progress.sent == progress.received == 0:
            starts.append(progress)
        elif progress.sent > volume.nbytes / 2 and first.process.poll() is None:
            start_replica("--listen", second.address)
            first.process.kill()
            first.process.wait()

    np.testing.assert_array_equal(client.transpose(volume, progress=replace_the_server), volume.T)
    assert len(starts) == 2
