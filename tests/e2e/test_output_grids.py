"""Where a model's output lies on its input, and which of its axes hold the channels."""

import numpy as np
import onnx
import pytest

import cuboid
from onnx_graphs import Net, assert_matches, onnx_runtime
from raw_calls import FP32, Run, header, infer_request, oip

SIDES = (20, 24, 28)
LAST = [0, 2, 3, 4, 1]
FIRST = [0, 4, 1, 2, 3]


def unpadded(net):
    x = net.volume(1, 1, *SIDES)
    return net.conv(net.Relu(net.conv(x, 1, 4, pads=[0] * 6)), 4, 3, (5, 3, 1), pads=[0] * 6)


def unpadded_unet(net):
    skip = net.conv(net.volume(1, 1, *SIDES), 1, 2, pads=[0] * 6)
    low = net.conv(net.MaxPool(skip, kernel_shape=[2] * 3, strides=[2] * 3), 2, 2, pads=[0] * 6)
    up = net.ConvTranspose(low, net.normal(2, 2, 2, 2, 2), strides=[2] * 3)
    cropped = net.Slice(skip, [2] * 3, [-2] * 3, [2, 3, 4])
    return net.conv(net.Concat(up, cropped, axis=1), 4, 2, pads=[0] * 6)


def without_skips(net):
    low = net.conv(net.volume(1, 1, *SIDES), 1, 2, strides=[2] * 3)
    return net.ConvTranspose(low, net.normal(2, 2, 2, 2, 2), strides=[2] * 3)


def strided(net):
    return net.conv(net.volume(1, 1, *SIDES), 1, 2, strides=[1, 2, 4])


def off_centre(net):
    return net.Slice(net.conv(net.volume(1, 1, *SIDES), 1, 2), [12, -1], [18, -99], [2, 4], [1, -1])


def channels_last(net):
    x = net.Transpose(net.volume(1, *SIDES, 2), perm=FIRST)
    return net.Softmax(net.Transpose(net.conv(x, 2, 5), perm=LAST), axis=-1)


def last_to_first(net):
    return net.conv(net.Transpose(net.volume(1, *SIDES, 2), perm=FIRST), 2, 5)


def reshaped_first(net):
    return net.Reshape(last_to_first(net), [1, 5, 40, 12, 28])


def lopsided(net):
    return net.Slice(net.conv(net.volume(1, 1, *SIDES), 1, 2, (1, 1, 1)), [1], [99], [2])


def classifier(net):
    return net.Flatten(net.GlobalAveragePool(net.conv(net.volume(1, 1, *SIDES), 1, 3)))


def flat(net):
    return net.conv(net.volume(1, 2, *SIDES[1:]), 2, 3, (3, 3))


# (the output's axis, the input's, start, step)
GRIDS = {
    unpadded: [(2, 2, 3, 1), (3, 3, 2, 1), (4, 4, 1, 1)],
    unpadded_unet: [(2, 2, 4, 1), (3, 3, 4, 1), (4, 4, 4, 1)],
    without_skips: [(2, 2, 0, 1), (3, 3, 0, 1), (4, 4, 0, 1)],
    strided: [(2, 2, 0, 1), (3, 3, 0.5, 2), (4, 4, 1.5, 4)],
    off_centre: [(2, 2, 12, 1), (3, 3, 0, 1), (4, 4, 27, -1)],
    channels_last: [(1, 1, 0, 1), (2, 2, 0, 1), (3, 3, 0, 1)],
    last_to_first: [(2, 1, 0, 1), (3, 2, 0, 1), (4, 3, 0, 1)],
    lopsided: [(2, 2, 1, 1), (3, 3, 0, 1), (4, 4, 0, 1)],
    classifier: [],
    flat: [(2, 2, 0, 1), (3, 3, 0, 1)],
}


class Served:
    def __init__(self, build, folder):
        net = Net()
        net.input = lambda array: Net.input(net, array, name="input")
        self.model = net.model(build(net))
        self.x = net.feeds["input"]
        onnx.save(self.model, folder / f"{build.__name__}.onnx")

    def expected(self, x=None):
        return onnx_runtime(self.model, {"input": self.x if x is None else x})

    def scores(self, x=None):
        return next(iter(self.expected(x).values()))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def models(folder):
    return {build.__name__: Served(build, folder) for build in [*GRIDS, reshaped_first]}


@pytest.fixture(scope="module")
def server(start_module_server, folder, models):
    return start_module_server("--model-dir", folder)


@pytest.fixture(scope="module")
def client(server):
    with cuboid.Client(server.address) as client:
        yield client


def grid_of(server, model, shape, **parameters):
    run = Run(server, header(model, shape, FP32, **parameters))
    grid = next(run.call).acceptance.outputs[0].grid
    run.call.cancel()
    return [(each.axis, each.input_axis, each.start, each.step) for each in grid]


def assert_best(labels, scores, axis):
    assert labels.shape == scores.max(axis, keepdims=True).shape
    chosen = np.take_along_axis(scores, labels.astype(np.int64), axis)
    np.testing.assert_allclose(chosen, scores.max(axis, keepdims=True), atol=1e-4)


@pytest.mark.parametrize("build", GRIDS)
def test_the_server_says_where_an_output_lies(server, models, build):
    assert grid_of(server, build.__name__, models[build.__name__].x.shape) == GRIDS[build]


def test_a_pooled_voxel_lies_at_the_centre_of_its_window(server):
    grid = grid_of(server, "avg_pool3d", [1, 3, 8, 8, 8], window="1,2,3", data_format="NCDHW")
    assert grid == [(2, 2, 0, 1), (3, 3, 0.5, 2), (4, 4, 1, 3)]


@pytest.mark.parametrize("mirror", ["false", "true"])
def test_an_unpadded_network_runs_in_windows(server, client, models, mirror):
    served, window = models["unpadded"], {"window": "12,10,16", "mirror": mirror}
    assert grid_of(server, "unpadded", served.x.shape, **window) == GRIDS[unpadded]
    flips = [(), (2,), (3,), (4,), (2, 3), (2, 4), (3, 4), (2, 3, 4)] if mirror == "true" else [()]
    expected = np.mean([np.flip(served.scores(np.flip(served.x, f).copy()), f) for f in flips], 0)
    assert_matches(client.run("unpadded", served.x, **window), {"y": expected})


def test_mirror_refuses_a_lopsided_crop(client, models):
    with pytest.raises(cuboid.CuboidError, match="crops both ends of an axis equally"):
        client.run("lopsided", models["lopsided"].x, window=8, mirror=True)


def test_a_reshape_keeps_the_channels_where_they_were(client, models):
    served = models["reshaped_first"]
    assert_best(client.run("reshaped_first", served.x, argmax=True), served.scores(), 1)


def test_window_refuses_a_coarser_output(client, models):
    with pytest.raises(cuboid.CuboidError, match="a score for each of its voxels"):
        client.run("strided", models["strided"].x, window=8)


@pytest.mark.parametrize(("name", "axis"), [("channels_last", 4), ("last_to_first", 1)])
@pytest.mark.parametrize("window", [{}, {"window": "20,24,28"}])
def test_argmax_and_window_find_the_channels(server, client, models, name, axis, window):
    served = models[name]
    assert_matches(client.run(name, served.x, **window), served.expected())
    assert_best(client.run(name, served.x, argmax=True, **window), served.scores(), axis)

    reply = oip(server).ModelInfer(infer_request(name, served.x, argmax="true", **window))
    labels = np.frombuffer(reply.raw_output_contents[0], np.uint8).reshape(reply.outputs[0].shape)
    assert_best(labels, served.scores(), axis)


@pytest.mark.parametrize("axis", [2, 3, 4])
def test_a_2d_network_runs_on_slices(client, models, axis):
    x = np.random.default_rng(1).standard_normal((1, 2, 6, 7, 8), np.float32)
    slices = [models["flat"].scores(each.copy()) for each in np.moveaxis(x, axis, 0)]
    window = [1 if each == axis else x.shape[each] for each in (2, 3, 4)]
    assert_matches(client.run("flat", x, window=window), {"y": np.stack(slices, axis)})


def test_only_the_listed_axes_are_mirrored(client, models):
    served = models["without_skips"]
    flips = [(), (2,), (4,), (2, 4)]
    expected = np.mean([np.flip(served.scores(np.flip(served.x, f).copy()), f) for f in flips], 0)
    result = client.run("without_skips", served.x, window=SIDES, mirror_axes=[0, 2])
    assert_matches(result, {"y": expected})


@pytest.mark.parametrize("window", [{}, {"window": "24,24,24"}])
def test_direct_convolution_keeps_an_outlier_to_its_own_voxels(start_server, tmp_path, window):
    net = Net()
    model = net.model(net.conv(net.volume(1, 32, 24, 24, 24), 32, 32))
    onnx.save(model, tmp_path / "wide.onnx")
    x = net.feeds["x0"]
    x[0, :, 9, 9, 9] = 1e12
    expected = next(iter(onnx_runtime(model, net.feeds).values()))
    with cuboid.Client(start_server("--model-dir", tmp_path).address) as client:
        result = client.run("wide", x, algorithm="direct", **window)
    ordinary = np.abs(expected).max(1, keepdims=True) < 100
    np.testing.assert_allclose(result * ordinary, expected * ordinary, atol=1e-4)
