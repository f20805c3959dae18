"""HTTP requests made byte by byte, for tests that do what a well-behaved client would not."""

import http.client
import json
import socket

from tritonclient.utils import np_to_triton_dtype

HTTP = ("--http-listen", "127.0.0.1:0")
JSON_LENGTH = "Inference-Header-Content-Length"


def http_address(server):
    return server.wait_for_log(r"REST on https?://(\S+)").group(1)


def connect(server):
    host, _, port = http_address(server).rpartition(":")
    return socket.create_connection((host, int(port)), timeout=120)


def tensor(array, name="input"):
    return {"name": name, "shape": array.shape, "datatype": np_to_triton_dtype(array.dtype)}


def binary_body(arrays, **parameters):
    """Returns the body, and the header that goes with it."""
    inputs = [
        {**tensor(array, name), "parameters": {"binary_data_size": array.nbytes}}
        for name, array in arrays.items()
    ]
    envelope = json.dumps({"inputs": inputs, "parameters": parameters}).encode()
    body = b"".join([envelope, *(array.tobytes() for array in arrays.values())])
    return body, {JSON_LENGTH: len(envelope)}


def head(length, fields=None, model="transpose"):
    lines = [f"POST /v2/models/{model}/infer HTTP/1.1", "Host: test"]
    lines += [f"Content-Length: {length}"] if length is not None else []
    lines += [f"{name}: {value}" for name, value in (fields or {}).items()]
    return "\r\n".join([*lines, "", ""]).encode()


def begin(server, data):
    connection = connect(server)
    connection.sendall(data)
    return connection


def reply_on(connection):
    """The next reply, with its body as `data`."""
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    reply.data = reply.read()
    return reply


def post(server, body, fields=None, model="transpose"):
    with begin(server, head(len(body), fields, model) + body) as connection:
        return reply_on(connection)


def get(server, path):
    with begin(server, f"GET {path} HTTP/1.1\r\nHost: test\r\n\r\n".encode()) as connection:
        return reply_on(connection)


def error_of(reply):
    """Returns "STATUS: message"."""
    return f"{reply.status}: {json.loads(reply.data)['error']}"
