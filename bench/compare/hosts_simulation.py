"""Plays the measured times of a network's tasks through on machines with more cores.

Every core is taken to be as fast as the one that was measured alone. So this shows the time that
threads spend waiting for one another, and nothing of memory bandwidth, shared caches or sockets.
"""

import heapq
import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

# Assumed, not measured: what each thread adds to opening and closing a loop.
LOOP_SECONDS_PER_THREAD = 0.25e-6


class Step(TypedDict):
    serial: float
    loops: list[list[float]]


def loop_seconds(tasks: Sequence[float], threads: int) -> float:
    """As in kernels/base/loop.cc, a thread empties its own share and then those after it."""
    if threads == 1 or len(tasks) <= 1:
        return sum(tasks)
    shares = [list(share[::-1]) for share in np.array_split(tasks, threads)]
    free = [(0.0, thread) for thread in range(threads)]
    for _ in tasks:
        time, share = heapq.heappop(free)
        while not shares[share]:
            share = (share + 1) % threads
        heapq.heappush(free, (time + shares[share].pop(), share))
    return max(free)[0] + threads * LOOP_SECONDS_PER_THREAD


def step_seconds(steps: Sequence[Step], threads: int) -> list[float]:
    return [s["serial"] + sum(loop_seconds(loop, threads) for loop in s["loops"]) for s in steps]


def busy_share(steps: Sequence[float], groups: int, group_step: float) -> float:
    """When the team's step is up, all groups wait for the last to finish the step in hand.

    Each is taken to be at a random point of its pass.
    """
    waits, spacing = np.linspace(0, max(steps), 1000, retstep=True)
    finished = np.minimum(np.array(steps)[:, None], waits).sum(axis=0) / sum(steps)
    mean, longest = (float((1 - finished**count).sum() * spacing) for count in (1, groups))
    return (group_step + mean) / (group_step + longest)


def speedup(
    steps: Sequence[Step], passes: int, groups: int, threads: int, group_step: float
) -> float:
    """For one layer of windows. `steps` are those of one pass, as planned for `threads`.

    It is over the same tasks on one core, because a host's speed drifts between two measurements.
    """
    seconds = step_seconds(steps, threads)
    layer = math.ceil(passes / groups) * sum(seconds) / busy_share(seconds, groups, group_step)
    return passes * sum(step_seconds(steps, 1)) / layer
