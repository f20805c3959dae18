"""Small nnU-Nets for `bench/run skipping`, trained on one real CT until they find their target."""

import copy
import functools
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from scipy import ndimage

from . import pipelines_models as models
from .pipelines_inputs import NNUNET

# In TotalSegmentator's numbering.
SPLEEN, LIVER = 1, 5
# Blocks of 1, 4, 8 and 27 voxels, that are so much darker than the liver around them.
LESION_SIDES = [(1, 1, 1), (2, 2, 1), (2, 2, 2), (3, 3, 3)]
LESION_CONTRAST = (20, 100)


def load(scans: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The CT, its labels and its affine."""
    ct, labels = (
        nibabel.Nifti1Image.from_filename(scans / name)
        for name in ("ct.nii.gz", "ct.labels.nii.gz")
    )
    return ct.get_fdata().astype(np.float32), np.asarray(labels.dataobj), ct.affine


def lesion_places(labels: np.ndarray) -> np.ndarray:
    return np.argwhere(ndimage.binary_erosion(labels == LIVER, iterations=3))


def lesion_at(corner: Iterable[int], sides: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + side) for start, side in zip(corner, sides))


def _fit(
    network: Any,
    image: np.ndarray,
    target: np.ndarray,
    side: int,
    batch: int,
    steps: int,
    worst: int,
) -> None:
    """With flips. A third of the patches lie on the target, and a third on recent false finds.

    The loss is nnU-Net's: Dice, and the cross-entropy of each patch's `worst` voxels.
    """
    random = np.random.default_rng(torch.initial_seed())
    inside, room = np.argwhere(target), np.array(target.shape) - side
    both = torch.tensor(np.stack([image[0], target]), dtype=torch.float32)
    optimizer = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.015, steps, pct_start=0.05)
    # Starts of patches, each with its largest logit outside the target.
    recent = deque([(room // 2, 0.0)], maxlen=100)

    def place(kind: int) -> np.ndarray:
        if kind == 0:
            return random.choice(inside) - random.integers(0, side, 3)
        if kind == 1:
            return random.integers(-side // 4, room + side // 4 + 1)
        some = [recent[index] for index in random.integers(len(recent), size=8)]
        return max(some, key=lambda each: each[1])[0] + random.integers(-3, 4, 3)

    def patch(start: np.ndarray) -> torch.Tensor:
        cut = both[(slice(None), *lesion_at(start, [side] * 3))]
        return cut.flip([axis for axis in (1, 2, 3) if random.random() < 0.5])

    for _ in range(steps):
        starts = [place(index % 3).clip(0, room) for index in range(batch)]
        x, y = torch.stack(list(map(patch, starts))).unbind(1)
        scores = network(x[:, None].contiguous(memory_format=torch.channels_last_3d))
        odds = scores[:, 1] - scores[:, 0]
        for start, logits, wanted in zip(starts, odds.detach(), y):
            if not wanted.any():
                recent.append((start, float(logits.max())))
        found = odds.sigmoid()
        dice = (2 * (found * y).sum() + 1) / (found.sum() + y.sum() + 1)
        errors = torch.nn.functional.binary_cross_entropy_with_logits(odds, y, reduction="none")
        optimizer.zero_grad()
        (errors.flatten(1).topk(worst).values.mean() - dice).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        schedule.step()


def _trainer(side: int, batch: int, steps: int, fold_steps: int) -> models.Train:
    """The worst voxels teach it to tell organs apart, and then all of them to be sure.

    To save hours, the folds share their first `steps`.
    """
    shared: dict[str, torch.Tensor] = {}

    def train(network: Any, image: np.ndarray, target: np.ndarray) -> None:
        fit = functools.partial(_fit, network, image, target, side, batch)
        if not shared:
            with torch.no_grad():
                network.decoder.seg_layers[-1].bias.copy_(torch.tensor([2.0, -2.0]))
            fit(steps, worst=side**3 // 20)
            shared.update(copy.deepcopy(network.state_dict()))
        network.load_state_dict(shared)
        fit(fold_steps, worst=side**3)
        network.eval()

    return train


def _write(
    root: Path,
    ct: np.ndarray,
    target: np.ndarray,
    spacing: float,
    widths: Sequence[int],
    folds: int = 1,
    **training: Any,
) -> None:
    configuration = models.nnunet_configuration([training["side"]] * 3, [spacing] * 3, widths)
    plans = models.nnunet_plans({"3d_fullres": configuration})
    soft_tissue = {"mean": 40, "std": 80, "percentile_00_5": -150, "percentile_99_5": 250}
    plans["foreground_intensity_properties_per_channel"] = {"0": soft_tissue}
    dataset = models.nnunet_dataset(["background", "target"])
    train = _trainer(**training)
    models.write_nnunet(root / NNUNET, plans, dataset, ct[None], target, train, folds=range(folds))


def write_organ(root: Path, scans: Path, organ: str) -> None:
    """The spleen, or the whole body. A window spans 120 mm, about as in nnU-Net's spleen task."""
    ct, labels, _ = load(scans)
    mask, steps, folds = (labels == SPLEEN, 5000, 5) if organ == "spleen" else (ct > -130, 60, 1)
    ct, mask = (ndimage.zoom(each.astype(np.float32), 3 / 5, order=1) for each in (ct, mask))
    training = {"side": 24, "batch": 3, "steps": steps, "fold_steps": steps // 5}
    _write(root, ct, mask > 0.5, 5, (8, 16, 32, 32), folds, **training)


def write_lesions(root: Path, scans: Path) -> None:
    ct, labels, _ = load(scans)
    random, target = np.random.default_rng(0), np.zeros(ct.shape, bool)
    for index, corner in enumerate(random.choice(lesion_places(labels), 120)):
        lesion = lesion_at(corner, LESION_SIDES[index % len(LESION_SIDES)])
        ct[lesion] -= random.uniform(*LESION_CONTRAST) * ~target[lesion]
        target[lesion] = True
    _write(root, ct, target, 3, (8, 16, 16), folds=3, side=16, batch=6, steps=1500, fold_steps=500)
