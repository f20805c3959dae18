"""Builds small ONNX models by hand, and runs models in ONNX Runtime for comparison."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper


class Net:
    """net.Conv(x, w, pads=[1] * 6) adds a node and returns its output's name.

    An argument that is not a name becomes an initializer, and None an absent input.
    """

    def __init__(self, opset=20, seed=0):
        self.opset = opset
        self.random = np.random.default_rng(seed)
        self.nodes, self.initializers, self.inputs = [], [], []
        self.feeds = {}

    def normal(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def input(self, array, sizes=None, name=None):
        name = name or f"x{len(self.inputs)}"
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(
            helper.make_tensor_value_info(name, element, sizes or [None] * array.ndim)
        )
        self.feeds[name] = array
        return name

    def volume(self, *shape):
        return self.input(self.normal(*shape))

    def constant(self, value):
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray):
            array = array.astype(np.float32)
        self.initializers.append(numpy_helper.from_array(array, f"w{len(self.initializers)}"))
        return self.initializers[-1].name

    def conv(self, x, inputs, outputs, taps=(3, 3, 3), **attributes):
        scale = np.float32(np.sqrt(inputs * np.prod(taps)))
        attributes.setdefault("pads", [size // 2 for size in taps] * 2)
        w = self.normal(outputs, inputs, *taps) / scale
        return self.Conv(x, w, self.normal(outputs), **attributes)

    def __getattr__(self, op):
        def add(*arguments, outputs=1, **attributes):
            names = [
                "" if each is None else each if isinstance(each, str) else self.constant(each)
                for each in arguments
            ]
            name = f"{op.lower()}{len(self.nodes)}"
            results = [f"{name}_{i}" for i in range(outputs)]
            self.nodes.append(helper.make_node(op, names, results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def model(self, *outputs, dtype=np.float32):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        infos = [helper.make_tensor_value_info(name, element, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, infos, self.initializers)
        return helper.make_model(
            graph, ir_version=9, opset_imports=[helper.make_opsetid("", self.opset)]
        )


def without_erfc(model):
    """tf2onnx writes Erfc, which ONNX and ONNX Runtime lack."""
    for node in [node for node in model.graph.node if node.op_type == "Erfc"]:
        erf, one = f"{node.name}_erf", f"{node.name}_one"
        model.graph.initializer.append(numpy_helper.from_array(np.float32(1), one))
        model.graph.node.append(helper.make_node("Sub", [one, erf], node.output))
        node.op_type, node.output[0] = "Erf", erf
    return model


def onnx_runtime(model, feeds):
    """The outputs by name, for a path or a model."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if hasattr(model, "graph") else str(model)
    session = onnxruntime.InferenceSession(source, options)
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, feeds)))


def assert_matches(actual, expected, tolerance=2e-4):
    """Compares what cuboid.Client.run returned, relative to each output's largest magnitude."""
    if not isinstance(actual, dict):
        actual = dict.fromkeys(list(expected)[:1], actual)
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (wanted.dtype, wanted.shape), name
        largest = np.abs(wanted.astype(np.float64)).max(initial=0)
        assert np.isfinite(largest)
        np.testing.assert_allclose(actual[name], wanted, rtol=0, atol=tolerance * largest)
