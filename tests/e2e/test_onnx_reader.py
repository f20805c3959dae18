"""ONNX files that are unusual in form, and what is said of those that cannot be served."""

import random

from onnx_graphs import Net, assert_matches, onnx_runtime
from test_model_repository import folder, save, serve

__all__ = ["folder", "serve"]


def test_nodes_out_of_order(serve, folder):
    n = Net()
    x = n.Cast(n.volume(1, 2, 4, 5, 6), to=1)
    y = n.Relu(n.conv(x, 2, 2))
    output = n.Add(n.Mul(y, n.Constant(value_float=3.0)), n.Neg(x))
    expected = onnx_runtime(n.model(output), n.feeds)
    for seed in range(5):
        random.Random(seed).shuffle(n.nodes)
        save(n.model(output), folder / f"shuffled{seed}.onnx")
    next(node for node in n.nodes if node.op_type == "Cast").input[0] = output
    save(n.model(output), folder / "cycle.onnx")
    served = serve()
    for seed in range(5):
        assert_matches(served.client.run(f"shuffled{seed}", n.feeds), expected)
    assert "cycle" in served.index("cycle")["1"][1]
