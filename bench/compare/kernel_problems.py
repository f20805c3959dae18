"""A kernel workload's inputs and right answer, made once and read by each peer's process."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np

# One entry of workloads.json.
Workload = dict[str, Any]

TOLERANCE = 2e-5
_SAMPLED_VOXELS = 2048


def is_convolution(workload: Workload) -> bool:
    return "kernel" in workload


def is_transposed(workload: Workload) -> bool:
    return workload["op"] == "conv3d_transpose"


def output_size(w: Workload) -> list[int]:
    axes = zip(w["size"], w["kernel"], w["strides"], w["dilations"], w["pads"])
    if is_transposed(w):
        return [(n - 1) * s + d * (k - 1) + 1 - 2 * p for n, k, s, d, p in axes]
    return [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, d, p in axes]


def space_to_batch_steps(w: Workload) -> tuple[list[list[int]], list[int], list[int], list[int]]:
    """Space-to-batch as the arguments of a pad, a reshape, a transpose and a reshape."""
    blocks, rank = w["block_shape"], len(w["block_shape"])
    batch, rest = w["shape"][0], w["shape"][1 + rank :]
    counts = [(n + sum(p)) // b for n, p, b in zip(w["shape"][1:], w["paddings"], blocks)]
    split = [batch, *itertools.chain(*zip(counts, blocks)), *rest]
    end = 2 * rank + 1
    perm = [*range(2, end, 2), 0, *range(1, end, 2), *range(end, len(split))]
    pads = [[0, 0], *w["paddings"], *[[0, 0]] * len(rest)]
    return pads, split, perm, [batch * math.prod(blocks), *counts, *rest]


def _convolve_at(w: Workload, x: np.ndarray, weights: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The exact [voxel, channel] results at some output voxels."""
    groups, strides = w["groups"], np.array(w["strides"])
    result = np.zeros((len(at), groups, w["out_channels"] // groups))
    for tap in np.ndindex(*w["kernel"]):
        shift = np.multiply(tap, w["dilations"]) - w["pads"]
        matrix = weights[(..., *tap)].reshape(groups, -1, weights.shape[1]).astype(float)
        if is_transposed(w):
            source, remainder = np.divmod(at - shift, strides)
        else:
            source, remainder = at * strides + shift, np.zeros_like(at)
            matrix = matrix.swapaxes(1, 2)
        inside = ((source >= 0) & (source < w["size"]) & (remainder == 0)).all(axis=1)
        values = x[0][(..., *source[inside].T)].reshape(groups, matrix.shape[1], -1)
        result[inside] += (values.swapaxes(1, 2) @ matrix).swapaxes(0, 1)
    return result.reshape(len(at), -1)


def write_problem(w: Workload, folder: Path) -> None:
    random = np.random.default_rng(0)
    arrays: dict[str, np.ndarray]
    if is_convolution(w):
        channels = [w["out_channels"], w["in_channels"]][:: -1 if is_transposed(w) else 1]
        x = random.standard_normal((1, w["in_channels"], *w["size"]), np.float32)
        shape = [channels[0], channels[1] // w["groups"], *w["kernel"]]
        weights = random.standard_normal(shape, np.float32)
        at = random.integers(0, output_size(w), (_SAMPLED_VOXELS, 3))
        at[:8] = list(itertools.product(*[(0, n - 1) for n in output_size(w)]))
        arrays = {"x": x, "weights": weights, "at": at, "want": _convolve_at(w, x, weights, at)}
    else:
        x = random.integers(0, 256, w["shape"], np.uint8).astype(w["dtype"])
        if w["op"] == "transpose":
            want = x.transpose(w["perm"])
        else:
            pads, split, perm, shape = space_to_batch_steps(w)
            want = np.pad(x, pads).reshape(split).transpose(perm).reshape(shape)
        arrays = {"x": x, "want": np.ascontiguousarray(want)}
    for name, array in arrays.items():
        np.save(folder / name, array)


class Problem:
    """Layouts are PyTorch's: x is NCDHW, and the weights are OIDHW or, transposed, IODHW."""

    def __init__(self, workload: Workload, folder: Path) -> None:
        self.workload = workload
        self._folder = folder
        self.x = np.load(folder / "x.npy")
        if is_convolution(workload):
            self.weights = np.load(folder / "weights.npy")

    def channels_last_x(self) -> np.ndarray:
        return np.ascontiguousarray(np.moveaxis(self.x, 1, -1))

    def error(self, got: np.ndarray, channels_last: bool) -> float:
        """The largest error over the largest result. Moved data must be exact."""
        want = np.load(self._folder / "want.npy", mmap_mode="r")
        if not is_convolution(self.workload):
            return 0 if np.array_equal(got, want) else math.inf
        volume = got[0] if channels_last else np.moveaxis(got[0], 0, -1)
        if list(volume.shape[:3]) != output_size(self.workload):
            return math.inf
        sampled = volume[tuple(np.load(self._folder / "at.npy").T)]
        return float(np.abs(sampled - want).max() / np.abs(want).max())
