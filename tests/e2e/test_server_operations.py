"""The server under load and faults, and what an operator sees of it."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

import cuboid
from raw_calls import (
    FP32,
    METRICS,
    MIB,
    Run,
    channel,
    chunk,
    eventually,
    failure,
    header,
    infer_request,
    oip,
)

X = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
TINY = infer_request("transpose", X)
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


def long_request():
    """Minutes of arithmetic on a few megabytes."""
    request = infer_request("conv3d", np.ones((1, 512, 48, 48, 1), np.float64))
    request.inputs.add(name="filter", datatype="FP64", shape=[255, 31, 31, 1, 4])
    request.raw_input_contents.append(np.ones(255 * 31 * 31 * 4).tobytes())
    return request


def gauge(server, name):
    return server.metrics()[f"cuboid_{name}"]


def answers(server):
    return oip(server).ModelInfer(TINY, timeout=60).raw_output_contents[0] == X.T.tobytes()


def test_a_small_request_passes_a_long_one_and_cancelling_stops_it(start_server):
    server = start_server(*METRICS, "--threads", 1)
    long = oip(server).ModelInfer.future(long_request())
    eventually(lambda: gauge(server, "active_requests") == 1)
    assert answers(server) and not long.done()
    long.cancel()
    server.wait_for_log("model=conv3d status=CANCELLED", timeout=10)
    eventually(lambda: gauge(server, "memory_reserved_bytes") == 0)


def test_a_deadline_stops_the_work(start_server):
    server = start_server(*METRICS, "--threads", 1)
    assert "DEADLINE_EXCEEDED" in failure(oip(server).ModelInfer, long_request(), timeout=1)
    server.wait_for_log("request .* status=(DEADLINE_EXCEEDED|CANCELLED)", timeout=10)
    assert gauge(server, "memory_reserved_bytes") == 0


def test_equal_requests_wait_their_turn_and_leave_the_queue_when_late(start_server):
    server = start_server(*METRICS, "--threads", 1, "--max-queue", 1)
    stub = oip(server)
    running = stub.ModelInfer.future(long_request())
    eventually(lambda: gauge(server, "active_requests") == 1)
    assert "DEADLINE_EXCEEDED" in failure(stub.ModelInfer, long_request(), timeout=1)
    server.wait_for_log("request .* status=(DEADLINE_EXCEEDED|CANCELLED) .*compute_us=0 ")
    eventually(lambda: gauge(server, "queue_depth") == 0)
    waiting = stub.ModelInfer.future(long_request())
    eventually(lambda: gauge(server, "queue_depth") == gauge(server, "active_requests") == 1)
    error = failure(stub.ModelInfer, long_request())
    assert error.startswith("RESOURCE_EXHAUSTED") and "--max-queue" in error
    assert running.cancel() and waiting.cancel()


def test_a_request_that_would_miss_its_deadline_is_refused(start_server):
    server = start_server(*METRICS, "--threads", 1, "--max-queue", 9999)
    request = infer_request("conv3d", np.ones((1, 16, 16, 16, 1)))
    request.inputs.add(name="filter", datatype="FP64", shape=[15, 15, 15, 1, 4])
    request.raw_input_contents.append(bytes(8 * 15**3 * 4))
    stub = oip(server)
    cost = stub.ModelInfer(request).parameters["compute_us"].int64_param / 1e6
    # The backlog doubles until it is longer than the deadline, however fast the machine is.
    calls, refusals = [], []
    while not refusals:
        timeout = max(3 * cost, 0.2)
        calls = [stub.ModelInfer.future(request, timeout) for _ in range(2 * len(calls) or 8)]
        refusals = [call for call in calls if call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED]
    assert "would miss this request's deadline" in refusals[0].details()
    assert stub.ModelInfer(request, timeout=60).outputs


def test_work_waits_for_memory_in_a_bounded_queue(start_server):
    server = start_server(*METRICS, "--memory-limit", "128M", "--max-queue", 1)
    # Without a promise of order, the server holds this whole input.
    large = header("max_pool3d", [1, 48, 512, 512, 1], FP32, window="2")
    holder = Run(server, large).accepted()
    waiter = Run(server, large)
    eventually(lambda: gauge(server, "queue_depth") == 1)
    error = Run(server, large).failure()
    assert error.startswith("RESOURCE_EXHAUSTED") and "--max-queue" in error
    assert answers(server)
    holder.call.cancel()
    waiter.accepted().call.cancel()


def test_what_can_never_fit_is_refused_with_sizes_and_flags(start_server):
    server = start_server("--memory-limit", "128M")
    error = Run(server, header("max_pool3d", [1, 4, 9999, 9999, 1], FP32, window="2")).failure()
    assert "RESOURCE_EXHAUSTED" in error and "128.0 MiB" in error and "--memory-limit" in error
    padded = infer_request("space_to_batch", X, block_shape="1", paddings="0,5000000")
    error = failure(oip(server).ModelInfer, padded)
    assert "38.1 MiB" in error and "streaming API" in error
    for size, compression in [(40, None), (200, None), (200, grpc.Compression.Gzip)]:
        request = infer_request("transpose", np.zeros(size * MIB, np.uint8))
        error = failure(oip(server).ModelInfer, request, compression=compression)
        assert error.startswith("RESOURCE_EXHAUSTED") and "--memory-limit" in error
    assert answers(server) and server.peak_memory() <= 128 * MIB


def test_many_large_messages_at_once_stay_under_the_limit(start_server):
    server = start_server("--memory-limit", "160M")
    x = np.random.default_rng(0).integers(0, 256, (4096, 4096), np.uint8)
    request, stub = infer_request("transpose", x, perm="0,1"), oip(server)

    def attempt(_):
        try:
            return stub.ModelInfer(request).raw_output_contents == request.raw_input_contents
        except grpc.RpcError as error:
            return error.code()

    with ThreadPoolExecutor(12) as pool:
        outcomes = set(pool.map(attempt, range(24)))
    assert outcomes - {grpc.StatusCode.RESOURCE_EXHAUSTED} == {True}
    assert server.peak_memory() <= 160 * MIB


def test_a_volume_larger_than_memory_streams(start_server):
    server = start_server("--memory-limit", "96M")
    x = np.broadcast_to(np.float32(1), (1, 128, 512, 512, 1))
    y = cuboid.Client(server.address).conv3d(x, np.ones((3, 3, 3, 1, 1), np.float32))
    assert abs(y[0, 1:-1, 1:-1, 1:-1] - 27).max() < 1e-3 and server.peak_memory() <= 96 * MIB


def test_stalled_clients_are_timed_out_and_free_their_memory(start_server):
    server = start_server(*METRICS, "--stall-timeout", "1s", "--memory-limit", "128M")
    silent, mute = Run(server, header("transpose", [999, 999])), Run(server)
    flood = header("space_to_batch", [1, 1], data=b"1", block_shape="1", paddings=f"0,{2**34}")
    deaf = Run(server, flood, options=[("grpc.http2.bdp_probe", 0)])
    assert "DEADLINE_EXCEEDED: the client stalled: it sent no chunk" in silent.failure()
    assert "it sent no header" in mute.failure()
    server.wait_for_log("did not read its results")
    assert "did not read its results" in deaf.failure()
    eventually(lambda: gauge(server, "memory_reserved_bytes") == 0)
    assert server.peak_memory() <= 64 * MIB


def test_a_killed_client_frees_its_memory(start_server):
    server = start_server(*METRICS, "--stall-timeout", 3600)
    script = """if True:
        import sys, types
        from raw_calls import Run, chunk, header
        run = Run(types.SimpleNamespace(address=sys.argv[1]), header("transpose", [999, 999]))
        run.accepted().send(chunk([0, 0], [1, 2], b"12"))
        print(flush=True)
        input()
    """
    command = [sys.executable, "-c", script, server.address]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as child:
        assert child.stdout.readline() and gauge(server, "memory_reserved_bytes") > MIB
        child.kill()
    server.wait_for_log("model=transpose status=CANCELLED")
    eventually(lambda: gauge(server, "memory_reserved_bytes") == 0)


def compute_threads(server):
    oip(server).ModelInfer(infer_request("transpose", np.zeros((999, 999), np.float32)))
    # A team's threads take their worker's name.
    threads = Path(f"/proc/{server.process.pid}").glob("task/*/comm")
    return sum(name.read_text() == "cuboid-worker\n" for name in threads)


def test_threads_follow_the_affinity_mask(start_server):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        server = start_server()
    finally:
        os.sched_setaffinity(0, allowed)
    assert "threads=1 " in server.log()
    assert compute_threads(server) == compute_threads(start_server("--threads", 2)) - 1


def test_the_defaults_are_loopback_and_most_of_the_memory(start_server, bin_dir):
    limit = gauge(start_server(*METRICS), "memory_limit_bytes")
    assert 0 < limit <= 0.85 * psutil.virtual_memory().total
    # If the port is taken, the error names the address instead.
    with subprocess.Popen([bin_dir / "cuboid-server"], stderr=subprocess.PIPE, env={}) as process:
        line = next(line for line in process.stderr if re.search(rb"listen(ing)? on", line))
        process.terminate()
    assert b" on 127.0.0.1:8001" in line


def test_sigterm_finishes_accepted_work(start_server):
    server = start_server()
    watch = channel(server).unary_stream("/grpc.health.v1.Health/Watch")(b"")
    assert next(watch) == SERVING
    run = Run(server, header("transpose", [2])).accepted()
    server.process.terminate()
    assert next(watch) == NOT_SERVING
    assert not oip(server).ServerReady(service_pb2.ServerReadyRequest()).ready
    assert failure(oip(server).ModelInfer, TINY).startswith("UNAVAILABLE")
    run.send(chunk([0], [2], b"12"))
    assert [part.data for reply in run.call for part in reply.chunks] == [b"12"]
    assert server.process.wait(20) == 0


def test_the_grace_period_ends(start_server):
    server = start_server(*METRICS, "--grace-period", "100ms", "--threads", 1)
    long = oip(server).ModelInfer.future(long_request())
    eventually(lambda: gauge(server, "active_requests") == 1)
    assert server.stop() == 0 and long.code() == grpc.StatusCode.UNAVAILABLE


def test_an_idle_server_uses_no_cpu(server):
    oip(server).ModelInfer(infer_request("transpose", np.zeros((999, 999), np.float32)))
    time.sleep(0.3)
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(1)
    assert sum(process.cpu_times()[:2]) - before < 0.03


@pytest.mark.parametrize(
    "flags",
    ["--listen USED", "--listen 8001", "--metrics-listen USED", "--memory-limit lots"]
    + ["--memory-limit 9M", "--token-file absent", "--tls-cert absent", "--threads 0"],
)
def test_bad_settings_are_start_up_errors(server, bin_dir, flags):
    words = flags.replace("USED", server.address).split()
    command = [bin_dir / "cuboid-server", "--listen", "127.0.0.1:0", *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode > 0 and words[0] in done.stderr


def test_settings_come_from_the_environment(start_server):
    server = start_server(env={"CUBOID_MEMORY_LIMIT": "1.5Gi", "CUBOID_THREADS": "3"})
    assert "threads=3" in server.log() and f"memory_limit={1536 * MIB}" in server.log()


def test_tls_and_tokens(start_server, tmp_path):
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    options += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *options.split()], cwd=tmp_path, check=True, capture_output=True)
    key, cert, tokens = tmp_path / "key", tmp_path / "cert", tmp_path / "tokens"
    tokens.write_text("old\r\n\nnew\n")
    server = start_server("--tls-cert", cert, "--tls-key", key, "--token-file", tokens)
    assert failure(answers, server).startswith("UNAVAILABLE")
    secure = grpc.secure_channel(server.address, grpc.ssl_channel_credentials(cert.read_bytes()))
    stub = service_pb2_grpc.GRPCInferenceServiceStub(secure)
    assert secure.unary_unary("/grpc.health.v1.Health/Check")(b"") == SERVING
    assert stub.ServerReady(service_pb2.ServerReadyRequest()).ready
    for token in ("old", "new"):
        assert stub.ModelInfer(TINY, metadata=[("authorization", f"Bearer {token}")]).outputs
    for metadata in ([], [("authorization", "Bearer ne")], [("authorization", "new")]):
        assert "UNAUTHENTICATED" in failure(stub.ModelInfer, TINY, metadata=metadata)
    assert "UNAUTHENTICATED" in failure(list, stub.ModelStreamInfer(iter([TINY])))
    assert "UNAUTHENTICATED" in failure(stub.RepositoryIndex, service_pb2.RepositoryIndexRequest())


def test_metrics_and_the_log_agree_with_what_the_client_saw(start_server):
    server = start_server(*METRICS, "--memory-limit", "128M")
    reply = oip(server).ModelInfer(TINY, metadata=[("x-request-id", "mine")])
    server.wait_for_log("request id=mine .* status=OK")
    metrics = server.metrics()
    assert metrics['cuboid_received_bytes_total{service="inference"}'] == TINY.ByteSize()
    assert metrics['cuboid_sent_bytes_total{service="inference"}'] >= reply.ByteSize() > X.nbytes
    for name in ("queue", "compute"):
        seconds = reply.parameters[f"{name}_us"].int64_param / 1e6
        total = metrics[f'cuboid_{name}_seconds_sum{{model="transpose"}}']
        assert total == pytest.approx(seconds, abs=2e-6)
        assert metrics[f'cuboid_{name}_seconds_bucket{{model="transpose",le="+Inf"}}'] == 1
    assert 0 < metrics["cuboid_memory_resident_bytes"] < metrics["cuboid_memory_limit_bytes"]
    assert metrics["cuboid_memory_limit_bytes"] == 128 * MIB


def test_users_text_stays_out_of_labels_and_inside_log_fields(start_server):
    server = start_server(*METRICS, "--log-format", "json")
    request = infer_request('odd"\nname', X)
    request.id = 'line\n{"id":1}'
    failure(oip(server).ModelInfer, request)
    assert answers(server)
    metrics = server.metrics()
    assert {name: n for name, n in metrics.items() if "requests_total" in name} == {
        'cuboid_requests_total{model="",service="inference",status="NOT_FOUND"}': 1,
        'cuboid_requests_total{model="transpose",service="inference",status="OK"}': 1,
    }
    assert metrics['cuboid_compute_seconds_count{model="transpose"}'] == 1
    server.stop()
    events = [json.loads(line) for line in server.log().splitlines()]
    first = next(event for event in events if event["event"] == "request")
    assert (first["id"], first["model"]) == (request.id, request.model_name)
