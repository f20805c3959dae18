"""A generated CT of a torso with known labels, on any grid. Benchmarks and tests train on it."""

import functools
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

Vector = tuple[float, float, float]

AIR, FAT, MUSCLE, BONE = -1000, -100, 45, 450
# The side of the cube that holds the torso, in millimetres.
EXTENT = 360

# name -> Hounsfield units, and the centre and radii of an ellipsoid in RAS millimetres.
ORGANS: dict[str, tuple[int, Vector, Vector]] = {
    "right lung": (-820, (66, 0, 95), (58, 76, 92)),
    "left lung": (-760, (-68, -4, 90), (55, 72, 96)),
    "heart": (210, (-16, 32, 66), (54, 42, 46)),
    "liver": (115, (52, 6, -8), (78, 70, 54)),
    "spleen": (150, (-94, -30, -12), (28, 42, 46)),
    "stomach": (-15, (-52, 32, -12), (38, 32, 40)),
    "gallbladder": (0, (52, 48, -58), (15, 20, 22)),
    "pancreas": (90, (-18, 16, -60), (54, 13, 14)),
    "right kidney": (190, (68, -34, -96), (25, 27, 48)),
    "left kidney": (170, (-68, -36, -90), (25, 27, 50)),
    "colon": (-45, (0, 58, -102), (92, 19, 20)),
    "small bowel": (75, (-18, 34, -152), (66, 34, 32)),
    "aorta": (290, (-16, -14, 0), (12, 12, 400)),
    "vena cava": (240, (20, -10, -60), (12, 10, 130)),
}
VERTEBRAE = 9
NAMES = ["background", *ORGANS, "ribs", *(f"vertebra {n + 1}" for n in range(VERTEBRAE))]
RIBS = NAMES.index("ribs")


@functools.cache
def _atlas(spacing: float) -> tuple[np.ndarray, np.ndarray]:
    """Hounsfield units and labels on an RAS cube around the origin."""
    side = round(EXTENT / spacing)
    axis = (np.arange(side, dtype=np.float32) - (side - 1) / 2) * spacing
    r, a, s = np.meshgrid(axis, axis, axis, indexing="ij", sparse=True)
    # Bends the ellipsoids into shapes with no symmetry.
    r, a, s = r + 5 * np.sin(s / 31 + 1), a + 5 * np.sin(r / 27), s + 7 * np.sin((r + a) / 33)
    girth = np.hypot(r / 162, a / 118) * (1 + 0.05 * np.cos((s + 120) / 70))
    units = np.select([girth < 0.88, girth < 1], [MUSCLE, FAT], AIR).astype(np.float32)
    units[(girth < 0.76) & (s < 0)] = FAT
    labels = np.zeros(units.shape, np.uint8)

    def paint(where: np.ndarray, label: int, value: float) -> None:
        units[where], labels[where] = value, label

    for label, (value, centre, radii) in enumerate(ORGANS.values(), start=1):
        distance = sum(((x - c) / n) ** 2 for x, c, n in zip((r, a, s), centre, radii))
        paint((distance < 1) & (girth < 0.8), label, value)
    paint((abs(girth - 0.83) < 0.035) & ((s + a / 4) % 32 < 14) & (s > -70), RIBS, 800)
    column, height = np.hypot(r / 23, (a + 50) / 20) < 1, EXTENT / VERTEBRAE
    for n in range(VERTEBRAE):
        inside = abs(s - EXTENT / 2 + (n + 0.5) * height) < 0.41 * height
        paint(column & inside, RIBS + 1 + n, BONE + 35 * (n - 3))
    return ndimage.gaussian_filter(units, 0.7), labels


def centred_affine(
    shape: Sequence[int], spacing: Sequence[float], axes: str = "RAS", tilt: float = 0
) -> np.ndarray:
    """A grid around the origin whose indices grow towards `axes`, tilted by so many radians."""
    matrix = np.zeros((3, 3))
    for column, (letter, step) in enumerate(zip(axes, spacing)):
        sign, row = divmod("RASLPI".index(letter), 3)
        matrix[row, column] = -step if sign else step
    cos, sin = np.cos(tilt), np.sin(tilt)
    matrix = [[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]] @ matrix
    matrix = [[1, 0, 0], [0, cos, -sin], [0, sin, cos]] @ matrix
    affine = np.eye(4)
    affine[:3] = np.column_stack([matrix, -matrix @ (np.array(shape) - 1) / 2])
    return affine


def _sample(which: int, shape: Sequence[int], affine: np.ndarray, order: int) -> np.ndarray:
    spacing = float(np.clip(round(2 * np.linalg.norm(affine[:3, :3], axis=0).min()) / 2, 1.5, 4))
    volume = _atlas(spacing)[which]
    to_atlas = np.linalg.solve(centred_affine(volume.shape, [spacing] * 3), affine)
    return ndimage.affine_transform(volume, to_atlas, 0, shape, order=order, mode="nearest")


def ct(shape: Sequence[int], affine: np.ndarray, seed: int = 0) -> np.ndarray:
    """INT16 Hounsfield units, with a scanner's noise."""
    units = _sample(0, shape, affine, order=1)
    units += 10 * np.random.default_rng(seed).standard_normal(shape, np.float32)
    return units.round().astype(np.int16)


def labels(shape: Sequence[int], affine: np.ndarray) -> np.ndarray:
    """Indices into NAMES."""
    return _sample(1, shape, affine, order=0)
