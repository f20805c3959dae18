"""ONNX's own backend node tests, through the real server."""

import importlib
import pkgutil
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case import node as node_cases

import cuboid

# Those that the manual promises.
MANUAL = (Path(__file__).resolve().parents[2] / "docs" / "models.md").read_text()
OPERATORS = set(re.findall(r"`(\w+)`", MANUAL.split("| kind | operators |")[1].split("\n\n")[0]))
WIRE_TYPES = """
BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FLOAT16 FLOAT DOUBLE BFLOAT16
"""
CLEAR_REFUSAL = r"(node|input|output) '.+'.*: .*(not supported|only .* supported)|opset is \d+"


def collect_cases():
    # Importing a module makes its cases. All of ONNX's modules would take ten times as long.
    wanted = {name.lower() for name in OPERATORS}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name.replace("_", "").removesuffix("op") in wanted:
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    cases = [case for case in node_cases._NodeTestCases if "_expanded" not in case.name]
    assert {case.model.graph.node[0].op_type for case in cases} >= OPERATORS
    return cases


def can_travel(case):
    """Whether the protocols have the case's types. They lack FLOAT8 and INT4, for example."""
    types = {getattr(TensorProto, name) for name in WIRE_TYPES.split()}
    ports = [*case.model.graph.input, *case.model.graph.output]
    return all(port.type.tensor_type.elem_type in types for port in ports)


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def check(client, case):
    graph = case.model.graph
    for inputs, outputs in case.data_sets:
        feeds = {port.name: as_array(value) for port, value in zip(graph.input, inputs)}
        results = client.run(case.name, feeds)
        for port, output in zip(graph.output, outputs):
            actual = results[port.name] if len(outputs) > 1 else results
            expected = as_array(output)
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, expected)
            else:
                # As ONNX's own runner does, since BF16 has fewer digits than a case asks for.
                rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(
                    actual.astype(np.float64), expected.astype(np.float64), rtol, case.atol
                )


def answer(start_server, folder, cases, wrong, refused):
    folder.mkdir()
    for case in cases:
        # A case has the opset that last changed its operator, so 11 means the same as an older one.
        for opset in case.model.opset_import:
            opset.version = max(opset.version, 11)
        onnx.save(case.model, folder / f"{case.name}.onnx")
    with cuboid.Client(start_server("--model-dir", folder).address, attempts=1) as client:
        listing = {model.name: model for model in client.models()}
        for case in cases:
            if not listing[case.name].ready:
                refused[case.name] = listing[case.name].reason
                continue
            try:
                check(client, case)
            except cuboid.InvalidArgument as error:
                refused[case.name] = str(error)
            except (AssertionError, cuboid.CuboidError) as error:
                wrong[case.name] = str(error)


def test_backend_node_cases(start_server, tmp_path):
    cases = collect_cases()
    wrong, refused = {}, {}
    # The client lists the models for each request, which takes longer the more there are.
    for first in range(0, len(cases), 50):
        answer(start_server, tmp_path / str(first), cases[first : first + 50], wrong, refused)

    carried = [case.name for case in cases if can_travel(case)]
    answered = len(cases) - len(refused) - len(wrong)
    print(f"{answered} answered of {len(cases)} cases, {len(carried)} in the protocols' types")
    print(*(f"{name}: {refused[name]}" for name in carried if name in refused), sep="\n")
    if wrong:
        pytest.fail("\n".join(f"{name}: {message}" for name, message in wrong.items()))
    assert not {name: why for name, why in refused.items() if not re.search(CLEAR_REFUSAL, why)}
    assert answered >= 0.98 * len(carried)
