"""The Open Inference Protocol's REST form, with clients that we did not write, and bad input."""

import gzip
import json
import os
import re
import subprocess
import zlib

import numpy as np
import onnx
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from conftest import ROOT
from http_calls import (
    HTTP,
    JSON_LENGTH,
    begin,
    binary_body,
    error_of,
    get,
    head,
    http_address,
    post,
    reply_on,
    tensor,
)
from onnx_graphs import Net
from test_server_protocol import output_of

X = np.arange(6, dtype=np.uint8).reshape(2, 3)
INPUT = {**tensor(X), "data": X.tolist()}
BODY = json.dumps({"inputs": [INPUT]}).encode()
CURL = ("curl", "--silent", "--show-error", "--noproxy", "*")


@pytest.fixture(scope="module")
def server(start_module_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    net = Net()
    x = net.input(np.zeros((1, 1), np.float32), name="input")
    onnx.save(net.model(net.Neg(x), net.Transpose(x)), folder / "two ways.onnx")
    return start_module_server(*HTTP, "--model-dir", folder, "--max-message-size", "4M")


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(http_address(server)) as client:
        yield client


def triton_input(array, binary, name="input"):
    made = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return made.set_data_from_numpy(array, binary_data=binary)


def data_of(reply):
    assert reply.status == 200, reply.data
    return json.loads(reply.data)["outputs"][0]["data"]


def text_body(data, datatype="UINT8", shape=(2, 3)):
    # The data comes first, as it does from a client that sorts its keys.
    rest = json.dumps({"datatype": datatype, "name": "input", "shape": shape})
    return f'{{"inputs": [{{"data": {data}, {rest[1:]}]}}'.encode()


def test_there_is_no_http_port_unless_asked_for(start_server, server, bin_dir):
    assert "REST on" not in start_server().log()
    flags = ["--listen", "127.0.0.1:0", "--http-listen", http_address(server)]
    done = subprocess.run([bin_dir / "cuboid-server", *flags], capture_output=True, timeout=60)
    assert done.returncode == 1 and b"change --http-listen" in done.stderr


def test_health_metadata_and_the_repository(client):
    name = "two ways"
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready(name, "1") and not client.is_model_ready(name, "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    described = {"name": "input", "datatype": "FP32", "shape": [-1, -1]}
    assert client.get_model_metadata(name, "1")["inputs"] == [described]
    (configured,) = client.get_model_config(name)["input"]
    assert (configured["data_type"], configured["dims"]) == ("TYPE_FP32", [-1, -1])

    def successes():
        (statistics,) = client.get_inference_statistics(name)["model_stats"]
        return statistics["inference_stats"]["success"]["count"]

    def state():
        return {each["name"]: each["state"] for each in client.get_model_repository_index()}[name]

    before = successes()
    client.infer(name, [triton_input(X.astype(np.float32), binary=True)])
    assert successes() == before + 1 and len(client.get_inference_statistics()["model_stats"]) > 1
    client.unload_model(name)
    assert state() == "UNAVAILABLE" and not client.is_model_ready(name)
    with pytest.raises(InferenceServerException, match=r"400.*'config' is not supported"):
        client.load_model(name, config="{}")
    client.load_model(name)
    assert state() == "READY"
    with pytest.raises(InferenceServerException, match=r"404.*nothing"):
        client.get_model_metadata("nothing")


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(
    "dtype", ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
)
def test_every_value_of_a_type_comes_back(client, dtype, binary):
    x = np.frombuffer(np.random.default_rng(0).bytes(2400), dtype).reshape(3, -1).copy()
    if x.dtype.kind == "b":
        x = x.view(np.uint8) > 127
    elif x.dtype.kind == "f":
        x[np.isnan(x)] = np.nan
        x[0, :5] = [np.inf, -np.inf, np.nan, -0.0, np.finfo(dtype).smallest_subnormal]
    else:
        x[0, :2] = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    inputs = [triton_input(x, binary or dtype == "f2")]
    outputs = [triton.InferRequestedOutput("output", binary_data=binary)]
    reply = client.infer("transpose", inputs, outputs=outputs, request_id="mine")
    assert reply.as_numpy("output").tobytes() == x.T.tobytes()
    assert ("data" in reply.get_output("output")) != binary and reply.get_response()["id"] == "mine"


@pytest.mark.parametrize("coding", [None, "gzip", "deflate"])
@pytest.mark.parametrize("rows", [0, 2, 300])
@pytest.mark.parametrize("binary", [False, True])
def test_text_and_binary_outputs_together_in_each_coding(client, coding, rows, binary):
    x = np.random.default_rng(0).standard_normal((rows, 100), np.float32)
    negated, transposed = (
        each["name"] for each in client.get_model_metadata("two ways")["outputs"]
    )
    reply = client.infer(
        "two ways",
        [triton_input(x, binary)],
        outputs=[
            triton.InferRequestedOutput(negated, binary_data=binary),
            triton.InferRequestedOutput(transposed, binary_data=not binary),
        ],
        request_compression_algorithm=coding,
        response_compression_algorithm=coding,
    )
    assert np.array_equal(reply.as_numpy(negated), -x)
    assert np.array_equal(reply.as_numpy(transposed), x.T)


def test_text_and_binary_inputs_together(client):
    x = np.arange(20**3, dtype=np.float32).reshape(1, 20, 20, 20, 1)
    w = np.full((1, 1, 1, 1, 1), 2, np.float32)
    for binary in (False, True):
        inputs = [triton_input(x, binary), triton_input(w, not binary, "filter")]
        reply = client.infer("conv3d", inputs, parameters={"strides": 2, "padding": "VALID"})
        assert np.array_equal(reply.as_numpy("output"), 2 * x[:, ::2, ::2, ::2])


@pytest.mark.parametrize(
    ("accepted", "coding", "undo"),
    [
        ("br, gzip", "gzip", gzip.decompress),
        ("gzip;q=0.5, deflate", "deflate", zlib.decompress),
        ("gzip;q=0, br", None, bytes),
    ],
)
def test_a_reply_is_compressed_as_the_client_asks(server, accepted, coding, undo):
    reply = post(server, BODY, {"Accept-Encoding": accepted})
    assert reply.getheader("Content-Encoding") == coding
    assert json.loads(undo(reply.data))["outputs"][0]["data"] == [0, 3, 1, 4, 2, 5]


def test_the_curl_examples(server):
    text = (ROOT / "docs" / "http.md").read_text().replace("127.0.0.1:8000", http_address(server))
    examples = [code for code in re.findall(r"```sh\n(.*?)```", text, re.S) if "curl" in code]
    ready, inferred = (
        json.loads(output_of("bash", "-ec", code, env={**os.environ, "no_proxy": "*"}))
        for code in examples
    )
    assert ready == {"ready": True} and inferred["outputs"][0]["data"] == [1, 4, 2, 5, 3, 6]


@pytest.mark.parametrize(
    "flags", [[], ["--compressed"], ["--http1.0"], ["--header", "Transfer-Encoding: chunked"]]
)
def test_curl_sends_and_reads_large_bodies(server, tmp_path, flags):
    x = np.arange(180_000).reshape(-1, 3)
    (tmp_path / "body").write_bytes(text_body(x.tolist(), "INT32", x.shape))
    url = f"{http_address(server)}/v2/models/transpose/infer"
    reply = output_of(*CURL, *flags, "--data-binary", f"@{tmp_path / 'body'}", url)
    assert json.loads(reply)["outputs"][0]["data"] == x.T.ravel().tolist()


def test_perf_analyzer_completes_a_run(server):
    flags = "-m conv3d -i http --shape input:1,8,8,8,4 --shape filter:3,3,3,4,4 --shape bias:4"
    flags += " --request-count 50"
    program = os.environ.get("CUBOID_PERF_ANALYZER") or pytest.skip("CUBOID_PERF_ANALYZER is unset")
    report = output_of(program, "-u", http_address(server), *flags.split())
    # It reads the server's statistics only once it has begun, so that count may miss some.
    assert "Request count: 50" in report and "Successful request count" in report


def test_requests_may_follow_each_other_unanswered_and_arrive_byte_by_byte(server):
    requests = b"HEAD /v2/health/live HTTP/1.1\r\n\r\n" + head(len(BODY)) + BODY
    requests += head(None, {"Transfer-Encoding": "chunked", "Connection": "close"})
    requests += b"".join(b"1\r\n%c\r\n" % byte for byte in BODY) + b"0\r\n\r\n"
    for pieces in ([requests], [bytes([byte]) for byte in requests]):
        with begin(server, b"") as connection:
            for piece in pieces:
                connection.sendall(piece)
            replies = connection.makefile("rb").read()
        assert replies.count(b"HTTP/1.1 200 OK") == 3 and b'"live"' not in replies
        assert replies.count(b"[0,3,1,4,2,5]") == 2


def test_other_ways_to_write_a_request(server):
    assert data_of(post(server, text_body("[ 0,1.0 ,2e0,\n3,4,5 ]"))) == [0, 3, 1, 4, 2, 5]
    assert data_of(post(server, text_body("[1e-60]", "FP32", [1]))) == [0]
    twice = gzip.compress(BODY[:9]) + gzip.compress(BODY[9:])
    assert data_of(post(server, twice, {"Content-Encoding": "gzip"})) == [0, 3, 1, 4, 2, 5]
    request = {
        "id": '"data": [1] \\',
        "model_name": "transpose",
        "inputs": [{**INPUT, "parameters": None}],
        "parameters": {"perm": [0, 1]},
    }
    body = json.dumps(request).replace('"data": [[', '"d\\u0061ta": [[').encode()
    reply = post(server, body)
    assert data_of(reply) == [0, 1, 2, 3, 4, 5] and json.loads(reply.data)["id"] == request["id"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (BODY[:-1], "not valid JSON"),
        (BODY + b"\0\1", JSON_LENGTH),
        (b'{"id": "\xff"}', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b"[" * 100_000, "nested more than 16"),
        (b'{"id": "' + b"x" * 70_000 + b'"}', "at most 65536 bytes of JSON"),
        (b'{"inputs": [{"data": ' + b"[" * 100_000, "ends inside an array"),
        (b'{"inputs": 3}', "'inputs' of the request must be a JSON array"),
        (b'{"paramters": {}}', "'paramters'"),
        (b'{"model_name": "other"}', "'other'"),
        (text_body("[" * 50_000 + "]" * 50_000), "nested in another way"),
        (text_body("[[0, 1], [2, 3], [4, 5]]"), "nested in another way"),
        (text_body("[0, 1, 2, [3, 4, 5]]"), "nested in another way"),
        (text_body("[[0, 1, 2], 3, 4, 5]"), "nested in another way"),
        (text_body("[0, 1, 2, 3, 4]"), "too few"),
        (text_body("[0, 1, 2, 3, 4, 5, 6]"), "too many"),
        (text_body("[0, 1, 2, 3, 4 5]"), "lacks a comma"),
        (text_body("[0, 1, 2, 3, 4, 5,]"), "comma too many"),
        (text_body("[0, 1, 2, 3, 4, 256]"), "has 256"),
        (text_body("[0, 1, 2, 3, 4, 0.5]"), "has 0.5"),
        (text_body("[0, 1, 2, 3, 4, null]"), "has null"),
        (text_body('[0, 1, 2, 3, 4, "5"]'), "no number"),
        (text_body("[1e39]", "FP32", [1]), "has 1e39"),
        (text_body("[1]", "FP16", [1]), "only as binary data"),
        (text_body('["]"]', "BYTES", [1]), "'BYTES'"),
        (text_body("[1]", shape=[1 << 40]), "too few"),
        (text_body("[1]", shape=[1 << 40] * 3), "has the shape"),
        (text_body("[1]", shape=[-1]), "needs a 'shape'"),
        (text_body("[1]", shape=[1.5]), "needs a 'shape'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json(server, body, cause):
    error = error_of(post(server, body))
    assert error.startswith("400") and cause in error


def test_bad_binary_data_headers_and_extensions(server):
    body, fields = binary_body({"input": X})
    shared = {**tensor(X), "parameters": {"shared_memory_region": "x"}}
    classes = {"name": "output", "parameters": {"classification": 2}}
    zipped = {"Content-Encoding": "gzip"}
    for cause, reply in {
        "400.*has 5 bytes left": post(server, body[:-1], fields),
        "400.*1 bytes beyond": post(server, body + b"1", fields),
        "400.*takes 8": post(server, body.replace(b"[2, 3]", b"[2, 4]"), fields),
        "400.*body has only": post(server, body, {JSON_LENGTH: 9999}),
        "400.*whole number": post(server, body, {JSON_LENGTH: "-1"}),
        "400.*x-timeout-ms": post(server, BODY, {"X-Timeout-Ms": "soon"}),
        "400.*gzip or deflate": post(server, BODY, {"Content-Encoding": "br"}),
        "400.*damaged": post(server, gzip.compress(BODY)[:-5], zipped),
        "413.*--max-message-size": post(server, gzip.compress(bytes(5 << 20)), zipped),
        "413.*inputs take": post(server, text_body([0] * 600_000, "FP64", [600_000])),
        "400.*shared_memory_region": post(server, json.dumps({"inputs": [shared]}).encode()),
        "400.*classification": post(
            server, json.dumps({"inputs": [INPUT], "outputs": [classes]}).encode()
        ),
        "400.*'colour'": post(server, *binary_body({"input": X}, colour="red")),
        "404.*nothing": post(server, BODY, model="nothing%ff%0a"),
        "404.*/v2/health/ready": get(server, "/v1/models"),
        "405.*POST": get(server, "/v2/models/transpose/infer"),
    }.items():
        assert re.match(cause, error_of(reply), re.S)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (head(-1), 400),
        (head(3, {"Transfer-Encoding": "chunked"}), 400),
        (head(None, {"Transfer-Encoding": "gzip"}), 400),
        (head(None, {"Transfer-Encoding": "chunked"}) + b"no\r\n", 400),
        (head(None, {"Transfer-Encoding": "chunked"}) + b"1;" + b"x" * 20_000, 400),
        (head(0, {"Long": "x" * 20_000}), 431),
        (head(0, dict.fromkeys(range(200), "")), 431),
        (head(1 << 50), 413),
        (b"POST /v2/repository/index HTTP/1.1\r\nContent-Length: 70000\r\n\r\n", 413),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_bad_http_is_refused_and_its_connection_closed(server, data, status):
    with begin(server, data) as connection:
        assert reply_on(connection).status == status and connection.recv(1) == b""
