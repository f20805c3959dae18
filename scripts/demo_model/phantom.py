"""Noisy synthetic volumes with known labels, and the Dice score. Needs only NumPy.

Usage:
    phantom.py write IMAGE.npy LABELS.npy [--size 96] [--seed 0]
    phantom.py score PREDICTED.npy LABELS.npy
"""

import argparse

import numpy as np
from numpy.typing import NDArray

CLASSES = ("background", "body", "organ", "lesion")
BRIGHTNESS = np.array([0.0, 0.4, 0.7, 1.1])
NOISE = 0.3

Labels = NDArray[np.uint8]


def phantom(size: int, seed: int) -> tuple[NDArray[np.float32], Labels]:
    """A cube of `size` voxels a side: ellipsoids under noise as strong as their contrast."""
    random = np.random.default_rng(seed)
    axis = np.linspace(-1, 1, size, dtype=np.float32)
    grid = np.stack(np.meshgrid(axis, axis, axis, indexing="ij"), axis=-1)

    def ellipsoid(spread: float, smallest: float, largest: float) -> NDArray[np.bool_]:
        rotation = np.linalg.qr(random.normal(size=(3, 3)))[0]
        centre = random.uniform(-spread, spread, 3)
        radii = random.uniform(smallest, largest, 3)
        inside: NDArray[np.bool_] = np.square((grid - centre) @ rotation / radii).sum(-1) < 1
        return inside

    labels = ellipsoid(0.05, 0.7, 0.92).astype(np.uint8)
    for _ in range(3):
        labels[ellipsoid(0.35, 0.2, 0.42) & (labels > 0)] = 2
    for _ in range(5):
        labels[ellipsoid(0.35, 0.08, 0.2) & (labels > 0)] = 3
    shading = 1 + grid @ random.uniform(-0.08, 0.08, 3)
    image = BRIGHTNESS[labels] * shading + random.normal(0, NOISE, labels.shape)
    return image.astype(np.float32), labels


def dice(predicted: Labels, labels: Labels) -> dict[str, float]:
    """The overlap, from 0 to 1, of each class but the background."""
    scores = {}
    for value, name in enumerate(CLASSES[1:], start=1):
        ours, theirs = predicted == value, labels == value
        total = ours.sum() + theirs.sum()
        scores[name] = float(2 * (ours & theirs).sum() / total) if total else 1.0
    return scores


def describe(scores: dict[str, float]) -> str:
    each = ", ".join(f"{name} {score:.3f}" for name, score in scores.items())
    return f"Dice {np.mean(list(scores.values())):.3f} ({each})"


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes a phantom, or scores its segmentation.")
    parser.add_argument("action", choices=["write", "score"])
    parser.add_argument("volume", help="the image to write, or the predicted labels to score")
    parser.add_argument("labels", help="the true labels")
    parser.add_argument("--size", type=int, default=96)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.action == "write":
        image, labels = phantom(arguments.size, arguments.seed)
        np.save(arguments.volume, image)
        np.save(arguments.labels, labels)
    else:
        print(describe(dice(np.load(arguments.volume), np.load(arguments.labels))))


if __name__ == "__main__":
    main()
