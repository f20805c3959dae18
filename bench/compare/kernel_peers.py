"""The worker for one Python engine of the kernel benchmark.

An engine offers several ways to do a workload. Each is checked and tried, and the fastest is kept.
Usage: kernel_peers WORKLOADS.json PROBLEM_FOLDER THREADS
"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import runtimes
from .kernel_problems import (
    TOLERANCE,
    Problem,
    is_convolution,
    is_transposed,
    output_size,
    space_to_batch_steps,
)
from .worker import Timed, cuboid_server, serve, timed


class Way(NamedTuple):
    build: Callable[[], runtimes.Runner]
    channels_last: bool = False


def pytorch_ways(problem: Problem, threads: int) -> Iterator[Way]:
    torch, w = runtimes.import_torch(threads), problem.workload
    x = torch.from_numpy(problem.x)
    if w["op"] == "transpose":
        view = x.permute(w["perm"])
        yield Way(lambda: partial(torch.empty(view.shape, dtype=x.dtype).copy_, view))
        return
    if w["op"] == "space_to_batch":
        pads, split, perm, shape = space_to_batch_steps(w)
        amounts = [amount for pair in reversed(pads) for amount in pair]
        y = torch.empty([split[axis] for axis in perm], dtype=x.dtype)

        def move() -> Any:
            padded = torch.nn.functional.pad(x, amounts) if any(amounts) else x
            return y.copy_(padded.view(split).permute(perm)).view(shape)

        yield Way(lambda: move)
        return

    weights = torch.from_numpy(problem.weights)
    options = {"stride": w["strides"], "padding": w["pads"], "dilation": w["dilations"]}
    convolve = torch.conv_transpose3d if is_transposed(w) else torch.conv3d

    def eager(layout: Any) -> runtimes.Runner:
        arguments = (tensor.contiguous(memory_format=layout) for tensor in (x, weights))
        return partial(convolve, *arguments, groups=w["groups"], **options)

    def packed() -> runtimes.Runner:
        """What torch.compile calls once it has frozen a model's weights."""
        geometry = (w["pads"], w["strides"], w["dilations"], w["groups"])
        ready = torch.ops.mkldnn._reorder_convolution_weight(weights, *geometry, x.shape)
        last = x.contiguous(memory_format=torch.channels_last_3d)
        operator = torch.ops.mkldnn._convolution_pointwise
        return partial(operator, last, ready, None, *geometry, "none", [], "")

    yield Way(partial(eager, torch.channels_last_3d))
    yield Way(partial(eager, torch.contiguous_format))
    if not is_transposed(w):
        yield Way(packed)


def onnx_model(problem: Problem, x: np.ndarray, channels_last: bool = False) -> bytes:
    from onnx import helper, numpy_helper

    w = problem.workload
    nodes: list[Any] = []
    constants: list[Any] = []

    def then(operator: str, *operands: Any, **attributes: Any) -> None:
        names = [f"c{len(constants) + i}" for i in range(len(operands))]
        constants.extend(map(numpy_helper.from_array, map(np.asarray, operands), names))
        inputs = [f"v{len(nodes)}", *names]
        nodes.append(helper.make_node(operator, inputs, [f"v{len(nodes) + 1}"], **attributes))

    if w["op"] == "transpose":
        then("Transpose", perm=w["perm"])
    elif w["op"] == "space_to_batch":
        pads, split, perm, shape = space_to_batch_steps(w)
        if np.any(pads):
            then("Pad", np.transpose(pads).ravel())
        then("Reshape", split)
        then("Transpose", perm=perm)
        then("Reshape", shape)
    else:
        # An engine that works channels-last cancels these two transposes against its own.
        if channels_last:
            then("Transpose", perm=[0, 4, 1, 2, 3])
        geometry = {"strides": w["strides"], "dilations": w["dilations"], "pads": w["pads"] * 2}
        operator = "ConvTranspose" if is_transposed(w) else "Conv"
        then(operator, problem.weights, group=w["groups"], kernel_shape=w["kernel"], **geometry)
        if channels_last:
            then("Transpose", perm=[0, 2, 3, 4, 1])
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    source = helper.make_tensor_value_info("v0", element, x.shape)
    target = helper.make_tensor_value_info(f"v{len(nodes)}", element, None)
    graph = helper.make_graph(nodes, w["name"], [source], [target], constants)
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def onnxruntime_ways(problem: Problem, threads: int) -> Iterator[Way]:
    yield Way(
        lambda: runtimes.onnxruntime_runner(onnx_model(problem, problem.x), problem.x, threads)
    )


def openvino_ways(problem: Problem, threads: int) -> Iterator[Way]:
    def build(last: bool) -> runtimes.Runner:
        x = problem.channels_last_x() if last else problem.x
        return runtimes.openvino_runner(onnx_model(problem, x, last), x, threads)

    yield Way(partial(build, False))
    if is_convolution(problem.workload):
        yield Way(partial(build, True), channels_last=True)


@cache
def import_tensorflow(threads: int) -> Any:
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    return tf


def tensorflow_ways(problem: Problem, threads: int) -> Iterator[Way]:
    tf, w = import_tensorflow(threads), problem.workload
    x = tf.constant(problem.channels_last_x() if is_convolution(w) else problem.x)

    def operator(x: Any) -> Any:
        if w["op"] == "transpose":
            return tf.transpose(x, w["perm"])
        if w["op"] == "space_to_batch":
            return tf.space_to_batch_nd(x, w["block_shape"], w["paddings"])
        weights = problem.weights.transpose(2, 3, 4, 1, 0)
        steps = {"strides": [1, *w["strides"], 1], "dilations": [1, *w["dilations"], 1]}
        if is_transposed(w):
            shape = [1, *output_size(w), w["out_channels"]]
            return tf.nn.conv3d_transpose(x, weights, shape, padding="VALID", **steps)
        if output_size(w) == w["size"] and max(w["strides"]) == 1:
            return tf.nn.conv3d(x, weights, padding="SAME", **steps)
        padded = tf.pad(x, [[pad, pad] for pad in (0, *w["pads"], 0)])
        return tf.nn.conv3d(padded, weights, padding="VALID", **steps)

    def build(xla: bool) -> runtimes.Runner:
        function = tf.function(operator, autograph=False, jit_compile=xla)
        return partial(function.get_concrete_function(x), x)

    yield Way(partial(build, False), channels_last=True)
    # XLA's convolutions are Eigen's, which lose to oneDNN's. It is needed only for groups.
    if not is_convolution(w) or w["groups"] > 1:
        yield Way(partial(build, True), channels_last=True)


WAYS = {
    "pytorch": pytorch_ways,
    "onnxruntime": onnxruntime_ways,
    "openvino": openvino_ways,
    "tensorflow": tensorflow_ways,
}


def prepare_peer(engine: str, problem: Problem, threads: int) -> tuple[Timed, float] | None:
    tried = []
    for way in WAYS[engine](problem, threads):
        try:
            run = way.build()
            error = problem.error(np.asarray(run()), way.channels_last)
            if not error <= TOLERANCE:
                raise ValueError(f"the result is off by {error}")
        except Exception as failure:
            reason = str(failure).strip().partition("\n")[0][:120]
            print(f"  one way of {engine} fails: {reason}", file=sys.stderr)
        else:
            tried.append((timed(run), error))
    if len(tried) > 1:
        return min(tried, key=lambda way: min(way[0](), way[0]()))
    return tried[0] if tried else None


def prepare_server(address: str, problem: Problem) -> tuple[Timed, float]:
    """Its time is the reply's compute_us."""
    w, inputs = problem.workload, {"input": problem.x}
    lists: dict[str, Any] = {key: w[key] for key in ("perm", "block_shape", "paddings") if key in w}
    if is_convolution(w):
        weights = problem.weights
        if is_transposed(w):
            grouped = weights.reshape(w["groups"], -1, *weights.shape[1:]).swapaxes(1, 2)
            weights = grouped.reshape(w["out_channels"], -1, *w["kernel"])
        inputs = {"input": problem.channels_last_x(), "filter": weights.transpose(2, 3, 4, 1, 0)}
        lists = {key: w[key] for key in ("strides", "dilations", "groups")}
        lists["padding"] = np.repeat(w["pads"], 2)
    parameters = {key: ",".join(map(str, np.ravel(value))) for key, value in lists.items()}
    run = runtimes.triton_runner(address, w["op"], inputs, parameters)
    return lambda: run()[1], problem.error(run()[0], channels_last=True)


def main() -> None:
    workloads = {w["name"]: w for w in json.loads(Path(sys.argv[1]).read_text())}
    folder, threads = Path(sys.argv[2]), int(sys.argv[3])
    runtimes.keep_freed_memory()
    with ExitStack() as stack:
        address = cache(lambda: stack.enter_context(cuboid_server("--threads", threads))[0])

        def prepare(engine: str, name: str) -> tuple[Timed, float] | None:
            problem = Problem(workloads[name], folder)
            if engine == "server":
                return prepare_server(address(), problem)
            return prepare_peer(engine, problem, threads)

        serve(prepare)


if __name__ == "__main__":
    main()
