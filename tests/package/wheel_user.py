"""Uses every command of the two installed wheels, in the current folder, and checks the results.

Usage: PYTHON_WITH_THE_WHEELS wheel_user.py FOLDER_OF_THE_DEMO_MODEL
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np

import cuboid

demo = Path(sys.argv[1])
sys.path.append(str(demo))
import phantom  # noqa: E402

os.environ["PATH"] = str(Path(sys.executable).parent)
assert Path(cuboid.__file__).is_relative_to(sys.prefix), cuboid.__file__
image, truth = phantom.phantom(64, seed=0)
nibabel.Nifti1Image(image, np.eye(4)).to_filename("scan.nii.gz")


def check(what, labels):
    scores = phantom.dice(np.asarray(labels), truth)
    assert min(scores.values()) > 0.7, (what, scores)
    print(f"{what}: {phantom.describe(scores)}")


def check_command(command):
    subprocess.run([*command.split(), "-o", "labels.nii.gz"], check=True)
    check(command, nibabel.load("labels.nii.gz").dataobj)
    os.remove("labels.nii.gz")


Path("pipeline").mkdir()
shutil.copy(demo / "phantom_unet.onnx", "pipeline/net.onnx")
windows = {"step": "windows", "networks": [{"name": "0", "file": "net.onnx"}], "window": [64] * 3}
pipeline = {"version": 1, "channels": ["CT"], "steps": [windows, {"step": "argmax"}]}
Path("pipeline/pipeline.json").write_text(json.dumps(pipeline))
check_command("cuboid-predict -m pipeline -i scan.nii.gz")
check_command("cuboid run pipeline/net.onnx scan.nii.gz -p argmax=true --preview labels.png")
assert Path("labels.png").read_bytes().startswith(b"\x89PNG")

with cuboid.local(model_dir=demo) as client:
    check("cuboid.local", client.run("phantom_unet", image, argmax=True))

command = ["cuboid-server", "--listen", "127.0.0.1:0", "--model-dir", demo]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        matches = (re.search(r"listening on ([\d.:]+)", line) for line in server.stderr)
        address = next(filter(None, matches))[1]
        check_command(f"cuboid run phantom_unet scan.nii.gz -p argmax=true --server {address}")
        maps = Path(f"/proc/{server.pid}/maps").read_text()
    finally:
        server.terminate()
assert server.returncode == 0

loaded = set(map(Path, re.findall(r"/.*\.so\b.*", maps)))
from_system = {path.name for path in loaded if not path.is_relative_to(sys.prefix)}
print("The server takes from the system:", *sorted(from_system))
allowed = r"(ld-linux[\w-]*|ld|lib(c|dl|gcc_s|m|nss_\w+|pthread|rt|z))(-[\d.]+)?\.so.*"
assert from_system and all(re.fullmatch(allowed, name) for name in from_system)
