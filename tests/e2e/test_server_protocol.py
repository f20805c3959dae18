"""Both services on the wire, with clients that we did not write."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from google.protobuf import descriptor_pb2
from scipy import ndimage
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

from raw_calls import FP32, Run, chunk, failure, header, infer_request, oip

ROOT = Path(__file__).resolve().parents[2]
X = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


def output_of(*command, **kwargs):
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, **kwargs)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_proto_agrees_with_tritons(tmp_path):
    path = tmp_path / "ours"
    output_of(tool("protoc"), "-I", ROOT / "proto", "-o", path, "inference/grpc_service.proto")
    (ours,) = descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()).file
    pool = service_pb2.DESCRIPTOR.pool

    def check(scope, message):
        theirs = pool.FindMessageTypeByName(f"{scope}.{message.name}")
        for field in message.field:
            other = theirs.fields_by_name[field.name]
            kind = other.message_type or other.enum_type
            assert (field.number, field.type) == (other.number, other.type)
            assert (field.label == field.LABEL_REPEATED) == other.is_repeated
            assert field.type_name[1:] == (kind.full_name if kind else "")
        for nested in message.nested_type:
            check(theirs.full_name, nested)

    for message in ours.message_type:
        check("inference", message)
    types = pool.FindEnumTypeByName("inference.DataType").values
    assert {v.name: v.number for v in ours.enum_type[0].value} == {v.name: v.number for v in types}
    methods = pool.FindServiceByName("inference.GRPCInferenceService").methods_by_name
    assert len(ours.service[0].method) == 12
    for method in ours.service[0].method:
        assert method.input_type[1:] == methods[method.name].input_type.full_name
        assert method.output_type[1:] == methods[method.name].output_type.full_name


def test_metadata_and_statistics(server):
    client = triton.InferenceServerClient(server.address)
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("conv3d") and not client.is_model_ready("nothing")
    assert "statistics" in client.get_server_metadata().extensions
    first = client.get_model_metadata("conv3d").inputs[0]
    assert (first.name, first.datatype, list(first.shape)) == ("input", "FP32", [-1] * 5)
    config = client.get_model_config("conv3d").config
    assert [(i.name, i.optional) for i in config.input][1:] == [("filter", False), ("bias", True)]

    oip(server).ModelInfer(infer_request("space_to_batch", X, block_shape="1"))
    list(Run(server, header("space_to_batch", X.shape, data=X.tobytes(), block_shape="1")).call)
    failure(oip(server).ModelInfer, infer_request("space_to_batch", X))
    (totals,) = client.get_inference_statistics("space_to_batch").model_stats
    parts = totals.inference_stats
    assert (parts.success.count, parts.queue.count, parts.fail.count) == (2, 2, 1)


@pytest.mark.parametrize(
    ("dtype", "field"),
    [("?", "bool"), ("i1", "int"), ("i2", "int"), ("i4", "int"), ("i8", "int64"), ("u1", "uint")]
    + [("u2", "uint"), ("u4", "uint"), ("u8", "uint64"), ("f4", "fp32"), ("f8", "fp64")],
)
def test_typed_contents(server, dtype, field):
    x = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, (300, 70)).astype(dtype)
    request = service_pb2.ModelInferRequest(model_name="transpose", id="é")
    tensor = request.inputs.add(name="input", datatype=np_to_triton_dtype(x.dtype), shape=x.shape)
    getattr(tensor.contents, f"{field}_contents").extend(x.ravel().tolist())
    reply = oip(server).ModelInfer(request)
    assert (reply.id, reply.raw_output_contents[0]) == ("é", x.T.tobytes())
    assert set(reply.parameters) == {"queue_us", "compute_us"}


@pytest.mark.parametrize(
    ("tensor", "raw", "cause"),
    [
        ({}, [b"123"], "3 bytes"),
        ({}, [b"12", b"12"], "2 entries for 1 inputs"),
        ({}, [], "has none"),
        ({"datatype": "BYTES"}, [b"12"], "BYTES"),
        ({"shape": [-1]}, [b"12"], "[-1]"),
        ({"shape": [2**40, 2**40]}, [b"12"], "shape"),
        ({"contents": {"int_contents": [1, 2]}}, [b"12"], "mixed"),
        ({"contents": {"int_contents": [1]}}, [], "has 1"),
        ({"contents": {"int_contents": [1, 2, 3]}}, [], "has more"),
        ({"contents": {"int_contents": [1, 200]}}, [], "200"),
        ({"contents": {"fp32_contents": [1, 2]}}, [], "int_contents"),
        ({"datatype": "FP16", "contents": {"fp32_contents": [1, 2]}}, [], "raw_input_contents"),
        ({"name": "x" * 100_000}, [b"12"], "65536 bytes"),
    ],
)
def test_bad_tensors_are_refused_by_cause(server, tensor, raw, cause):
    tensor = {"name": "input", "datatype": "INT8", "shape": [2], **tensor}
    request = service_pb2.ModelInferRequest(
        model_name="transpose", inputs=[tensor], raw_input_contents=raw
    )
    error = failure(oip(server).ModelInfer, request)
    assert error.startswith("INVALID_ARGUMENT") and cause in error


@pytest.mark.parametrize("algorithm", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_compressed_requests(server, algorithm):
    x = np.tile(X, (50, 50, 50))
    reply = oip(server).ModelInfer(infer_request("transpose", x), compression=algorithm)
    assert reply.raw_output_contents[0] == x.T.tobytes()


def test_an_error_leaves_the_stream_open(server):
    requests = [infer_request(name, X) for name in ("nothing", "conv3d", "transpose")]
    unknown, invalid, good = oip(server).ModelStreamInfer(iter(requests))
    assert "nothing" in unknown.error_message and invalid.error_message
    assert good.infer_response.raw_output_contents[0] == X.T.tobytes()


def test_a_tiny_run_is_one_message_each_way(server):
    (reply,) = Run(server, header("transpose", X.shape, data=X.tobytes())).call
    assert list(reply.acceptance.outputs[0].shape) == [4, 3, 2]
    assert reply.chunks[0].data == X.T.tobytes() and reply.HasField("summary")


def test_repeats_of_a_tiny_request_get_their_own_results(server):
    volumes = [X + i for i in range(200)]
    requests = [infer_request("transpose", x) for x in volumes]
    stub = oip(server)
    streamed = [reply.infer_response for reply in stub.ModelStreamInfer(iter(requests))]
    for replies in (streamed, map(stub.ModelInfer, requests)):
        assert [r.raw_output_contents[0] for r in replies] == [x.T.tobytes() for x in volumes]


def test_inputs_in_the_header_and_in_chunks_of_any_order(server):
    random = np.random.default_rng(1)
    x, w = random.random((90, 64, 64), np.float32), random.random((3, 3, 3), np.float32)
    weights = {"name": "filter", "type": FP32, "shape": [3, 3, 3, 1, 1]}
    first = header("conv3d", [1, *x.shape, 1], FP32, x.tobytes(), [weights])
    rows = [chunk([i, 0, 0, 0, 0], [1, 3, 3, 1, 1], w[i].tobytes(), 1) for i in (2, 0, 1)]
    result = np.full((1, *x.shape, 1), np.nan, np.float32)
    for reply in Run(server, first, *rows).call:
        for part in reply.chunks:
            box = tuple(slice(at, at + size) for at, size in zip(part.offset, part.shape))
            result[box] = np.frombuffer(part.data, np.float32).reshape(part.shape)
    expected = ndimage.correlate(x, w, mode="constant")
    np.testing.assert_allclose(result[0, ..., 0], expected, atol=2e-5 * expected.max())


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "missing"),
        ([chunk([0], [2], b"12")], "2 of 4"),
        ([chunk([0], [2], b"12")] * 2, "INVALID_ARGUMENT"),
        ([chunk([3], [2], b"12")], "[3]"),
        ([chunk([0], [2], b"123")], "3 bytes"),
        ([chunk([0], [2], b"12", tensor=7)], "tensor 7"),
        ([header("transpose", [4])], "must be a chunk"),
    ],
)
def test_bad_uploads(server, messages, cause):
    error = Run(server, header("transpose", [4]), *messages, None).failure()
    assert error.startswith("INVALID_ARGUMENT") and cause in error


def test_a_header_is_refused_before_its_payload(server):
    assert "perm" in Run(server, header("transpose", [999, 999], perm="0,0")).failure()
    assert Run(server, header("nothing", [999])).failure().startswith("NOT_FOUND")
    assert "must be a header" in Run(server, chunk([0], [1], b"1")).failure()


def test_perf_analyzer_completes_a_run(server):
    flags = "-m conv3d -i grpc --shape input:1,8,8,8,4 --shape filter:3,3,3,4,4 --shape bias:4"
    flags += " --request-count 50"
    # Not from PATH, where some of tritonclient's wheels put one that needs CUDA.
    program = os.environ.get("CUBOID_PERF_ANALYZER") or pytest.skip("CUBOID_PERF_ANALYZER is unset")
    assert "Throughput" in output_of(program, "-u", server.address, *flags.split())


def examples(language, server):
    text = (ROOT / "docs" / "api.md").read_text().replace("127.0.0.1:8001", server.address)
    found = re.findall(rf"```{language}\n(.*?)```", text, re.S)
    assert found
    return found


def test_the_grpcurl_examples(server):
    tool("grpcurl")
    outputs = [output_of("bash", "-ec", code) for code in examples("sh", server)]
    assert "cuboid.v1.Inference" in outputs[0]
    transposed = "AQQCBQMG"  # The bytes 1 4 2 5 3 6.
    assert json.loads(outputs[1])["chunks"][0]["data"] == transposed
    assert f'"{transposed}"' in outputs[2]


def test_the_python_examples(server):
    env = {**os.environ, "PYTHONPATH": str(ROOT / "client" / "python" / "src")}
    for code in examples("python", server):
        assert output_of(sys.executable, "-c", code, env=env) == "27.0\n"


def test_the_cpp_example(server, bin_dir):
    assert output_of(bin_dir / "api_example", server.address) == "1 4 2 5 3 6 \n"
