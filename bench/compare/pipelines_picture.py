"""Makes docs/labels.png: cuboid-predict's preview of a generated CT, labelled by a small nnU-Net.

Usage: PYTHONPATH=bench:client/python/src python -m compare.pipelines_picture
It trains the network first, which takes a minute or two.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel
import numpy as np
from PIL import Image

from . import BIN, ROOT
from . import pipelines_models as models
from . import pipelines_torso as torso

NAMES = [*torso.NAMES[: torso.RIBS + 1], "vertebrae"]
SPACING = [4.5] * 3


def write_model(folder: Path) -> None:
    configuration = models.nnunet_configuration((48, 48, 48), SPACING, (16, 16, 32))
    # Instance normalisation would take far longer to learn Hounsfield units.
    configuration["architecture"]["arch_kwargs"]["norm_op"] = "torch.nn.BatchNorm3d"
    shape = (78, 60, 76)
    affine = torso.centred_affine(shape, SPACING)
    models.write_nnunet(
        folder,
        models.nnunet_plans({"3d_fullres": configuration}, reader="NibabelIOWithReorient"),
        models.nnunet_dataset(NAMES),
        torso.ct(shape, affine)[None],
        np.minimum(torso.labels(shape, affine), len(NAMES) - 1),
        lambda network, image, target: models.fit(network, image, target, (28, 28, 28), 500),
        mirror=None,
    )


def main() -> None:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = folder / "nnUNetTrainer__nnUNetPlans__3d_fullres"
        write_model(model)
        shape = (340, 260, 270)
        affine = torso.centred_affine(shape, (1, 1, 1.25), "LPS")
        nibabel.Nifti1Image(torso.ct(shape, affine, seed=1), affine).to_filename(folder / "ct.nii")
        command = [sys.executable, "-m", "cuboid._predict", "-m", str(model), "--preview"]
        command += ["-i", f"{folder}/ct.nii", "-o", f"{folder}/labels.nii"]
        variables = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "XDG_CACHE_HOME": scratch}
        subprocess.run(command, check=True, env=os.environ | variables)
        (preview,) = folder.glob("*.png")
        # A palette makes the file several times smaller.
        Image.open(preview).quantize(128).save(ROOT / "docs" / "labels.png", optimize=True)


if __name__ == "__main__":
    main()
