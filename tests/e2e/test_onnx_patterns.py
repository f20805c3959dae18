"""The patterns that exporters write, and seeded random graphs, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import cuboid
from onnx_graphs import Net, assert_matches, onnx_runtime

INT64_MIN = -(2**63)


def group_norm_as_instance_norm(n):
    x = n.conv(n.volume(2, 3, 5, 6, 7), 3, 12)
    flat = n.InstanceNormalization(n.Reshape(x, [0, 4, -1]), 1 + n.normal(4), n.normal(4))
    y = n.Mul(n.Reshape(flat, n.Shape(x)), n.normal(12, 1, 1, 1))
    return [n.Relu(n.Add(y, n.normal(12, 1, 1, 1)))]


def instance_norm_across_channel_boundaries(n):
    x = n.conv(n.volume(1, 2, 4, 4, 4), 2, 6)
    return [n.InstanceNormalization(n.Reshape(x, [1, 4, -1]), n.normal(4), n.normal(4))]


def pads_from_a_reversed_subgraph(n):
    x = n.conv(n.volume(1, 2, 5, 6, 7), 2, 4)
    zeros = n.ConstantOfShape(
        n.Sub([10], n.Shape([0] * 6)), value=helper.make_tensor("", 7, [1], [0])
    )
    pairs = n.Reshape(n.Concat([1, 2, 0, 1, 3, 0], zeros, axis=0), [-1, 2])
    reverse = n.Slice(pairs, [-1], [INT64_MIN + 1], [0], [-1])
    pads = n.Cast(n.Reshape(n.Transpose(reverse, perm=[1, 0]), [-1]), to=TensorProto.INT64)
    return [n.Pad(x, pads, None, mode="edge"), n.Pad(x, pads, mode="reflect")]


def residual_with_padded_channels(n):
    x = n.volume(2, 3, 4, 5, 6)
    y = n.PRelu(n.PRelu(n.conv(x, 3, 8), [-0.5]), [1.5])
    return [n.Add(y, n.Pad(x, [0, 2, 0, 0, 0, 0, 3, 0, 0, 0], 0.5))]


def unet(n):
    top = n.LeakyRelu(n.conv(n.volume(1, 1, 12, 8, 16), 1, 5))
    low = n.MaxPool(top, kernel_shape=[2] * 3, strides=[2] * 3, outputs=2)[0]
    statistics = [n.normal(5), n.normal(5), n.normal(5), 1 + np.abs(n.normal(5))]
    low = n.PRelu(n.BatchNormalization(n.conv(low, 5, 5), *statistics), n.normal(5, 1, 1, 1))
    learned = n.ConvTranspose(
        low, n.normal(5, 3, 3, 3, 3), strides=[2] * 3, pads=[1] * 6, output_padding=[1] * 3
    )
    nearest = n.Resize(low, None, [1.0, 1, 2, 2, 2])
    linear = n.Resize(low, None, None, n.Shape(top), mode="linear")
    joined = n.Concat(top, learned, nearest, linear, axis=1)
    return [n.Softmax(n.conv(joined, 18, 3, (1, 1, 1)), axis=1), low]


def squeeze_and_excitation(n):
    x = n.conv(n.volume(3, 2, 4, 5, 6), 2, 8)
    gate = n.Gemm(n.Flatten(n.GlobalAveragePool(x)), n.normal(8, 8), n.normal(8), transB=1)
    y = n.Mul(x, n.Unsqueeze(n.Sigmoid(gate), [2, 3, 4]))
    return [n.Mul(n.Sigmoid(n.conv(y, 8, 1)), n.Mul(y, n.Sigmoid(y)))]


def channels_last_from_tensorflow(n):
    x = n.Transpose(n.Div(n.Sub(n.volume(1, 6, 5, 4, 3), 0.5), 3.0), perm=[0, 4, 1, 2, 3])
    y = n.Transpose(n.conv(x, 3, 4, auto_pad="SAME_UPPER", pads=None), perm=[0, 2, 3, 4, 1])
    return [n.Softmax(n.MatMul(n.Gelu(y), n.normal(4, 5)))]


def unbiased_deviation_and_unit_length(n):
    x = n.conv(n.volume(1, 2, 4, 5, 6), 2, 3)
    count = n.Cast(n.ReduceProd(n.Shape(x), keepdims=0), to=TensorProto.FLOAT)
    deviation = n.Div(n.ReduceL2(n.Sub(x, n.ReduceMean(x))), n.Sqrt(n.Sub(count, 1.0)))
    return [n.Div(x, deviation), n.Div(x, n.ReduceL2(x, [1]))]


def comparisons_with_ties_and_nan(n):
    values = np.array([-1, 0, 1, np.nan, np.inf], np.float32)
    a, b = (n.input(n.random.choice(values, shape)) for shape in [(1, 2, 3, 4, 5), (2, 1, 4, 5)])
    tests = [n.Equal, n.Greater, n.GreaterOrEqual, n.Less, n.LessOrEqual]
    return [n.Cast(test(a, b), to=TensorProto.FLOAT) for test in tests]


def one_and_two_spatial_axes(n):
    image = n.Relu(n.conv(n.volume(2, 3, 9, 10), 3, 4, (3, 3), strides=[1, 2]))
    image = n.Concat(image, n.AveragePool(image, kernel_shape=[3, 3], pads=[1] * 4), axis=1)
    line = n.ReduceMean(n.Resize(image, None, [1.0, 1, 2, 1.5], mode="linear"), [2], keepdims=0)
    return [n.InstanceNormalization(n.conv(line, 8, 2, (3,)), n.normal(2), n.normal(2))]


def weights_and_shapes_as_inputs(n):
    x, w, b = n.volume(1, 2, 5, 6, 7), n.volume(4, 2, 3, 3, 3), n.volume(4)
    shape = n.Concat(n.input(np.array([2, 2])), [-1], axis=0)
    return [n.Reshape(n.Conv(x, w, b), shape)]


def outputs_that_are_inputs_constants_or_each_other(n):
    x = n.volume(1, 2, 3, 4, 5)
    y = n.Relu(x)
    return [n.Identity(x), n.Neg(n.normal(2, 3)), y, n.Identity(y), n.Flatten(y)]


def an_empty_batch(n):
    return [n.GlobalMaxPool(n.Relu(n.conv(n.volume(0, 2, 4, 4, 4), 2, 3)))]


def half_precision(n):
    x = n.Cast(n.volume(1, 2, 4, 5, 6), to=TensorProto.FLOAT16)
    return [n.Cast(n.Concat(n.Neg(x), x, axis=3), to=TensorProto.FLOAT)]


def opset_11(n):
    n.opset = 11
    x = n.Unsqueeze(n.volume(2, 4, 5, 6), axes=[0])
    a, b = n.Split(n.conv(x, 2, 5), axis=1, split=[2, 3], outputs=2)
    return [n.Softmax(a), n.Squeeze(n.ReduceMean(b, axes=[1, 3]), axes=[1])]


def deep_volume_in_many_slabs(n):
    x = n.conv(n.volume(2, 1, 40, 48, 48), 1, 16, (1, 1, 1))
    x = n.Pad(n.Slice(x, [1, 3], [13, 39], [1, 2]), [0, 0, 2, 0, 1, 0, 0, 3, 0, 0], mode="edge")
    up = n.Resize(x, None, [1.0, 1, 1.5, 1, 1], mode="linear")
    up = n.Mul(up, n.Resize(x, None, None, n.Shape(up), nearest_mode="floor"))
    up = n.Pad(n.Softmax(up, axis=1), [0, 0, 3, 0, 0, 0, 0, 2, 0, 0])
    return [n.ReduceMax(up, [4]), n.GlobalAveragePool(up)]


def random_step(n, x, shape):
    """Applies one operator, chosen so that layouts, views and broadcasts meet in every order."""
    pick, rank = n.random.integers, len(shape)
    axis = int(pick(rank))

    def along(value, rest):
        return [value if i == axis else rest for i in range(rank)]

    def partner():
        sizes = [size if pick(2) else 1 for size in shape][pick(rank) :]
        return n.volume(*sizes) if pick(2) else n.normal(*sizes)

    def split_in_two():
        factor = next((f for f in (2, 3) if shape[axis] % f == 0), 1)
        return n.Reshape(x, [*shape[:axis], factor, -1, *shape[axis + 1 :]])

    steps = [
        lambda: n.Transpose(x, perm=n.random.permutation(rank).tolist()),
        lambda: [n.Add, n.Mul, n.Sub][pick(3)](*[x, partner()][:: pick(2) * 2 - 1]),
        lambda: n.Add(x, n.Tanh(x)),
        lambda: n.Concat(x, n.Sigmoid(x), axis=axis),
        lambda: n.Slice(x, [-1], [INT64_MIN], [axis], [-2]),
        lambda: n.Pad(x, along(1, 0) + along(2, 0), mode=["constant", "edge"][pick(2)]),
        lambda: n.Tile(x, along(2, 1)),
        lambda: n.Gather(x, [-1, 0, 0], axis=axis),
        lambda: n.Softmax(x, axis=axis),
        lambda: n.ReduceMean(x, [axis], keepdims=int(rank < 3 or pick(2))),
        lambda: n.Resize(x, None, along(2.0, 1.0)),
    ]
    if rank < 6:
        steps += [split_in_two, lambda: n.Unsqueeze(x, [axis])]
    if rank > 2:
        steps += [lambda: n.Reshape(x, [*shape[: max(axis - 1, 0)], -1, *shape[axis + 1 :]])] * 2
    if 3 <= rank <= 5:
        steps += [lambda: n.conv(x, shape[1], int(pick(1, 7)), [3] * (rank - 2))] * 4
        channels = n.normal(shape[1])
        steps += [lambda: n.InstanceNormalization(x, channels, channels + 1, epsilon=0.1)] * 2
    return steps[pick(len(steps))]()


def random_graph(n):
    shape = n.random.integers(1, 6, size=n.random.choice([3, 4, 5, 5, 5])).tolist()
    x = n.volume(*shape)
    for _ in range(8):
        x = random_step(n, x, shape)
        shape = list(onnx_runtime(n.model(x), n.feeds)[x].shape)
    return [x]


PATTERNS = [
    group_norm_as_instance_norm,
    instance_norm_across_channel_boundaries,
    pads_from_a_reversed_subgraph,
    residual_with_padded_channels,
    unet,
    squeeze_and_excitation,
    channels_last_from_tensorflow,
    unbiased_deviation_and_unit_length,
    comparisons_with_ties_and_nan,
    one_and_two_spatial_axes,
    weights_and_shapes_as_inputs,
    outputs_that_are_inputs_constants_or_each_other,
    an_empty_batch,
    half_precision,
    opset_11,
    deep_volume_in_many_slabs,
]


@pytest.fixture(scope="module")
def serve(start_module_server, tmp_path_factory):
    """serve(model) loads it, and gives a function that takes cuboid.Client.run's arguments."""
    folder = tmp_path_factory.mktemp("models")
    address = start_module_server("--model-dir", folder).address
    with cuboid.Client(address, attempts=1) as client:

        def load(model):
            onnx.save(model, folder / "net.onnx")
            client.load_model("net")
            return lambda inputs, **options: client.run("net", inputs, **options)

        yield load


@pytest.mark.parametrize("pattern", PATTERNS)
def test_pattern(serve, pattern):
    n = Net()
    model = n.model(*pattern(n))
    assert_matches(serve(model)(n.feeds), onnx_runtime(model, n.feeds), 2e-5)


@pytest.mark.parametrize("first_seed", range(0, 150, 50))
def test_random_graphs(serve, first_seed):
    for seed in range(first_seed, first_seed + 50):
        n = Net(seed=seed)
        model = n.model(*random_graph(n))
        print("seed", seed)
        assert_matches(serve(model)(n.feeds), onnx_runtime(model, n.feeds))


def test_each_value_of_a_shape_input_has_its_own_plan(serve):
    n = Net()
    run = serve(n.model(n.Reshape(n.volume(2, 6), n.input(np.array([0, 0])))))
    for shape in ([3, 4], [4, 3], [3, 4]):
        result = run({**n.feeds, "x1": np.array(shape)})
        np.testing.assert_array_equal(result, n.feeds["x0"].reshape(shape), strict=True)


def test_an_initializer_that_is_an_input_may_be_replaced(serve):
    n = Net()
    y = n.Add(n.volume(2), [1.0, 2.0])
    n.inputs.append(helper.make_tensor_value_info("w0", TensorProto.FLOAT, [2]))
    run = serve(n.model(y))
    x = np.float32([10, 20])
    assert run(x).tolist() == [11, 22]
    assert run({"x0": x, "w0": x}).tolist() == [20, 40]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 5, 3, 4, 6), np.uint8), ((1, 300, 4, 5), np.uint16), ((3, 256), np.uint8)],
)
def test_argmax(serve, shape, dtype):
    n = Net()
    run = serve(n.model(n.Neg(n.volume(*shape))))
    expected = n.feeds["x0"].argmin(1, keepdims=True).astype(dtype)
    np.testing.assert_array_equal(run(n.feeds, argmax=True), expected, strict=True)


@pytest.mark.parametrize(
    ("ending", "dtype", "reason"),
    [
        (lambda n, x: n.Sigmoid(n.conv(x, 3, 1)), np.float32, "no second channel"),
        (lambda n, x: n.ArgMax(x, axis=1), np.int64, "labels already"),
        (lambda n, x: n.ArgMax(x, axis=1, keepdims=0), np.int64, "labels already"),
        (lambda n, x: n.ReduceMax(x, [1], keepdims=0), np.float32, "no channel axis"),
    ],
)
def test_argmax_needs_class_scores(serve, ending, dtype, reason):
    n = Net()
    x = n.volume(1, 3, 4, 5, 6)
    model = n.model(other := ending(n, x), scores := n.Neg(x))
    model.graph.output[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(
        np.dtype(dtype)
    )
    run = serve(model)
    for options in ({"outputs": [other]}, {"outputs": [other], "window": 4}, {"window": 4}):
        with pytest.raises(cuboid.InvalidArgument, match=f"'{other}'.*{reason}"):
            run(n.feeds, argmax=True, **options)
    labels = n.feeds[x].argmin(1, keepdims=True).astype(np.uint8)
    assert_matches(run(n.feeds, argmax=True), {**onnx_runtime(model, n.feeds), scores: labels})


@pytest.mark.parametrize(
    ("ending", "dtype"),
    [
        (lambda n, x: n.ArgMax(x, axis=1, keepdims=0), np.int64),
        (lambda n, x: n.Cast(n.Add(n.ArgMax(x, axis=1, keepdims=0), 1), to=2), np.uint8),
        (lambda n, x: n.Mul(n.Sigmoid(n.ReduceMean(x, [1], keepdims=0)), n.normal(64)), np.float32),
        (lambda n, x: n.Greater(n.Sigmoid(x), 0.5), np.bool_),
        (lambda n, x: n.ReduceMax(x, [4], keepdims=0), np.float32),
        (lambda n, x: n.LogSoftmax(n.Selu(n.Mish(x)), axis=1), np.float32),
        (lambda n, x: n.LayerNormalization(x, n.normal(64)), np.float32),
    ],
)
def test_endings_that_stream(start_server, tmp_path, ending, dtype):
    n = Net()
    x = n.volume(2, 3, 5, 64, 64)
    model = n.model(ending(n, x), dtype=dtype)
    onnx.save(model, tmp_path / "net.onnx")
    server = start_server("--model-dir", tmp_path, "--memory-limit", "128M")
    with cuboid.Client(server.address) as client:
        assert_matches(client.run("net", n.feeds), onnx_runtime(model, n.feeds))
        small = n.feeds[x][:1, :, :1]
        (expected,) = onnx_runtime(model, {x: small}).values()
        with client.stream("net", np.broadcast_to(small, (1, 3, 500_000, 64, 64))) as stream:
            chunk = next(stream)
        deep = np.broadcast_to(expected, stream.outputs[0].shape)
        np.testing.assert_allclose(chunk.data, deep[chunk.index], atol=1e-4)


@pytest.mark.parametrize("join", [lambda n, *xs: n.Concat(*xs, axis=1), lambda n, *xs: n.Add(*xs)])
def test_an_odd_side_gets_advice_that_works(serve, join):
    n = Net()
    x = n.volume(1, 1, 9, 8, 8)
    low = n.MaxPool(x, kernel_shape=[2] * 3, strides=[2] * 3)
    run = serve(n.model(join(n, x, n.Resize(low, None, [1.0, 1, 2, 2, 2]))))
    with pytest.raises(cuboid.InvalidArgument, match="total stride.*pad or crop.*window"):
        run(n.feeds)
    assert run(n.feeds, window=8).shape[2:] == (9, 8, 8)


def test_a_fixed_size_gets_advice_that_works(serve):
    n = Net()
    x = n.normal(1, 1, 9, 8, 8)
    run = serve(n.model(n.Neg(n.input(x, [1, 1, 4, 6, 8]))))
    with pytest.raises(cuboid.InvalidArgument, match=r"4,6,8\]; pad or crop.*window to 4,6,8"):
        run(x)
    with pytest.raises(cuboid.InvalidArgument, match=r"takes \[1,1,4,6,8\]$"):
        run(n.normal(1, 2, 4, 6, 8))
    np.testing.assert_allclose(run(x, window="4,6,8"), -x, rtol=1e-6)


def test_only_the_outputs_asked_for(serve):
    n = Net()
    x = n.volume(2, 3)
    run = serve(n.model(n.Reshape(x, [7]), negative := n.Neg(x)))
    np.testing.assert_array_equal(run(n.feeds, outputs=[negative]), -n.feeds[x])


def test_bad_requests_name_their_cause(serve):
    n = Net()
    x = n.input(n.normal(1, 1, 8, 8, 8), ["n", 1, "2*floor(d/2)", "h", "w"])
    low = n.MaxPool(x, kernel_shape=[2] * 3, strides=[2] * 3)
    joined = n.Concat(x, n.Resize(low, None, [1.0, 1, 2, 2, 2]), axis=1)
    run = serve(n.model(n.Gather(joined, n.input(np.array([0])), axis=1)))
    for inputs, options, message in [
        ({x: n.normal(1, 1, 9, 8, 8)}, {}, r"'concat2' \(Concat\).*\[1,1,9,8,8\].*\[1,1,8,8,8\]"),
        ({x: n.normal(1, 2, 8, 8, 8)}, {}, r"'x0' has the shape \[1,2,8,8,8\].*\[-1,1,-1,-1,-1\]"),
        ({"x1": np.int32([0])}, {}, "'x1' is INT32, but must be INT64"),
        ({"image": n.feeds[x]}, {}, r"no input 'image'; it has \[x0,x1\]"),
        ({"x1": np.array([2])}, {}, "index 2 is outside"),
        ({}, {"outputs": ["labels"]}, "no output 'labels'"),
        ({}, {"argmx": True}, "argmx"),
        ({}, {"overlap": 0.5}, "overlap.*window"),
    ]:
        with pytest.raises(cuboid.InvalidArgument, match=message):
            run({**n.feeds, **inputs}, **options)
    with pytest.raises(cuboid.InvalidArgument, match="'x1' is missing"):
        run(n.feeds[x])
    assert run(n.feeds).shape == (1, 1, 8, 8, 8)


def test_a_huge_constant_is_refused(serve):
    n = Net()
    run = serve(n.model(n.ConstantOfShape(n.input(np.array([0, 0])))))
    with pytest.raises(cuboid.ResourceExhausted, match="constantofshape0"):
        run(np.array([2**20, 2**20]))


def test_same_padding_of_a_short_transposed_kernel_is_refused(serve):
    n = Net()
    x = np.ones((1, 1, 3, 3, 3), np.float32)
    y = n.ConvTranspose(
        n.input(x), n.normal(1, 1, 1, 1, 1), auto_pad="SAME_UPPER", strides=[2, 2, 2]
    )
    with pytest.raises(cuboid.InvalidArgument, match="auto_pad.*shorter than its stride"):
        serve(n.model(y))(x)
