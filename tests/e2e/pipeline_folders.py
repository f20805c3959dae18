"""Writes pipelines into a server's model folder, and makes scans to send through them."""

import json

import numpy as np
import scipy.ndimage
from scipy.spatial.transform import Rotation

import cuboid
from onnx_graphs import Net


def step(kind, **keys):
    return {"step": kind, **keys}


def windows(window, files=("net.onnx",), **keys):
    networks = [{"name": str(i), "file": file} for i, file in enumerate(files)]
    return step("windows", networks=networks, window=window, **keys)


def voxelwise_network(weights, bias):
    """scores = weights @ channels + bias, which no choice of windows changes."""
    net = Net()
    x = net.input(net.normal(1, weights.shape[1], 4, 4, 4))
    w = weights.astype(np.float32)[:, :, None, None, None]
    return net.model(net.Conv(x, w, bias.astype(np.float32)))


def affine_text(affine):
    return ",".join(repr(float(number)) for number in np.ravel(affine[:3]))


def random_affine(random, spacing, degrees=0.0):
    """Any of the 48 orientations, turned by up to `degrees`, and rounded as NIfTI stores it."""
    axes = np.eye(3)[:, random.permutation(3)] * random.choice([-1, 1], 3)
    turn = Rotation.from_rotvec(random.uniform(-degrees, degrees, 3), degrees=True).as_matrix()
    affine = np.eye(4)
    affine[:3, :3] = turn @ axes * spacing
    affine[:3, 3] = random.uniform(-200, 200, 3)
    return affine.astype(np.float32).astype(np.float64)


def blobs(random, shape, sigma=2.0):
    """Smooth noise with a deviation of 1, [C, i, j, k]."""
    x = scipy.ndimage.gaussian_filter(random.standard_normal(shape), (0, sigma, sigma, sigma))
    return (x / max(x.std(), 1e-9)).astype(np.float32)


def ct(random, shape):
    """Air at exactly -1000 around noisy tissue, as INT16."""
    tissue = 300 * blobs(random, shape) + random.normal(40, 30, shape)
    return np.where(blobs(random, shape, 3) > 0, tissue, -1000).astype(np.int16)


class Pipelines:
    def __init__(self, start_server, folder, *flags):
        self.folder = folder
        self.server = start_server("--model-dir", folder, *flags)
        self.client = cuboid.Client(self.server.address, attempts=1)

    def load(self, steps, channels=1, networks=None, name="p", **keys):
        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        for file, model in (networks or {}).items():
            (folder / file).write_bytes(model.SerializeToString())
        names = [f"channel {i}" for i in range(channels)]
        definition = {"version": 1, "channels": names, "steps": steps, **keys}
        (folder / "pipeline.json").write_text(json.dumps(definition))
        self.client.load_model(name)

    def run(self, scan, affine=None, output="labels", **parameters):
        """Sends [C, i, j, k] in its own type to the pipeline that was loaded last."""
        if affine is not None:
            parameters["affine"] = affine_text(affine)
        if parameters.get("axes") == "kji":
            scan = scan.transpose(0, 3, 2, 1)
        result = self.client.run("p", scan[None], outputs=[output], **parameters)[0]
        return result.transpose(0, 3, 2, 1) if parameters.get("axes") == "kji" else result

    def labels(self, steps, scan, affine=None, networks=None, **parameters):
        self.load(steps, len(scan), networks)
        return self.run(scan, affine, **parameters)[0]

    def values(self, steps, scan, affine=None, networks=None, **parameters):
        """What the last of `steps` makes."""
        steps = [*steps[:-1], {**steps[-1], "name": "values"}, step("argmax")]
        self.load(steps, len(scan), networks, outputs={"probabilities": "values"})
        return self.run(scan, affine, "probabilities", **parameters)


def assert_best(labels, scores, tolerance=1e-5):
    """Each label has the highest score, or one that only rounding puts lower."""
    assert labels.shape == scores.shape[1:]
    chosen = np.take_along_axis(scores, labels[None].astype(int), axis=0)[0]
    np.testing.assert_allclose(chosen, scores.max(0), rtol=0, atol=tolerance * abs(scores).max())
