"""Imported TotalSegmentator tasks give the labels of TotalSegmentator itself."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from totalsegmentator.map_to_binary import class_map

from compare import pipelines_models as models
from original_tools import (
    assert_same_labels,
    cases,
    load,
    make_scan,
    run,
    save_scan,
    served_json,
    train,
    training_scan,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

# kind -> task, mode, spacing
KINDS = {
    "total": ("total", "default", 1.5),
    "total_mr_fast": ("total_mr", "fast", 3),
    "total_fast": ("total", "fast", 3),
    "total_fastest": ("total", "fastest", 6),
    "total_mr": ("total_mr", "default", 1.5),
}
# For each of a task's models, the label that it gives each tissue, counted from its last label.
# Each model covers a part of the one before it, so their order matters.
PARTS = {
    1: [[0, 1, 2, 3, 4]],
    2: [[0, 1, 2, 2, 1], [0, 0, 0, 3, 4]],
    5: [[1, 1, 0, 0, 0], [0, 2, 2, 0, 0], [0, 0, 3, 3, 0], [0, 0, 0, 4, 4], [0, 0, 0, 0, 5]],
}

# In a process of its own, since the tool patches nnU-Net. Its workers would each import PyTorch.
PREDICT = """
import sys
from pathlib import Path
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from totalsegmentator.python_api import totalsegmentator
import totalsegmentator.nnunet as _
from original_tools import quick_convolutions

quick_convolutions().start()
nnUNetPredictor.predict_from_files = lambda self, scans, output, **_: (
    self.predict_from_files_sequential(scans, output)
)
root, task, mode = Path(sys.argv[1]), *sys.argv[2:]
(root / "labels").mkdir()
for scan in root.glob("scans/*"):
    totalsegmentator(scan, root / "labels" / scan.name, ml=True, task=task, device="cpu",
                     fast=mode == "fast", fastest=mode == "fastest", quiet=True)
"""


def channel_of(task):
    return "T1" if task == "total_mr" else "CT"


def write_weights(home, task, mode, _):
    """The torso is shrunk to the models' spacing."""
    parts = models.totalsegmentator_parts(home, task, mode)
    images, tissues = training_scan((8, 8, 8), [channel_of(task)])
    scheme = "ZScoreNormalization" if task == "total_mr" else "CTNormalization"
    for index, (folder, spacing, names) in enumerate(parts):
        configuration = models.nnunet_configuration(
            (28, 24, 28), [spacing] * 3, (8, 16), schemes=[scheme], old_format=task == "total"
        )
        plans = models.nnunet_plans(
            {"3d_fullres": configuration}, reader="NibabelIOWithReorient", mean=-40 + 90 * index
        )
        table = -np.array(PARTS[len(parts)][index]) % len(names)
        dataset = models.nnunet_dataset(names, [channel_of(task)])
        models.write_nnunet(folder, plans, dataset, images, table[tissues], train)


def expected_labels(home, task, mode):
    parts = models.totalsegmentator_parts(home, task, mode)
    names = {own[-n] for (_, _, own), table in zip(parts, PARTS[len(parts)]) for n in table}
    return [label for label, name in class_map[task].items() if name in names]


@pytest.fixture
def check(made, serve_import, monkeypatch):
    def compare(kind, title, write_scans):
        task, mode, _ = KINDS[kind]
        home = made(f"totalsegmentator-{kind}", lambda home: write_weights(home, *KINDS[kind]))
        for name, value in models.totalsegmentator_environment(home).items():
            monkeypatch.setenv(name, value)

        def make(root):
            write_scans(root / "scans")
            command = [sys.executable, "-c", PREDICT, root, task, mode]
            variables = {"nnUNet_def_n_proc": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
            subprocess.run(command, check=True, env=os.environ | variables)

        folder = made(f"totalsegmentator-{kind}-{title}", make)
        client = serve_import(f"totalsegmentator:{kind}")
        pairs = {
            scan.name: (run(client, [scan])[0], load(folder / "labels" / scan.name))
            for scan in sorted(folder.glob("scans/*"))
        }
        assert_same_labels(pairs, expected_labels(home, task, mode))

    return compare


@pytest.mark.parametrize("kind, grids", cases(KINDS, ["total_mr"]))
def test_labels_equal_totalsegmentators(kind, grids, check, tmp_path):
    task, _, spacing = KINDS[kind]

    def write_scans(folder):
        for grid in grids:
            # On the grid "ras" the tool does not resample, and so keeps an MR's fractions.
            volumes, affine = make_scan(grid, [channel_of(task)], shrink=8 / spacing)
            volume = volumes[0] / np.float32(10) if task == "total_mr" else volumes[0]
            save_scan(folder / f"{grid}.nii.gz", volume, affine)

    check(kind, grids[0], write_scans)
    assert served_json(tmp_path)["labels"]["1"] == "spleen"


@pytest.mark.thorough
def test_a_real_scan(check, shared_dir):
    def write_scans(folder):
        folder.mkdir()
        shutil.copy(shared_dir / "scans" / "ct.nii.gz", folder)

    check("total_fastest", "real", write_scans)
