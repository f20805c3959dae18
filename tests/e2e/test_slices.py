"""A 2-D network runs on the slices of a volume."""

import nibabel
import numpy as np
import onnx
import pytest

import cuboid
from command_line import CommandLine
from onnx_graphs import Net, onnx_runtime

SCAN = np.random.default_rng(1).standard_normal((20, 26, 7), np.float32)
AFFINE = np.diag([0.8, -0.7, 5, 1])


@pytest.fixture(scope="module")
def flat(start_module_server, tmp_path_factory):
    """The server, and a function that gives the scores [C, ...] of a volume's slices."""
    n = Net()
    x = n.conv(n.input(n.normal(1, 1, 8, 8), [None, 1, None, None]), 1, 6, (3, 5))
    model = n.model(n.conv(n.InstanceNormalization(x, n.normal(6), n.normal(6)), 6, 3, (3, 3)))
    folder = tmp_path_factory.mktemp("models")
    onnx.save(model, folder / "flat.onnx")

    def expected(volume, axis):
        slices = np.ascontiguousarray(np.moveaxis(volume, axis, 0)[:, None])
        (scores,) = onnx_runtime(model, {"x0": slices}).values()
        return np.moveaxis(scores, 0, axis + 1)

    return start_module_server("--model-dir", folder), expected


@pytest.mark.parametrize("axis", range(3))
def test_slice_axis(flat, axis):
    server, expected = flat
    with cuboid.Client(server.address) as client:
        scores = client.run("flat", SCAN, slice_axis=axis)
    np.testing.assert_allclose(scores, expected(SCAN, axis), atol=1e-4)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [({}, "set the parameter slice_axis"), ({"slice_axis": 3}, "0, 1 or 2")],
)
def test_the_server_does_not_guess_the_axis(flat, parameters, cause):
    with (
        cuboid.Client(flat[0].address) as client,
        pytest.raises(cuboid.InvalidArgument, match=cause),
    ):
        client.run("flat", SCAN[None, None], **parameters)


@pytest.mark.parametrize("axes", ["ijk", "kji"])
def test_a_nifti_volume_is_cut_across_k(flat, bin_dir, tmp_path, axes):
    server, expected = flat
    cli = CommandLine(bin_dir, tmp_path, server.address)
    scan = cli.save("scan.nii.gz", SCAN, AFFINE)
    labels = cli.run("flat", scan, "--axes", axes, "-p", "argmax=true", to="labels.nii.gz")
    wanted = expected(SCAN, 2).argmax(0) if axes == "ijk" else expected(SCAN.T, 0).argmax(0).T
    assert np.mean(np.asarray(labels.dataobj) == wanted) > 0.999
    np.testing.assert_allclose(labels.affine, nibabel.load(tmp_path / scan).affine)
