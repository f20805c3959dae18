"""Sums of many CT values, whose common offset shows any bias in rounding, against FP64."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import scipy.ndimage
import scipy.special

import cuboid
from onnx_graphs import Net


def air(*shape, noise=20):
    values = -1000.3 + noise * np.random.default_rng(0).standard_normal(shape)
    return values.astype(np.float32)


def assert_close(actual, exact, tolerance):
    assert actual.shape == exact.shape
    assert np.abs(actual - exact).max() <= tolerance * np.abs(exact).max()


CPU_FLAGS = Path("/proc/cpuinfo").read_text().split()
NEEDS = {"sse4": "sse4_2", "avx2": "avx2", "avx512": "avx512vl", "neon": "asimd"}
ISAS = ["portable", *(isa for isa, flag in NEEDS.items() if flag in CPU_FLAGS)]


@pytest.fixture(scope="module", params=ISAS)
def client(request, start_module_server):
    with cuboid.Client(start_module_server("--isa", request.param).address) as client:
        yield client


@pytest.mark.parametrize("noise", [0, 20])
@pytest.mark.parametrize("window", [(128, 128, 128), (1, 1, 60000), (5, 5, 5), (2, 300, 300)])
def test_average_of_a_whole_volume(client, window, noise):
    x = air(1, *window, 1, noise=noise)
    mean = x.mean(dtype=np.float64, keepdims=True)
    assert_close(client.run("avg_pool3d", x, window=window), mean, 4e-6)


@pytest.mark.parametrize("window", [15, 41])
def test_wide_windows_against_scipy(client, window):
    x = air(1, 50, 45, 61, 1)
    size = (1, window, window, window, 1)
    options = {"window": window, "strides": 1, "padding": "SAME"}
    largest = scipy.ndimage.maximum_filter(x, size, mode="nearest")
    np.testing.assert_array_equal(client.run("max_pool3d", x, **options), largest)
    mean = scipy.ndimage.uniform_filter(x.astype(np.float64), size, mode="constant")
    assert_close(client.run("avg_pool3d", x, count_include_pad=True, **options), mean, 1e-6)


@pytest.mark.parametrize(("taps", "inputs", "outputs", "groups"), [
    (33, 1, 1, 1), (25, 1, 16, 1), (25, 3, 3, 3), (7, 96, 16, 1), (7, 96, 1, 1),
])  # fmt: skip
def test_large_filters_on_even_air(client, taps, inputs, outputs, groups):
    x = air(1, taps, taps + 1, taps + 20, inputs, noise=0)
    shape = (taps, taps, taps, inputs // groups, outputs)
    box = np.full(shape, 1 / np.prod(shape[:4]), np.float32)
    result = client.run("conv3d", {"input": x, "filter": box}, padding="VALID", groups=groups)
    exact = box[..., 0].sum(dtype=np.float64) * x.flat[0]
    assert_close(result, np.full((1, 1, 2, 21, outputs), exact), 2e-5)


@pytest.mark.parametrize("noise", [0, 20])
def test_onnx_operators(start_server, tmp_path, noise):
    x = air(1, 2, 96, 128, 128, noise=noise)
    exact = x.astype(np.float64)
    spatial, rows = (2, 3, 4), exact.reshape(2, -1)
    n = Net()
    volume = n.input(x)
    flat = n.Reshape(volume, [2, -1])
    expected = {
        n.GlobalAveragePool(volume): exact.mean(spatial, keepdims=True),
        n.AveragePool(volume, kernel_shape=x.shape[2:]): exact.mean(spatial, keepdims=True),
        n.ReduceSum(volume, keepdims=0): exact.sum(),
        n.ReduceMean(flat, [1]): rows.mean(1, keepdims=True),
        n.ReduceL2(flat, [1]): np.linalg.norm(rows, axis=1, keepdims=True),
        n.Gemm(flat, flat, transB=1): rows @ rows.T,
        n.Softmax(flat): scipy.special.softmax(rows, 1),
        n.LogSoftmax(flat): scipy.special.log_softmax(rows, 1),
    }
    if noise:
        normal = (exact - exact.mean(spatial, keepdims=True)) / exact.std(spatial, keepdims=True)
        expected[n.InstanceNormalization(volume, [1.0, 1.0], [0.0, 0.0])] = normal
        expected[n.LayerNormalization(volume, [1.0], axis=2)] = normal
    onnx.save(n.model(*expected), tmp_path / "net.onnx")
    with cuboid.Client(start_server("--model-dir", tmp_path).address) as client:
        results = client.run("net", x)
    for name, wanted in expected.items():
        assert results[name].shape == wanted.shape
        assert np.abs(results[name] - wanted).max() <= 4e-6 * np.abs(wanted).max(), name
