"""Sliding windows on the server against MONAI, with ONNX Runtime running each of its windows."""

import numpy as np
import onnx
import pytest
import scipy.ndimage

import cuboid
from onnx_graphs import Net, onnx_runtime
from torch_networks import import_torch


@pytest.fixture(scope="module")
def network():
    """The normalisation makes every score depend on the whole of its window."""
    net = Net()
    x = net.input(net.normal(1, 2, 8, 8, 8), name="x")
    x = net.InstanceNormalization(net.conv(x, 2, 8), net.normal(8), net.normal(8))
    return net.model(net.conv(net.Relu(x), 8, 3))


@pytest.fixture(scope="module", params=[1, 16])
def client(network, start_module_server, tmp_path_factory, request):
    """Sixteen threads run the windows side by side in groups."""
    folder = tmp_path_factory.mktemp("models")
    onnx.save(network, folder / "net.onnx")
    server = start_module_server("--model-dir", folder, "--threads", request.param)
    return cuboid.Client(server.address)


def predict(network, window):
    (scores,) = onnx_runtime(network, {"x": np.ascontiguousarray(window)}).values()
    return scores


def volume(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def check(client, x, expected, **parameters):
    tolerance = 1e-4 * np.abs(expected).max()
    np.testing.assert_allclose(client.run("net", x, **parameters), expected, rtol=0, atol=tolerance)
    labels = client.run("net", x, argmax=True, **parameters)
    assert labels.dtype == np.uint8
    chosen = np.take_along_axis(expected, labels.astype(int), axis=1)
    np.testing.assert_allclose(chosen, expected.max(axis=1, keepdims=True), rtol=0, atol=tolerance)


@pytest.mark.parametrize("blend", ["constant", "gaussian"])
@pytest.mark.parametrize(
    ("shape", "window", "overlap"),
    [
        ((1, 2, 37, 30, 25), (16, 16, 16), 0.25),
        ((2, 2, 23, 9, 20), (8, 12, 11), 0.5),
        ((1, 2, 5, 13, 16), (10, 10, 16), 0.8),
        ((1, 2, 24, 17, 6), (8, 8, 8), 0.0),
    ],
)
def test_monai(client, network, shape, window, overlap, blend):
    torch = import_torch()
    from monai import inferers

    x = volume(*shape)
    expected = inferers.sliding_window_inference(
        torch.from_numpy(x),
        window,
        1,
        lambda patch: torch.from_numpy(predict(network, patch.numpy())),
        overlap=overlap,
        mode=blend,
    )
    check(client, x, expected.numpy(), window=window, overlap=overlap, blend=blend)


def test_nnunet_weights_and_mirroring(client, network):
    """nnU-Net's weights are SciPy's Gaussian filter of one voxel."""
    x, window = volume(1, 2, 110, 13, 9), (64, 8, 9)
    spike = np.zeros(window)
    spike[32, 4, 4] = 1
    weights = scipy.ndimage.gaussian_filter(spike, np.divide(window, 8), mode="constant")
    flips = [tuple(2 + np.flatnonzero(flags)) for flags in np.ndindex(2, 2, 2)]
    sums, totals = np.zeros((1, 3, *x.shape[2:])), np.zeros(x.shape[2:])
    for z in (0, 23, 46):
        for y in (0, 2, 5):
            part = np.s_[..., z : z + 64, y : y + 8, :]
            scores = [np.flip(predict(network, np.flip(x[part], axes)), axes) for axes in flips]
            sums[part] += np.mean(scores, axis=0) * weights
            totals[part] += weights
    options = {"overlap": 0.5, "blend": "gaussian", "window_rule": "nnunet", "mirror": True}
    check(client, x, sums / totals, window=window, **options)
