"""Scans, training and the comparison of labels, for the tests beside the original tools."""

import json
from unittest import mock

import nibabel
import numpy as np
import pytest
import torch

from compare import pipelines_models as models
from compare import pipelines_torso as torso

# With networks this small, more threads only wait for each other.
torch.set_num_threads(1)

TISSUES = ["background", "body", "lung", "organ", "bone"]
# name -> shape, spacing, directions of the axes, tilt
GRIDS = {
    "lps": ((54, 43, 37), (6.7, 6.7, 9.1), "LPS", 0),
    "thick": ((15, 66, 52), (21.0, 5.3, 5.3), "IRP", 0),
    "oblique": ((37, 34, 49), (8.3, 9.7, 7.4), "ASL", 0.2),
    "ras": ((46, 36, 40), (8.0, 8.0, 8.0), "RAS", 0),
    "coarse": ((31, 25, 28), (12.0, 11.0, 12.5), "LAI", 0),
    "two_thick_axes": ((110, 26, 29), (3.2, 11.0, 11.0), "RPS", 0),
    "thinner_than_a_window": ((60, 48, 17), (6.0, 6.0, 7.0), "LAS", -0.05),
    "doubled": ((88, 72, 60), (4.0, 4.0, 4.0), "LPI", 0),
}
QUICK_GRIDS = list(GRIDS)[:3]
OTHER_GRIDS = list(GRIDS)[3:]


def cases(kinds, quick):
    """(kind, grids) for parametrize. Only the `quick` kinds on a few grids run by default."""
    thorough = pytest.mark.thorough
    return [
        pytest.param(kind, grids, id=f"{kind}-{title}", marks=marks)
        for kind in kinds
        for title, grids, marks in (
            ("few", QUICK_GRIDS, [] if kind in quick else [thorough]),
            ("more", OTHER_GRIDS, [thorough]),
        )
    ]


def _torso(shape, affine, channels, seed):
    """[C, i, j, k], and indices into TISSUES."""
    units, organs = torso.ct(shape, affine, seed), torso.labels(shape, affine)
    tissues = np.select([organs >= torso.RIBS, organs > 2, organs > 0, units > -500], [4, 3, 2, 1])
    # More contrast than in life. A network that cannot tell two tissues apart leaves whole regions
    # at a near tie, which rounding decides.
    units += np.array([0, 0, 330, 280, 350], np.int16)[tissues]
    # Like skull-stripped MR, the others are 0 outside the body. The stomach is a hole in that mask.
    inside = (tissues > 0) & (organs != torso.NAMES.index("stomach"))
    made = {
        "CT": units,
        "T1": inside * np.abs(units + np.float32(1000)) / 3,
        "T2": inside * (250 - np.abs(units - np.float32(350)) / 6),
    }
    return np.stack([made[name] for name in channels]), tissues.astype(np.uint8)


def make_scan(grid, channels, shrink=1):
    """[C, i, j, k] and the affine. With `shrink`, the torso is that many times smaller."""
    shape, spacing, axes, tilt = GRIDS[grid]
    affine = torso.centred_affine(shape, spacing, axes, tilt)
    volumes, _ = _torso(shape, affine, channels, seed=1)
    affine[:3] /= shrink
    return volumes, affine


def save_scan(path, volume, affine):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(volume, affine).to_filename(path)


def training_scan(spacing, channels):
    """[C, i, j, k] in RAS, and indices into TISSUES.

    The labels lie a voxel off, so a network learns a direction: a wrong flip or order of the axes
    then moves every border.
    """
    shape = [round(size / step) for size, step in zip((370, 290, 340), spacing)]
    volumes, tissues = _torso(shape, torso.centred_affine(shape, spacing), channels, seed=0)
    return volumes, np.roll(tissues, (1, -1), (0, 1))


def train(network, image, target):
    """Whatever so few steps have taught, every label then wins at least half of its share."""
    layers = [
        each for each in network.modules() if isinstance(each, torch.nn.Conv3d | torch.nn.Conv2d)
    ]
    head = network.decoder.seg_layers[-1] if hasattr(network, "decoder") else layers[-1]
    flat = isinstance(head, torch.nn.Conv2d)
    sides = np.array(image.shape[1:]) // 4 * 4
    models.fit(network, image, target, (28, 28) if flat else sides.clip(max=16).tolist(), steps=60)

    x = torch.tensor(image[:, : sides[0], : sides[1], : sides[2]], dtype=torch.float32)
    with torch.no_grad(), quick_convolutions():
        scores = network(x.transpose(0, 1) if flat else x[None]).transpose(0, 1).flatten(1)[:, ::7]
        if target.ndim == image.ndim:
            shares = target.mean(axis=(1, 2, 3)) ** 0.8
            head.bias -= torch.stack([s.quantile(1 - share) for s, share in zip(scores, shares)])
        else:
            counts = torch.tensor(np.bincount(target.ravel(), minlength=len(scores)))
            shift = torch.where(counts > 0, 0.0, -30.0)
            for _ in range(100):
                won = (scores + shift[:, None]).argmax(0).bincount(minlength=len(scores))
                shift += 0.05 * (won / won.sum() < counts / counts.sum() / 2)
            head.bias += shift


def quick_convolutions():
    """PyTorch leaves oneDNN out for one small window, and is then ten times slower."""

    def convolve(x, weights, bias, stride, padding, dilation, groups):
        return torch.mkldnn_convolution(x, weights, bias, padding, stride, dilation, groups)

    return mock.patch("torch.nn.functional.conv3d", convolve)


def served_json(tmp_path):
    return json.loads((tmp_path / "served" / "model" / "pipeline.json").read_text())


def load(path):
    return np.asarray(nibabel.load(path).dataobj)


def run(client, files, output="labels", **parameters):
    """Sends files of one channel each, or one file with the channels last. Gives [K, i, j, k]."""
    volumes = [load(file) for file in files]
    scan = np.moveaxis(volumes[0], 3, 0) if volumes[0].ndim == 4 else np.stack(volumes)
    affine = ",".join(map(repr, nibabel.load(files[0]).affine[:3].ravel().tolist()))
    return client.run("model", scan[None], outputs=[output], affine=affine, **parameters)[0]


def assert_same_labels(pairs, expected, least=0.999):
    """`pairs` maps a scan's name to Cuboid's labels and the tool's, which must hold `expected`."""
    shares = {}
    for name, (got, want) in pairs.items():
        assert got.shape == want.shape, name
        shares[name] = float(np.mean(got == want))
    print("equal labels:", shares)
    assert min(shares.values()) >= least, shares
    for side in (0, 1):
        present = np.unique(np.concatenate([pair[side].ravel() for pair in pairs.values()]))
        assert set(expected) <= set(present.tolist())
    # A rare label could be wholly wrong within 0.1% of the voxels.
    for label in expected:
        both = sum(np.sum((got == label) & (want == label)) for got, want in pairs.values())
        either = sum(np.sum((got == label) | (want == label)) for got, want in pairs.values())
        assert either - both <= max(3, 0.02 * either), label
