"""Runs the `cuboid` program in a test's folder."""

import os
import subprocess

import nibabel
import numpy as np


class CommandLine:
    def __init__(self, bin_dir, folder, address):
        self.folder = folder
        self._program = bin_dir / "cuboid"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("CUBOID_")}
        self.env = {**inherited, "CUBOID_SERVER": address}

    def start(self, *words, under=(), **options):
        """`under` is a command such as prlimit. A preexec_fn would fork gRPC, which may abort."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        command = [*under, self._program, *map(str, words)]
        return subprocess.Popen(command, cwd=self.folder, env=self.env, text=True, **options)

    def __call__(self, *words, status=0):
        """Returns what the command printed."""
        process = self.start(*words)
        out, errors = process.communicate()
        assert (process.returncode, errors) == (status, ""), out
        return out

    def error(self, *words, statuses=(1, 2), **options):
        """Returns the one line of a command that fails, and leaves no file."""
        before = self.files()
        process = self.start(*words, **options)
        _, errors = process.communicate()
        assert process.returncode in statuses, errors
        assert errors.startswith("cuboid: ") and errors.count("\n") == 1, errors
        assert self.files() == before
        return errors

    def files(self):
        return {path.name: path.stat().st_mtime_ns for path in self.folder.iterdir()}

    def save(self, name, array, affine=None):
        if name.endswith(".npy"):
            np.save(self.folder / name, array)
        else:
            image = nibabel.Nifti1Image(array, affine, dtype=array.dtype)
            image.set_qform(affine, code=1)
            image.to_filename(self.folder / name)
        return name

    def run(self, model, source, *words, to="out.npy"):
        """Returns the result, as an array or a NIfTI image."""
        self("run", model, source, *words, "-o", to)
        return (np.load if to.endswith(".npy") else nibabel.load)(self.folder / to)
