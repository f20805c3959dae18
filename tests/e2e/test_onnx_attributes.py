"""Attributes at values where a careless reading gives another answer than ONNX Runtime's."""

import itertools
import re

import numpy as np
import pytest

import cuboid
from onnx_graphs import Net, assert_matches, onnx_runtime
from test_model_repository import folder, save, serve

__all__ = ["folder", "serve"]

SCALES = [1 / 3, 0.6, 1.2, 4 / 3, 0.3, 0.7, 2 / 3, 1.1, 3]


@pytest.mark.parametrize("by_sizes", [False, True])
def test_nearest_resize_picks_the_same_voxels(serve, folder, by_sizes):
    coordinates = """asymmetric half_pixel half_pixel_symmetric pytorch_half_pixel align_corners
        tf_crop_and_resize"""
    roundings = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
    n = Net()
    shape = (1, 1, 60, 15, 33)
    x = n.input(np.arange(np.prod(shape), dtype=np.float32).reshape(shape))
    region = [0.0, 0, 0.1, -0.2, 0, 1, 1, 0.7, 1, 1.3]
    outputs = []
    for mode, rounding, first in itertools.product(coordinates.split(), roundings, (0, 1, 2)):
        for turn in range(3):
            scales = np.float32([1, 1, *np.roll(SCALES[first::3], turn)])
            size = [None, (shape * scales).astype(np.int64)] if by_sizes else [scales]
            options = {"coordinate_transformation_mode": mode, "nearest_mode": rounding}
            outputs.append(n.Resize(x, region, *size, **options))
    save(n.model(*outputs), folder / "net.onnx")
    assert_matches(serve().client.run("net", n.feeds), onnx_runtime(n.model(*outputs), n.feeds), 0)


@pytest.mark.parametrize("opset", [11, 13, 14, 22])
def test_batch_normalization_in_training_mode_is_refused(serve, folder, opset):
    n = Net(opset)
    operands = [n.volume(2, 1, 3, 3, 3), [1.0], [0.0], [0.0], [1.0]]
    mode = {"outputs": 5} if opset < 14 else {"outputs": 3, "training_mode": 1}
    save(n.model(n.BatchNormalization(*operands, **mode)[0]), folder / "training.onnx")
    n.nodes.clear()
    output = n.BatchNormalization(*operands)
    n.nodes[0].output.extend(["", ""])
    save(n.model(output), folder / "absent_outputs.onnx")
    served = serve()
    assert re.search("BatchNormalization.*training", served.index("training")["1"][1])
    assert served.triton.is_model_ready("absent_outputs")


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_ceil_mode_with_valid_auto_pad(serve, folder, op):
    n = Net()
    options = {"kernel_shape": [2, 3, 3], "strides": [2] * 3, "auto_pad": "VALID", "ceil_mode": 1}
    model = n.model(getattr(n, op)(n.volume(1, 2, 7, 8, 9), **options))
    save(model, folder / "net.onnx")
    assert_matches(serve().client.run("net", n.feeds), onnx_runtime(model, n.feeds))


def test_attributes_that_contradict_others_are_refused(serve, folder):
    ones = np.ones((1, 1, 3, 3, 3), np.float32)
    cases = {
        "pads": lambda n, x: n.Conv(x, ones, auto_pad="VALID", pads=[1] * 6),
        "auto_pad": lambda n, x: n.ConvTranspose(x, ones, auto_pad="SAME_UPPER", pads=[2] * 6),
        "antialias": lambda n, x: n.Resize(x, None, [1, 1, 0.5, 0.5, 0.5], antialias=1),
        "axes": lambda n, x: n.ReduceSum(x, [2], axes=[3]),
    }
    for name, build in cases.items():
        n = Net()
        save(n.model(build(n, n.volume(1, 1, 4, 4, 4))), folder / f"{name}.onnx")
    served = serve()
    for name in cases:
        with pytest.raises(
            (cuboid.InvalidArgument, cuboid.Unavailable), match=f"cannot take .*'{name}'"
        ):
            served.client.run(name, n.feeds)
